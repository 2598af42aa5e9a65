"""Lays out a definition's steps from left to right, each to the right of those that it waits for.

A group is one node, and its own steps are a further drawing below.
"""

import graphlib
import itertools
from collections import Counter
from dataclasses import dataclass, field

from perdure_model.definition.compiled import CompiledStep, Group
from perdure_model.definition.model import MAX_FINAL_STEPS
from perdure_model.definition.plan import compile_plan
from perdure_model.definition.start import read_header
from perdure_model.definition.summary import MAX_STEPS_SHOWN, StepStatus, StepSummary

MAX_STEPS = 200
_WIDTH, _HEIGHT = 168, 54
_COLUMN, _ROW = _WIDTH + 36, _HEIGHT + 16


@dataclass(frozen=True)
class GraphNode:
    # With the groups around it, as the run's summary has it.
    name: str
    kind: str
    after: list[str]
    x: int
    y: int

    @property
    def label(self) -> str:
        return self.name.rpartition("/")[2]


@dataclass
class GraphLayout:
    """Empty if the definition is too large to draw, or cannot be read."""

    # In topological order.
    nodes: list[GraphNode] = field(default_factory=list)
    edges: list[str] = field(default_factory=list)
    width: int = 0
    height: int = 0
    # The drawings of the groups, at any depth, by their titles.
    groups: dict[str, "GraphLayout"] = field(default_factory=dict)
    node_size = (_WIDTH, _HEIGHT)


def lay_out(header: bytes) -> GraphLayout:
    """Compiling a definition can take a second, so call this on a thread."""
    try:
        spec, _, revision = read_header(header)
    except (ValueError, RecursionError):
        return GraphLayout()
    if len(spec.steps) > MAX_STEPS or (plan := compile_plan(spec, revision)).problems:
        return GraphLayout()
    steps = list(plan.main.all_steps())
    if not plan.main.steps or len(steps) > MAX_STEPS + MAX_FINAL_STEPS:
        return GraphLayout()
    layout = _lay_out_group(plan.main)
    layout.groups = {f"{step.full_name} ({_kind(step)})": _lay_out_group(step.group) for step in steps if step.group}
    return layout


def _kind(step: CompiledStep) -> str:
    action = step.group.wraps.action if step.group and step.group.wraps else step.action
    kind = f"use {action.arguments['template']}" if action.kind == "use" else action.kind
    options = {"forEach": step.items is not None, "repeat": step.repeat, "lock": step.lock, "cache": step.cache}
    described = ", ".join(["group" if kind == "steps" else kind, *(name for name, is_set in options.items() if is_set)])
    return f"finally {described}" if step.is_final else described


def _lay_out_group(group: Group) -> GraphLayout:
    # A wrapped step is already drawn, as the step that has this `finally`.
    steps = [] if group.wraps else group.steps
    names = {name: step.full_name for name, step in group.by_name.items()}
    awaited = {name for step in steps for name in step.after}
    last = [step.name for step in steps if step.name not in awaited]
    after = {step.full_name: [names[name] for name in step.after] for step in steps}
    after |= {step.full_name: [names[name] for name in step.after or last] for step in group.final_steps}
    kinds = {step.full_name: _kind(step) for step in group.by_name.values()}

    columns: dict[str, int] = {}
    for name in graphlib.TopologicalSorter(after).static_order():
        columns[name] = max((columns[earlier] + 1 for earlier in after[name]), default=0)
    # For each step, the column of the last step that waits for it.
    reach = {name: columns[later] for later in sorted(after, key=columns.__getitem__) for name in after[later]}
    # A step keeps a lane in each column that its edges cross, so that no edge passes behind another step.
    rows: dict[tuple[str, int], int] = {}
    filled = Counter[int]()
    for column in range(max(columns.values()) + 1):
        here = [name for name in after if columns[name] == column or columns[name] < column < reach.get(name, 0)]
        comes_from = {name: after[name] if columns[name] == column else [name] for name in here}
        height = {name: min((rows[each, column - 1] for each in comes_from[name]), default=0) for name in here}
        for name in sorted(here, key=height.__getitem__):
            rows[name, column] = max(filled[column], height[name])
            filled[column] = rows[name, column] + 1

    last_column, last_row = len(filled) - 1, max(filled.values()) - 1
    layout = GraphLayout(width=last_column * _COLUMN + _WIDTH, height=last_row * _ROW + _HEIGHT)
    for name, column in columns.items():
        layout.nodes.append(GraphNode(name, kinds[name], after[name], column * _COLUMN, rows[name, column] * _ROW))
        lane = [rows[name, each] for each in range(column, reach.get(name, 0))]
        for each, (row, next_row) in enumerate(itertools.pairwise(lane), column):
            layout.edges.append(f"{_edge_path(each, row, next_row)} h{_WIDTH}")
        for earlier in after[name]:
            layout.edges.append(_edge_path(column - 1, rows[earlier, column - 1], rows[name, column]))
    return layout


def _edge_path(column: int, row: int, next_row: int) -> str:
    gap, drop = _COLUMN - _WIDTH, (next_row - row) * _ROW
    return f"M{column * _COLUMN + _WIDTH} {row * _ROW + _HEIGHT // 2} c{gap // 2} 0 {gap // 2} {drop} {gap} {drop}"


def step_states(layout: GraphLayout, summary: StepSummary | None) -> dict[str, tuple[str, StepStatus | None]]:
    """A long definition reports only some of its steps. The others' states follow from their order, where they can."""
    reported = {step.name: step for step in summary.steps} if summary else {}
    states: dict[str, str] = {name: step.state for name, step in reported.items()}
    all_finished = summary is not None and summary.finished == summary.total
    for node in reversed(layout.nodes):
        if states.get(node.name, "Pending") != "Pending" and not node.kind.startswith("finally"):
            states = dict.fromkeys(node.after, "Finished") | states
    # Pending steps are the last to be reported, so if one is, every step that has begun is too.
    rest_pending = summary is None or "Pending" in states.values()
    for node in layout.nodes:
        blocked = rest_pending or any(states[earlier] in ("Pending", "Running") for earlier in node.after)
        unfinished_state = "Pending" if blocked else "Unknown"
        states.setdefault(node.name, "Finished" if all_finished else unfinished_state)
    # A step in a group is reported once it has begun, if there is room.
    inner = [node for group in layout.groups.values() for node in group.nodes]
    for node in inner:
        states.setdefault(node.name, "Pending" if len(reported) < MAX_STEPS_SHOWN else "Unknown")
    return {node.name: (states[node.name], reported.get(node.name)) for node in (*layout.nodes, *inner)}
