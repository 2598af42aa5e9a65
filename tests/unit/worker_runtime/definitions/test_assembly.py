"""From a step in a definition to the pod that Kubernetes is given."""

import json
import uuid

import pytest
import yaml

from perdure import ApplicationError
from perdure.definitions.containers import secrets
from perdure.definitions.containers.assembly import Extras, StorageFolder, assemble
from perdure.definitions.containers.job_step import JobAttempt
from perdure.definitions.containers.settings import StepSettings
from perdure.definitions.masking import SecretMasker
from perdure_model.definition import DefinitionSpec
from perdure_model.definition.containers.pod_fields import pod_field_problems
from perdure_model.definition.expression.meter import CostMeter
from perdure_model.definition.plan import compile_plan

SETTINGS = StepSettings(storage="s3://b", storage_secret="storage-keys", helper_image="perdure")
ARTIFACT = {"key": f"runs/{uuid.UUID(int=1)}/artifacts/job/a", "sha256": "0" * 64, "size": 1, "type": "file"}
TAKES = "inputs: [{path: /in, from: '${input}'}]"


def pod_of(fields, input=None, more="", settings=SETTINGS):
    text = f"steps: [{{name: a, script: {{image: own, {fields}}}}}]\n{more}"
    plan = compile_plan(DefinitionSpec.model_validate(yaml.safe_load(text)))
    assert plan.problems == []
    arguments = plan.main.steps[0].action.node.evaluate({"input": input}, CostMeter())
    storage = StorageFolder("s3://b/ns", None, "runs/r/artifacts/job")
    pod = assemble(arguments["template"], Extras(arguments["extras"]), settings, storage)
    assert list(pod_field_problems(pod, "")) == []
    return pod["spec"]


def containers(spec):
    return {each["name"]: each for each in (*spec.get("initContainers", []), *spec["containers"])}


def transfers(container):
    return [json.loads(each.replace("$$", "$")) for each in container["args"]]


def test_a_plain_script_is_one_container_and_needs_no_settings():
    spec = pod_of("source: date, args: ['${input}']", "$(HOME)", settings=StepSettings())
    [main] = containers(spec).values()
    assert (main["command"], main["args"]) == (["sh", "-e", "/perdure/script"], ["$$(HOME)"])
    assert containers(pod_of("source: '#!/bin/perl'"))["main"]["command"] == ["/perdure/script"]


def test_a_steps_own_settings_override_the_defaults():
    defaults = """podDefaults:
      spec: {nodeSelector: {pool: '${input}', zone: a}, initContainers: [{name: setup, image: other}]}
      container: {env: [{name: A, valueFrom: {}}, {name: B, value: b}], resources: {limits: {cpu: 1, memory: 1Gi}}}
    """
    spec = pod_of(
        "env: {A: own}, resources: {limits: {cpu: 2}}, pod: {spec: {nodeSelector: {zone: b}}}", "gpu", defaults
    )
    setup, main = containers(spec).values()
    assert spec["nodeSelector"] == {"pool": "gpu", "zone": "b"}
    assert main["env"] == [{"name": "B", "value": "b"}, {"name": "A", "value": "own"}]
    assert (main["resources"]["limits"], setup["resources"]["limits"]["cpu"]) == ({"cpu": 2, "memory": "1Gi"}, 1)


def test_only_the_storages_own_containers_get_its_credentials():
    fields = """inputs: [{path: /a, from: '${input}'}, {path: /b, bucket: 's3://x/y', secret: mine},
                         {path: /c, git: 'https://example.com/${"a/b c"}'}],
                outputs: [{name: d, path: '/out/$(AWS_SECRET_ACCESS_KEY)'}]"""
    found = containers(pod_of(fields, ARTIFACT, "podDefaults: {container: {envFrom: [{secretRef: {name: all}}]}}"))
    assert {name: [each["secretRef"]["name"] for each in it.get("envFrom", [])] for name, it in found.items()} == {
        "perdure-fetch": ["storage-keys"],
        "perdure-fetch-0": ["mine"],
        "perdure-fetch-1": [],
        "main": ["all"],
        "perdure-keep": ["storage-keys"],
    }
    assert transfers(found["perdure-fetch-1"])[0]["git"] == "https://example.com/a/b%20c"
    assert "/out/$$(AWS" in found["perdure-keep"]["args"][0]


def test_a_path_stays_on_the_volume_or_input_that_it_is_in():
    fields = """mounts: {/work: claim}, inputs: [{path: /src, from: '${input}'}, {path: /work/a, from: '${input}'}],
                outputs: [{name: a, path: /src/bin/app}, {name: b, path: /app/dist/}, {name: c, path: /tmp/c}]"""
    found = containers(pod_of(fields, ARTIFACT))
    mounts = {each["mountPath"]: each.get("subPath") for each in found["main"]["volumeMounts"]}
    assert mounts.keys() == {"/work", "/src", "/app/dist", "/tmp"}
    assert [each["within"] for each in transfers(found["perdure-fetch"])] == [mounts["/src"], "a"]
    kept = [each["within"] for each in transfers(found["perdure-keep"])]
    assert kept == [f"{mounts['/src']}/bin/app", mounts["/app/dist"], f"{mounts['/tmp']}/c"]


def test_lists_and_mappings_of_artifacts_are_directories():
    value = {"parts": [ARTIFACT] * 11, "none": [], "skipped": None}
    fetch = containers(pod_of(TAKES.replace("path", "optional: true, path"), value))["perdure-fetch"]
    paths = [each["path"] for each in transfers(fetch)]
    assert paths == ["/in", "/in/parts", *(f"/in/parts/{index:02}" for index in range(11)), "/in/none"]


def test_helpers_are_root_only_if_the_step_names_no_user():
    def user_of(settings):
        return containers(pod_of(f"{TAKES}, pod: {settings}", ARTIFACT))["perdure-fetch"]["securityContext"]

    assert user_of("{}")["runAsUser"] == 0
    assert user_of("{container: {securityContext: {runAsUser: 7, privileged: true}}}") == {
        "runAsUser": 7,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    assert "runAsUser" not in user_of("{spec: {securityContext: {runAsNonRoot: true}}}")


@pytest.mark.parametrize(("own", "helpers"), [("{}", {}), ("{limits: {memory: 16Mi}}", {"memory": "1Gi"})])
def test_helpers_have_limits_only_where_the_step_has(own, helpers):
    assert containers(pod_of(f"{TAKES}, resources: {own}", ARTIFACT))["perdure-fetch"]["resources"]["limits"] == helpers


@pytest.mark.parametrize(
    ("fields", "input", "message"),
    [
        (TAKES, None, "The artifact for /in is null"),
        (TAKES, "text", "is not an artifact"),
        (TAKES, ARTIFACT | {"key": "../other/" + ARTIFACT["key"]}, "is not an artifact"),
        (TAKES, {"..": ARTIFACT}, "cannot be the name of a file"),
        (TAKES, [ARTIFACT] * 2001, "may take 2000 artifacts"),
        (f"{TAKES}, pod: {{spec: {{shareProcessNamespace: true}}}}", ARTIFACT, "cannot share processes"),
        (f"{TAKES}, pod: {{container: {{volumeMounts: '${{[1]}}'}}}}", ARTIFACT, "malformed"),
        ("outputs: [{name: a, path: '/out/${input}'}]", "../etc", "must be an absolute path"),
        ("inputs: [{path: /a, text: '${input}'}]", "x" * 205_000, "may have 200 KiB together"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_value_fails_the_step_with_its_cause(fields, input, message):
    with pytest.raises(ApplicationError, match=message) as raised:
        pod_of(fields, input)
    assert raised.value.non_retryable


def test_an_input_is_fetched_after_the_one_that_it_is_in():
    fields = """inputs: [{path: /src/vendor/lib, from: '${input}'}, {path: /src/vendor, from: '${input}'},
                         {path: /src/vendor/data, url: 'https://example.com'}, {path: /src, git: 'https://example.com'}]"""
    paths = [each["path"] for fetch in pod_of(fields, ARTIFACT)["initContainers"] for each in transfers(fetch)]
    assert paths == ["/src", "/src/vendor", "/src/vendor/lib", "/src/vendor/data"]


def test_a_checkout_is_marked_alike_only_for_the_attempts_of_one_item():
    def mark(step, suffix, run_id):
        arguments = {"template": {}, "extras": {"inputs": [{"path": "/src", "git": "https://example.com"}]}}
        (extras,) = JobAttempt(step, suffix, arguments, run_id)._extras
        return Extras(extras).inputs[0]["step"]

    assert mark("a", "-1", "run") == mark("a", "-1", "run")
    assert mark("a", "-1", "run") not in {mark("a", "-2", "run"), mark("a-1", "", "run"), mark("a", "-1", "other")}


async def test_the_secret_of_a_transfer_is_masked_only_in_that_transfers_log():
    class Api:
        async def secret(self, name):
            return {"own": {"key": b"s3cret"}, "bucket": {"AWS_ALLOW_HTTP": b"true"}}[name]

    async def masked(*helper):
        mask = SecretMasker()
        assert await secrets.add_to_mask(Api(), {"spec": {"template": {"spec": spec}}}, mask, *helper)
        return mask.text("true s3cret")

    fields = """env: {KEY: '${secrets.own.key}'},
                inputs: [{path: /a, bucket: 's3://x/y', secret: bucket}, {path: /b, from: '${input}'}]"""
    spec = pod_of(fields, ARTIFACT)
    assert await masked() == await masked("perdure-fetch") == "true ***"
    assert await masked("perdure-fetch-0") == "*** ***"


def test_a_key_in_the_storage_is_moved_with_the_storages_credentials():
    spec = pod_of("inputs: [{path: /in, bucket: '${input}'}]", "storage://cache/")
    [fetcher] = spec["initContainers"]
    assert (fetcher["command"][-1], fetcher["envFrom"]) == ("s3://b/ns", [{"secretRef": {"name": "storage-keys"}}])
