"""The calls that set and list a namespace's policies, including the rate limits of its task queues."""

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueueConfig
from temporalio.api.workflowservice import v1 as api

from perdure_cluster.registry.namespaces import NamespaceRegistry
from perdure_cluster.registry.policies import PolicyRegistry
from perdure_protocol import calls
from perdure_protocol.calls import admin
from perdure_protocol.endpoint import Handlers
from perdure_protocol.errors import Unimplemented
from perdure_protocol.policy_rules import check_policy
from perdure_protocol.proto import policy_pb2 as messages
from perdure_protocol.validation import check_name

# Holds the rates that are set through Temporal's API.
TASK_QUEUE_POLICY = "task-queue-config"
_IDENTIFYING_FIELDS = {"namespace", "identity", "task_queue", "task_queue_type"}


class PolicyCalls:
    def __init__(self, policies: PolicyRegistry, namespaces: NamespaceRegistry) -> None:
        self._documents = policies.documents
        self._namespaces = namespaces

    def register(self, handlers: Handlers) -> None:
        handlers.add(admin.SET_POLICY, self._set)
        handlers.add(admin.LIST_POLICIES, self._list)
        handlers.add(calls.UPDATE_TASK_QUEUE_CONFIG, self._set_rate)

    async def _set(self, request: messages.SetPolicyRequest) -> messages.SetPolicyResponse:
        check_name("The policy's name", request.name)
        await self._namespaces.get(request.namespace)
        policy = request.policy if request.HasField("policy") else None
        if policy:
            policy.namespace, policy.name = request.namespace, request.name
            check_policy(policy)
        await self._documents.update(request.namespace, request.name, change=lambda _: policy)
        return messages.SetPolicyResponse()

    async def _list(self, request: messages.ListPoliciesRequest) -> messages.ListPoliciesResponse:
        await self._namespaces.get(request.namespace)
        return messages.ListPoliciesResponse(policies=await self._documents.list(request.namespace))

    async def _set_rate(self, request: api.UpdateTaskQueueConfigRequest) -> api.UpdateTaskQueueConfigResponse:
        check_name("task_queue", request.task_queue)
        settings = {field.name for field, _ in request.ListFields()} - _IDENTIFYING_FIELDS
        if settings != {"update_queue_rate_limit"} or request.task_queue_type != TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY:
            raise Unimplemented("Of a task queue's configuration, Perdure has only the rate limit on activities.")
        await self._namespaces.get(request.namespace)
        update, config = request.update_queue_rate_limit, TaskQueueConfig()

        def change(policy: messages.Policy | None) -> messages.Policy | None:
            policy = policy or messages.Policy(namespace=request.namespace, name=TASK_QUEUE_POLICY)
            if update.HasField("rate_limit"):
                policy.task_queue_rates[request.task_queue] = update.rate_limit.requests_per_second
                config.queue_rate_limit.rate_limit.CopyFrom(update.rate_limit)
            else:
                policy.task_queue_rates.pop(request.task_queue, None)
            check_policy(policy)
            return policy if policy.task_queue_rates else None

        await self._documents.update(request.namespace, TASK_QUEUE_POLICY, change=change)
        return api.UpdateTaskQueueConfigResponse(config=config)
