"""What a definition's actions refer to: templates, and other definitions."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from perdure_model.definition import model
from perdure_model.definition.input_schema import BadInput, checked_input, schema_problems
from perdure_model.definition.template import Problem, spelling_hint


def all_actions(spec: model.DefinitionSpec) -> Iterator[tuple[str, model.ActionSpec]]:
    """Each step, template and compensation, at any depth, with its path."""
    for section, steps in (("steps", spec.steps), ("finally", spec.finally_), ("templates", spec.templates)):
        yield from actions_in(steps, section)


def actions_in(steps: Sequence[model.StepSpec] | None, section: str) -> Iterator[tuple[str, model.ActionSpec]]:
    for index, step in enumerate(steps or ()):
        path = f"{section}[{index}]"
        yield path, step
        if step.compensate:
            yield f"{path}.compensate", step.compensate
        yield from actions_in(step.steps, f"{path}.steps")
        yield from actions_in(step.finally_, f"{path}.finally")


def referenced_definitions(spec: model.DefinitionSpec) -> list[str]:
    """The definitions that this one runs or takes templates from, as NAME or NAMESPACE/NAME. Each may need others."""
    calls = (action.workflow or action.use for _, action in all_actions(spec))
    return list(dict.fromkeys(call.definition_ref.key for call in calls if call and call.definition_ref))


def reference_problems(spec: model.DefinitionSpec, others: Mapping[str, model.DefinitionSpec]) -> Iterator[Problem]:
    """Checks each call of a template or a definition. A reference to one that `others` lacks is passed over."""
    templates = {key: {each.name: each for each in other.templates or ()} for key, other in others.items()}
    own_templates = {each.name: each for each in spec.templates or ()}
    for path, action in all_actions(spec):
        if action.workflow and (child := action.workflow.definition_ref):
            if child.key in others and not others[child.key].steps:
                yield Problem(f"{path}.workflow.definitionRef", f"{child.key} has only templates; call one with use")
        elif use := action.use:
            known = templates.get(use.definition_ref.key) if use.definition_ref else own_templates
            if known is None:
                continue
            if use.template not in known:
                hint = spelling_hint(use.template, list(known)[:200])
                yield Problem(f"{path}.use.template", f"there is no template {use.template}{hint}")
            elif problem := _input_problem(known[use.template].input_schema, use.input):
                yield Problem(f"{path}.use.input", problem)


def _input_problem(schema: dict[str, Any] | None, input: Any) -> str | None:
    """Of an input that has expressions, only the keys can be checked before the run."""
    if schema is None or schema_problems(schema, ""):
        return None
    if "${" not in json.dumps(input):
        try:
            checked_input(schema, input)
        except BadInput as error:
            return str(error)
    elif isinstance(input, dict):
        properties = schema.get("properties", {})
        if schema.get("additionalProperties") is False and "patternProperties" not in schema:
            for key in input:
                if key not in properties:
                    return f"the template takes no {key:.80}{spelling_hint(key, properties)}"
        for key in schema.get("required", ()):
            # A property with a schema of its own, or a reference to one, may have a default.
            described = properties.get(key)
            if key not in input and not (isinstance(described, dict) and described.keys() & {"default", "$ref"}):
                return f"the template needs {key:.80}"
    return None
