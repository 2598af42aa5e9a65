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
    def __init__(
        self, spec: DefinitionSpec, children: Mapping[str, DefinitionSpec], revision: Revision, key: str = ""
    ) -> None:
        self.plan = plan = compile_plan(spec, revision)
        if plan.problems:
            message = f"The definition is invalid: {plan.problems[0]}"
            raise ApplicationError(message, type="InvalidDefinition", non_retryable=True)
        self.children = children
        # Its key in `children`. Empty for the run's own definition.
        self.key = key
        self.compensation_numbers = {action: number for number, action in enumerate(plan.compensations)}
        # The rows of a run's summary, by name.
        self.rows = {step.full_name: step for step in plan.main.all_steps()}
        self._libraries = {key: self}
        self._headers: dict[str, Payload] = {}

    def library(self, key: str) -> "Definition":
        """The definition with that key, compiled for the sake of its templates."""
        if key not in self._libraries:
            self._libraries[key] = Definition(self.children[key], self.children, self.plan.revision, key)
        return self._libraries[key]

    def header_for(self, child: str) -> Payload:
        if child not in self._headers:
            self._headers[child] = definition_header(self.children[child], self.children, self.plan.revision)
        return self._headers[child]


@functools.lru_cache(256)
def load(header: bytes) -> Definition:
    return Definition(*read_header(header))
