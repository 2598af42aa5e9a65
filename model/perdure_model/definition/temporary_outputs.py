"""Finds the steps whose output names a volume or a service, which is gone when its group ends."""

from collections import defaultdict
from collections.abc import Mapping

from perdure_model.definition.compiled import CompiledStep, Template
from perdure_model.definition.model import StepSpec


def temporary_outputs(specs: Mapping[CompiledStep, StepSpec], templates: Mapping[str, Template]) -> set[CompiledStep]:
    """Follows each such output outwards, through groups' outputs and the definition's own templates."""
    passed_to = defaultdict(list)
    for step, spec in specs.items():
        sources = step.group.output_steps if step.group else []
        if spec.use and not spec.use.definition_ref and spec.use.template in templates:
            sources = templates[spec.use.template].group.steps
        for source in sources:
            passed_to[source].append(step)
    found = set()
    pending = [step for step, spec in specs.items() if spec.volume or spec.service]
    while pending:
        found.add(step := pending.pop())
        pending += passed_to.pop(step, [])
    return found
