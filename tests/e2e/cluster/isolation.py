"""Namespaces and cgroups for a local cluster, so that a kubelet changes nothing on the host and has no route out.

All but the cgroups go when the first process inside ends, and none has a name that a second cluster could want.
"""

import contextlib
import ipaddress
import os
import re
import secrets
import socket
import subprocess
from pathlib import Path

from tests.support.processes import wait_until

NODE_NAME = "lab"
NODE_ADDRESS = "10.77.0.1"
SERVICES = ipaddress.ip_network("10.78.0.0/24")
PODS = ipaddress.ip_network("10.79.0.0/24")

_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--mount-proc", "--kill-child"]
_CGROUPS = Path("/sys/fs/cgroup")
_CGROUPS_FILE = "cgroups"
# The kubelet writes these machine-wide settings if they differ, so it is shown private copies.
_KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def available():
    if os.geteuid() != 0 or not os.access(_CGROUPS / "memory", os.W_OK):
        return False
    return subprocess.run([*_UNSHARE, "test", "-d", "/proc/sys/net/bridge"], capture_output=True).returncode == 0


def enter(directory, command):
    """Replaces this process with one that runs the command inside."""
    name = f"perdure-lab-{secrets.token_hex(4)}"
    # Beneath the caller's own, so that its limits still hold.
    groups = [_CGROUPS / each.removeprefix("name=") / path.lstrip("/") / name for each, path in _hierarchies()]
    (directory / _CGROUPS_FILE).write_text("\n".join(map(str, groups)))
    for group in groups:
        group.mkdir()
        for setting in ("cpuset.cpus", "cpuset.mems"):
            if (group / setting).exists():
                (group / setting).write_text((group.parent / setting).read_text())
        # By default all of the cluster's processes together would weigh as one, and starve on a busy machine.
        if (group / "cpu.shares").exists():
            (group / "cpu.shares").write_text(str(10 * 1024))
        (group / "cgroup.procs").write_text(str(os.getpid()))
    os.execvp(_UNSHARE[0], [*_UNSHARE, *command])


def furnish():
    """Sets up the inside, as its first process."""
    assert os.getpid() == 1, "This would change the host's own mounts."
    socket.sethostname(NODE_NAME)
    _run("ip", "link", "set", "lo", "up")
    _run("ip", "link", "add", "node0", "up", "type", "bridge")
    _run("ip", "address", "add", f"{NODE_ADDRESS}/32", "dev", "node0")
    _run("ip", "route", "add", str(SERVICES), "dev", "node0")
    # Both belong to this network namespace. Services need them.
    for name in ("ipv4/ip_forward", "bridge/bridge-nf-call-iptables"):
        Path("/proc/sys/net", name).write_text("1")

    _run("mount", "-t", "sysfs", "sysfs", "/sys")
    for private in (_CGROUPS, "/run", "/var/lib", "/var/log"):
        _run("mount", "-t", "tmpfs", "tmpfs", private)
    for controllers, _ in _hierarchies():
        target = _CGROUPS / controllers.removeprefix("name=")
        target.mkdir()
        _run("mount", "-t", "cgroup", "-o", re.sub("^name=", "none,name=", controllers), "cgroup", target)
    for name, value in _KUBELET_SYSCTLS.items():
        _cover(Path("/proc/sys", name), f"{value}\n")
    # An x86 kubelet under emulation exits unless it finds a clock speed, which Arm does not list.
    cpuinfo = Path("/proc/cpuinfo")
    if "cpu MHz" not in (text := cpuinfo.read_text()):
        _cover(cpuinfo, re.sub(r"(?m)^processor.*", r"\g<0>\ncpu MHz\t\t: 2000.000", text))
    _run("mount", "--make-rshared", "/")


def remove_cgroups(directory):
    """Returns once every process that was inside has ended."""
    record = directory / _CGROUPS_FILE
    if record.exists():
        wait_until(
            lambda: all(map(_remove_cgroup, record.read_text().splitlines())), what="the cluster's processes to end"
        )
        record.unlink()


def _remove_cgroup(group):
    for each, _, _ in os.walk(group, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(each)
    return not os.path.exists(group)


def _hierarchies():
    """The controllers of each cgroup v1 hierarchy, and this process's place in it."""
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    return [(controllers, path) for _, controllers, path in rows if controllers]


def _cover(target, text):
    copy = Path("/run", target.name)
    copy.write_text(text)
    _run("mount", "--bind", copy, target)


def _run(*command):
    subprocess.run(command, check=True)
