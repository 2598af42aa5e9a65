import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[4]


def test_the_check_fails_when_a_crd_is_stale(tmp_path):
    for folder in ("crds", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    check = [sys.executable, tmp_path / "scripts/generate_crds.py", "--check"]
    subprocess.run(check, check=True)
    signals = tmp_path / "crds/workflowsignals.yaml"
    signals.write_text(signals.read_text().replace("signalName", "name"))
    stale = subprocess.run(check, capture_output=True, text=True)
    assert stale.returncode == 1
    assert "crds/workflowsignals.yaml" in stale.stderr


def test_each_crd_fits_in_the_annotation_that_kubectl_apply_writes():
    for path in (ROOT / "crds").glob("*.yaml"):
        assert len(json.dumps(yaml.safe_load(path.read_text()), separators=(",", ":"))) < 256 << 10


def undescribed(schema, path):
    for name, field in schema.get("items", schema).get("properties", {}).items():
        if not field.get("description"):
            yield f"{path}.{name}"
        yield from undescribed(field, f"{path}.{name}")


@pytest.mark.parametrize("kind", ["definitions", "executions", "schedules", "signals", "policies", "accesspolicies"])
def test_every_field_has_a_description(kind):
    [version] = yaml.safe_load((ROOT / f"crds/workflow{kind}.yaml").read_text())["spec"]["versions"]
    # The API server describes this one itself, and allows no other text.
    assert list(undescribed(version["schema"]["openAPIV3Schema"], "")) == [".metadata"]
