"""Names for the versions of a worker deployment."""

from temporalio.api.deployment.v1 import WorkerDeploymentOptions, WorkerDeploymentVersion
from temporalio.api.enums.v1 import WorkerVersioningMode

_VERSIONED = WorkerVersioningMode.WORKER_VERSIONING_MODE_VERSIONED


def version_of(options: WorkerDeploymentOptions) -> WorkerDeploymentVersion | None:
    if options.worker_versioning_mode != _VERSIONED:
        return None
    return WorkerDeploymentVersion(deployment_name=options.deployment_name, build_id=options.build_id)


def version_name(version: WorkerDeploymentVersion | None) -> str:
    """`deployment:build id`, as search attributes show it. Empty for unversioned workers."""
    return f"{version.deployment_name}:{version.build_id}" if version and version.build_id else ""
