"""Signals the current run of a workflow's chain. A signal request, unlike a cancel request, cannot name a chain."""

from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionRequest, SignalWorkflowExecutionRequest

from perdure_protocol import calls
from perdure_protocol.endpoint import Endpoint
from perdure_protocol.errors import NotFound


async def signal_chain(engine: Endpoint, request: SignalWorkflowExecutionRequest, first_run_id: str) -> None:
    """Tries the request's own run first, because even a closed run acknowledges a duplicate signal.

    Raises NotFound if the chain has ended. A later workflow with the same id never gets the signal.
    """
    target = request.workflow_execution
    describe = DescribeWorkflowExecutionRequest(namespace=request.namespace)
    describe.execution.workflow_id = target.workflow_id
    while True:
        try:
            await engine.call(calls.SIGNAL, request)
            return
        except NotFound:
            current = (await engine.call(calls.DESCRIBE, describe)).workflow_execution_info
            if current.first_run_id != first_run_id or current.execution.run_id == target.run_id:
                raise
            target.run_id = current.execution.run_id
