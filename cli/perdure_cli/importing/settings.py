"""Copies what a namespace has besides runs and schedules. What Perdure has set already is left as it is."""

import contextlib

from temporalio.api.operatorservice import v1 as operator
from temporalio.api.workflowservice import v1 as api
from temporalio.service import RPCStatusCode

from perdure.client.connection import NamespaceConnection
from perdure_cli.importing.temporal import IDENTITY, SourceError, TemporalSource
from perdure_cli.output import note
from perdure_protocol import calls
from perdure_protocol.errors import NotFound


async def find_namespace(target: NamespaceConnection) -> api.DescribeNamespaceResponse | None:
    with contextlib.suppress(NotFound):
        return await target.call(calls.DESCRIBE_NAMESPACE, api.DescribeNamespaceRequest(namespace=target.namespace))
    return None


async def create_namespace(source: TemporalSource, target: NamespaceConnection) -> None:
    info = source.settings.namespace_info
    request = api.RegisterNamespaceRequest(
        namespace=target.namespace,
        description=info.description,
        owner_email=info.owner_email,
        data=info.data,
        workflow_execution_retention_period=source.settings.config.workflow_execution_retention_ttl,
    )
    await target.call(calls.REGISTER_NAMESPACE, request)


async def search_attributes_of_target(target: NamespaceConnection) -> dict[str, int]:
    with contextlib.suppress(NotFound):
        request = operator.ListSearchAttributesRequest(namespace=target.namespace)
        return dict((await target.call(calls.LIST_SEARCH_ATTRIBUTES, request)).custom_attributes)
    return {}


async def search_attributes_of_source(source: TemporalSource) -> dict[str, int]:
    try:
        listed = await source.call(source.operator.list_search_attributes, operator.ListSearchAttributesRequest())
    except SourceError as error:
        if error.status not in (RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.UNIMPLEMENTED):
            raise
        note("The source does not list its search attributes. Add them with `perdure search-attributes add`.")
        return {}
    return dict(listed.custom_attributes)


async def add_search_attributes(target: NamespaceConnection, attributes: dict[str, int]) -> None:
    """Raises AlreadyExists for one that Perdure has with another type."""
    if attributes:
        request = operator.AddSearchAttributesRequest(namespace=target.namespace)
        request.search_attributes.update(attributes)  # type: ignore[arg-type]
        await target.call(calls.ADD_SEARCH_ATTRIBUTES, request)


async def copy_deployments(source: TemporalSource, target: NamespaceConnection) -> None:
    """Sets the current and the ramping version. Each other version appears when its workers poll."""
    try:
        async for page in source.pages(source.service.list_worker_deployments, api.ListWorkerDeploymentsRequest()):
            for deployment in page.worker_deployments:
                if not await _is_routed(target, deployment.name):
                    await _copy_routing(target, deployment)
    except SourceError as error:
        # An older server has no deployments. One that has them turned off denies the call.
        if error.status == RPCStatusCode.PERMISSION_DENIED:
            note(f"No worker deployments are copied. {error.message}")
        elif error.status != RPCStatusCode.UNIMPLEMENTED:
            raise


async def _is_routed(target: NamespaceConnection, name: str) -> bool:
    with contextlib.suppress(NotFound):
        request = api.DescribeWorkerDeploymentRequest(namespace=target.namespace, deployment_name=name)
        described = await target.call(calls.DESCRIBE_DEPLOYMENT, request)
        return described.worker_deployment_info.routing_config.HasField("current_version_changed_time")
    return False


async def _copy_routing(
    target: NamespaceConnection, deployment: api.ListWorkerDeploymentsResponse.WorkerDeploymentSummary
) -> None:
    """The current version is set last, since it marks the deployment as copied."""
    routing = deployment.routing_config
    current, ramping = routing.current_deployment_version.build_id, routing.ramping_deployment_version.build_id
    set_current = api.SetWorkerDeploymentCurrentVersionRequest(build_id=current)
    set_ramp = api.SetWorkerDeploymentRampingVersionRequest(
        build_id=ramping, percentage=routing.ramping_version_percentage
    )
    for request in (set_current, set_ramp):
        request.namespace, request.deployment_name, request.identity = target.namespace, deployment.name, IDENTITY
        request.allow_no_pollers = request.ignore_missing_task_queues = True
    if ramping:
        await target.call(calls.SET_RAMPING_VERSION, set_ramp)
    if current:
        await target.call(calls.SET_CURRENT_VERSION, set_current)
    if routing.ramping_version_percentage and not ramping:
        # A ramp to unversioned workers is refused until there is a current version to ramp from.
        await target.call(calls.SET_RAMPING_VERSION, set_ramp)
