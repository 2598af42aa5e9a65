"""The schema of the step kinds that act on Kubernetes."""

from typing import Literal

from pydantic import Field, JsonValue

from perdure_model.base import Model
from perdure_model.definition.attempt_options import AttemptOptions

MAX_DECLARED_ARTIFACTS = 50
KEEP_SECONDS = 3600
ARTIFACT_NAME = r"^[A-Za-z][A-Za-z0-9_-]{0,62}$"


class PodSettings(Model):
    """Fields to merge into a pod. Mappings are merged by key, and lists of named things by name."""

    metadata: dict[str, JsonValue] | None = None
    """The pod's labels and annotations."""
    spec: dict[str, JsonValue] | None = None
    """Fields of a PodSpec, such as serviceAccountName, nodeSelector, volumes and initContainers."""
    container: dict[str, JsonValue] | None = None
    """Fields of a Container, such as securityContext, envFrom and volumeMounts."""


class InputArtifact(Model):
    """A file or a directory for the container: exactly one of from, text, url, bucket and git."""

    path: str
    """Where the container finds it."""
    from_: JsonValue = Field(default=None, alias="from")
    """An earlier step's artifact. A list or a mapping of artifacts makes a directory."""
    text: str | None = None
    """The file's content."""
    url: str | None = None
    """An http or https URL to download."""
    bucket: str | None = None
    """An object, as in s3://bucket/key. With a final /, all those under that prefix. storage://KEY is in the worker's
    storage."""
    git: str | None = None
    """The http or https URL of a repository to check out."""
    revision: str | None = None
    """For git: a branch, tag or commit. By default, HEAD."""
    depth: int | None = Field(default=None, ge=1)
    """For git: how many commits to fetch. By default, all."""
    secret: str | None = None
    """For url, bucket and git: the Secret that has the credentials."""
    sha256: str | None = None
    """For url and bucket: the digest that the file must have."""
    unpack: bool = False
    """For url and bucket: the file is a tar or zip archive, to unpack at path."""
    sub_path: str | None = None
    """For from: the part of a directory to take."""
    executable: bool = False
    """Makes the file executable."""
    optional: bool = False
    """For from and bucket: a null artifact or a missing object does not fail the step."""


class OutputArtifact(Model):
    """A file or a directory that the container leaves."""

    name: str = Field(pattern=ARTIFACT_NAME)
    """Later steps read steps.STEP.output.artifacts.NAME."""
    path: str
    """Where the container leaves it. End a directory's path with /."""
    optional: bool = False
    """If it is missing, the artifact is null and the step does not fail."""
    bucket: str | None = None
    """Copies it there for good, as in s3://bucket/key or storage://KEY, so that it does not expire with the run."""
    secret: str | None = None
    """For bucket: the Secret that has the credentials."""


class PodAction(AttemptOptions):
    inputs: list[InputArtifact] | None = Field(default=None, max_length=MAX_DECLARED_ARTIFACTS)
    """Files and directories that are put in place before the container starts."""
    mounts: dict[str, str] | None = None
    """By path, the PersistentVolumeClaims to mount, such as the output of a volume step."""


class JobOptions(PodAction):
    outputs: list[OutputArtifact] | None = Field(default=None, max_length=MAX_DECLARED_ARTIFACTS)
    """Files and directories to keep if the container succeeds. The step's output then has result and artifacts."""
    ttl_seconds_after_finished: int = Field(default=KEEP_SECONDS, ge=0, le=2**31 - 1)
    """How long the Job and its pod are kept once the run has recorded its outcome."""
    ttl_seconds_after_failure: int | None = Field(default=None, ge=0, le=2**31 - 1)
    """The same for a Job that failed. By default, ttlSecondsAfterFinished."""


class JobAction(JobOptions):
    """A Kubernetes Job. Its output is the JSON that the first container writes to /dev/termination-log."""

    template: dict[str, JsonValue]
    """A pod template, with expressions."""


class Container(Model):
    image: str = Field(min_length=1)
    """The container's image."""
    source: str | None = None
    """A program's text, which is given to command as a file. It is taken as written, with no expressions."""
    command: list[str] | None = Field(default=None, min_length=1)
    """By default, sh -e for a source with no #! line, and the image's entry point if there is no source."""
    args: list[str] | None = None
    """The program's arguments."""
    env: dict[str, str] | None = None
    """Environment variables. A value may be ${secrets.NAME.KEY}, with nothing around it."""
    working_dir: str | None = None
    """The directory to start in."""
    resources: dict[str, JsonValue] | None = None
    """The container's requests and limits."""
    pod: PodSettings | None = None
    """Any other fields of the pod: metadata, spec and container."""


class ScriptAction(JobOptions, Container):
    """A program in a container, run as a Job."""

    result: str | None = None
    """Where the step's output comes from: stdout, a file's path, or a directory's with a final /, which gives its
    files by name. By default, JSON in /dev/termination-log."""
    format: Literal["text", "json", "lines"] | None = None
    """How the result is read: text (the default), json or lines."""


class ServiceAction(PodAction, Container):
    """A server that runs until its group or run ends. The step ends when it is ready, and its output has host."""

    port: int | None = Field(default=None, ge=1, le=65535)
    """It is ready once this port accepts connections. A readinessProbe in pod.container can say otherwise."""


class VolumeAction(AttemptOptions):
    """A PersistentVolumeClaim that lasts until its group or run ends. Its output is its name, for mounts."""

    size: str
    """The storage to request, as in 10Gi."""
    storage_class_name: str | None = None
    """By default, the cluster's default class."""
    access_mode: Literal["ReadWriteOnce", "ReadWriteMany", "ReadWriteOncePod"] = "ReadWriteOnce"
    """ReadWriteOnce (one node at a time), ReadWriteMany or ReadWriteOncePod."""


class ResourceAction(AttemptOptions):
    """A change to a Kubernetes object, and a wait for it. Its output is the object."""

    action: Literal["create", "apply", "patch", "delete", "get"] = "apply"
    """create, apply, patch (a JSON merge patch, unless jsonPatch is set), delete or get."""
    manifest: dict[str, JsonValue]
    """The object, with expressions. To get or delete it, only apiVersion, kind and metadata.name are needed."""
    selector: str | None = None
    """For get and delete: a label selector, as in app=web, in place of metadata.name. Then get gives a list."""
    owned: bool = False
    """For create and apply: Kubernetes deletes the object together with the run's WorkflowExecution."""
    json_patch: list[dict[str, JsonValue]] | None = Field(default=None, min_length=1)
    """For patch: the operations of a JSON Patch."""
    condition: str | None = None
    """Waits until the object's condition of this type is True."""
    until: str | None = None
    """Waits until this expression holds. Its only variable is object."""
    fail_when: str | None = None
    """Fails the step if this expression holds during the wait. Its only variable is object."""
