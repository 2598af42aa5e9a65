"""What kustomize makes of the manifests, once they are edited as the guide says."""

import shutil
import subprocess

import pytest
import yaml

from tests.support.tools import REPOSITORY, require_program

INSTALLS = ["manifests", "manifests/overlays/small", "manifests/overlays/existing-etcd"]
WORKERS = ["manifests/components/worker", "examples/hello"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkout")
    for folder in ("manifests", "examples/hello"):
        shutil.copytree(REPOSITORY / folder, root / folder)
    # The CRDs are slow to build, and hold nothing that is checked here.
    for folder, kustomization in {
        "crds": {"resources": []},
        "openshift": {"resources": ["../manifests"], "components": ["../manifests/components/openshift"]},
    }.items():
        (root / folder).mkdir()
        (root / folder / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    image = root / "manifests/components/image/kustomization.yaml"
    edited = yaml.safe_load(image.read_text())
    edited["images"][0] |= {"newName": "example.com/team/perdure", "newTag": "7"}
    image.write_text(yaml.safe_dump(edited))

    def build(folder):
        printed = subprocess.check_output([require_program("kubectl"), "kustomize", root / folder])
        return list(yaml.safe_load_all(printed))

    return {folder: build(folder) for folder in (*INSTALLS, *WORKERS, "openshift")}


def pods(objects):
    workloads = [each for each in objects if "template" in each.get("spec", {})]
    return {each["metadata"]["name"]: each["spec"]["template"]["spec"] for each in workloads}


@pytest.mark.parametrize("folder", INSTALLS + WORKERS)
def test_the_image_that_the_guide_sets_is_used_everywhere(built, folder):
    ours = [pod for name, pod in pods(built[folder]).items() if name != "perdure-etcd"]
    assert {container["image"] for pod in ours for container in pod["containers"]} == {"example.com/team/perdure:7"}


@pytest.mark.parametrize("folder", INSTALLS)
def test_an_install_has_no_job_since_that_could_not_be_applied_again_or_kept_in_sync(built, folder):
    assert "Job" not in {each["kind"] for each in built[folder]}


@pytest.mark.parametrize("folder", ["openshift", *WORKERS])
def test_no_pod_names_a_user_or_group_that_openshift_would_refuse(built, folder):
    named = {key for pod in pods(built[folder]).values() for key in pod["securityContext"]}
    assert "runAsNonRoot" in named
    assert not named & {"runAsUser", "runAsGroup", "fsGroup"}


@pytest.mark.parametrize("folder", INSTALLS)
def test_history_has_a_service_account_for_the_identity_of_its_archive(built, folder):
    accounts = {each["metadata"]["name"] for each in built[folder] if each["kind"] == "ServiceAccount"}
    [history] = [
        pod for pod in pods(built[folder]).values() if "--role=history" in pod["containers"][0].get("args", ())
    ]
    assert history["serviceAccountName"] in accounts


def test_etcd_has_the_fixes_for_corruption_and_stale_reads(built):
    [etcd] = pods(built["manifests"])["perdure-etcd"]["containers"]
    version = etcd["image"].rpartition(":")[2].partition("-")[0]
    assert tuple(map(int, version.split("."))) >= (3, 5, 28)
