"""One node that runs real pods, with Services and DNS. It can pull no image, and enforces no NetworkPolicy."""

import json
import subprocess
from pathlib import Path

from tests.e2e.cluster import images, isolation
from tests.e2e.cluster.control_plane import START_SECONDS
from tests.support.tools import TOOLS, find_program

_CNI_PLUGINS = TOOLS / "cni"
_SOCKET = "/run/containerd/containerd.sock"
_CONTAINERD_CONFIG = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = {pause}
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = {plugins}
conf_dir = "/run/cni-config"
"""
_COREFILE = """
.:53 {{
  bind {address}
  kubernetes cluster.local {{
    kubeconfig {kubeconfig} lab
  }}
}}
"""


def available():
    programs = ["kubelet", "kube-scheduler", "containerd", "ctr", "runc", "busybox", "ip", "unshare", "ldd"]
    programs += ["kube-proxy", "coredns", "iptables", "nsenter"]
    return all(map(find_program, programs)) and _CNI_PLUGINS.exists() and isolation.available()


def start_runtime(plane):
    routes = [{"dst": f"{plane.address}/32"}, {"dst": str(isolation.SERVICES)}]
    network = {"type": "host-local", "subnet": str(isolation.PODS), "routes": routes}
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "hairpinMode": True, "ipam": network}
    Path("/run/cni-config").mkdir()
    Path("/run/cni-config/lab.conflist").write_text(
        json.dumps({"cniVersion": "0.4.0", "name": "lab", "plugins": [bridge]})
    )
    config = plane.directory / "containerd.toml"
    config.write_text(_CONTAINERD_CONFIG.format(pause=json.dumps(images.PAUSE), plugins=json.dumps(str(_CNI_PLUGINS))))
    containerd = plane.launch("containerd", f"--config={config}")
    containerd.wait_for(lambda: "successfully booted" in containerd.output())
    for build in (images.pause, images.python):
        subprocess.run(["ctr", "--namespace=k8s.io", "images", "import", "-"], input=build(), check=True)


def start_kubelet(plane):
    """Returns a function that waits until the node takes pods."""
    credentials = plane.credentials
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": plane.address,
        "containerRuntimeEndpoint": f"unix://{_SOCKET}",
        "authentication": {"x509": {"clientCAFile": str(credentials.ca)}},
        "tlsCertFile": str(credentials.server),
        "tlsPrivateKeyFile": str(credentials.server_key),
        "cgroupDriver": "cgroupfs",
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "oomScoreAdj": 0,
        "clusterDNS": [plane.address],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "volumePluginDir": "/run/flex",
        # An image that is collected cannot be pulled again.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
    }
    config = plane.directory / "kubelet.json"
    config.write_text(json.dumps(settings))
    plane.launch_controller("kube-scheduler")
    kubelet = plane.launch(
        "kubelet", f"--config={config}", f"--kubeconfig={plane.kubeconfig}", f"--node-ip={plane.address}"
    )
    return lambda: kubelet.wait_for(lambda: _takes_pods(plane), START_SECONDS)


def start_network(plane):
    plane.launch(
        "kube-proxy",
        f"--kubeconfig={plane.kubeconfig}",
        f"--cluster-cidr={isolation.PODS}",
        f"--bind-address={plane.address}",
        # Either would change a setting of the whole machine.
        "--conntrack-max-per-core=0",
        "--oom-score-adj=0",
    )
    config = plane.directory / "Corefile"
    config.write_text(_COREFILE.format(address=plane.address, kubeconfig=json.dumps(str(plane.kubeconfig))))
    plane.launch("coredns", "-conf", config)


def _takes_pods(plane):
    # A node is tainted from its creation until the controllers have seen it ready.
    body = plane.get(f"/api/v1/nodes/{isolation.NODE_NAME}")
    return body and not json.loads(body)["spec"].get("taints")
