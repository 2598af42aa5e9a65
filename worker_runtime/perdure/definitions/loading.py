"""The definition in a run's header, compiled once for all the runs that share it."""

import functools
from collections.abc import Mapping

from temporalio.api.common.v1 import Payload

from perdure.failures import ApplicationError
from perdure_model.definition.model import DefinitionSpec
from perdure_model.definition.plan import compile_plan
from perdure_model.definition.revision import Revision
from perdure_model.definition.start import definition_header, read_header


class Definition:
    def __init__(self, spec: DefinitionSpec, children: Mapping[str, DefinitionSpec], revision: Revision) -> None:
        self.plan = plan = compile_plan(spec, revision)
        if plan.problems:
            message = f"The definition is invalid: {plan.problems[0]}"
            raise ApplicationError(message, type="InvalidDefinition", non_retryable=True)
        self.children = children
        self.steps = {step.name: step for step in (*plan.steps, *plan.final_steps)}
        self.followers: dict[str, list[str]] = {name: [] for name in self.steps}
        for step in self.steps.values():
            for earlier in step.after:
                self.followers[earlier].append(step.name)
        self._headers: dict[str, Payload] = {}

    def header_for(self, child: str) -> Payload:
        if child not in self._headers:
            self._headers[child] = definition_header(self.children[child], self.children, self.plan.revision)
        return self._headers[child]


@functools.lru_cache(256)
def load(header: bytes) -> Definition:
    return Definition(*read_header(header))
