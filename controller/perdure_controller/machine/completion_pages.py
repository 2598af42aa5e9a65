"""Joins the pages of a workflow task's completion that is too large for one request. They are kept only in memory."""

from temporalio.api.workflowservice.v1 import RespondWorkflowTaskCompletedRequest as Request

from perdure_controller.machine.state import Run
from perdure_protocol.errors import Aborted, InvalidArgument


def add_page(run: Run, page: Request) -> None:
    if page.page_number == 0:
        run.pages, run.pages_bytes = [], 0
    _check_order(run, page)
    run.pages_bytes += page.ByteSize()
    if run.pages_bytes > run.limits.history_bytes:
        run.pages, run.pages_bytes = [], 0
        raise InvalidArgument(f"The task's commands pass the history's limit of {run.limits.history_bytes} bytes.")
    run.pages.append(page)


def join_pages(run: Run, last: Request) -> Request:
    _check_order(run, last)
    whole = Request()
    for page in (*run.pages, last):
        whole.MergeFrom(page)
    run.pages, run.pages_bytes = [], 0
    return whole


def _check_order(run: Run, page: Request) -> None:
    if page.page_number != len(run.pages):
        raise Aborted("An earlier page of the task's completion is missing. Send them all again.")
