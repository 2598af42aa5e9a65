"""JSON with `${...}` in its strings. Only a definition's own text is parsed, so data that contains `${` stays data."""

import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from perdure_model.definition.expression.meter import MAX_DEPTH, CostMeter, ExpressionError
from perdure_model.definition.expression.nodes import Constant, Lookup, Node, Scope, Variable
from perdure_model.definition.expression.parser import Expression, Parser
from perdure_model.definition.expression.tokens import MAX_TOKENS, tokenize
from perdure_model.definition.expression.v1.parser import V1Parser
from perdure_model.definition.expression.values import as_json, as_text
from perdure_model.definition.model import DefinitionSpec
from perdure_model.definition.revision import LATEST_REVISION, Revision

MAX_PATH_LENGTH = 300
MAX_TOTAL_TOKENS = 100_000

_OPENING = re.compile(r"\$?\$\{")


class Problem(NamedTuple):
    """An error in a definition. The path starts inside the spec: steps[0].activity.input."""

    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message


def spelling_hint(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name[:64], known, n=1)
    return f"; did you mean {close[0]}?" if close else ""


@dataclass(slots=True)
class Value(Node):
    """One `${...}`, as JSON."""

    expression: Expression
    path: str

    def evaluate(self, scope: Scope, meter: CostMeter) -> Any:
        try:
            value = self.expression.root.evaluate(scope, meter)
            if meter.unweighed and _only_reads(self.expression.root) and meter.passes_whole(value):
                return value
            meter.weigh(value)
            return as_json(value)
        except ExpressionError as error:
            raise ExpressionError(f"{self.path}: ${{{self.expression.source:.200}}}: {error}") from None


def _only_reads(node: Node) -> bool:
    """Whether its value is a part of a variable, and so exists already."""
    return isinstance(node.base if isinstance(node, Lookup) else node, Variable)


@dataclass(slots=True)
class Text(Node):
    parts: Sequence[str | Node]

    def evaluate(self, scope: Scope, meter: CostMeter) -> str:
        return "".join(
            [as_text(part.evaluate(scope, meter)) if isinstance(part, Node) else part for part in self.parts]
        )


@dataclass(slots=True)
class Converted(Node):
    node: Node
    convert: Callable[[Any], Any]

    def evaluate(self, scope: Scope, meter: CostMeter) -> Any:
        return self.convert(self.node.evaluate(scope, meter))


@dataclass(slots=True)
class Nested(Node):
    """A finished template, which the compiler leaves alone."""

    template: Any

    def evaluate(self, scope: Scope, meter: CostMeter) -> Any:
        return render(self.template, scope, meter)


@dataclass(slots=True)
class Container(Node):
    """A list or a mapping that is copied whole, so that a rendering visits only the entries that are not scalars."""

    template: list[Any] | dict[str, Any]
    others: list[tuple[Any, Node]]

    def evaluate(self, scope: Scope, meter: CostMeter) -> Any:
        result = self.template.copy()
        for key, node in self.others:
            result[key] = node.evaluate(scope, meter)
        return result


def as_node(template: Any) -> Node:
    """The form of a template that is quickest to render many times."""
    if not isinstance(template, dict | list):
        return template if isinstance(template, Node) else Constant(template)
    entries = template.items() if isinstance(template, dict) else enumerate(template)
    return Container(template, [(key, as_node(each)) for key, each in entries if isinstance(each, dict | list | Node)])


def render(template: Any, scope: Scope, meter: CostMeter) -> Any:
    """A template is JSON that may hold nodes."""
    if isinstance(template, Node):
        return template.evaluate(scope, meter)
    if isinstance(template, dict):
        return {key: render(each, scope, meter) for key, each in template.items()}
    if isinstance(template, list):
        return [render(each, scope, meter) for each in template]
    return template


@dataclass(slots=True)
class CompileContext:
    """The state that all the template compilers of one definition share."""

    problems: list[Problem] = field(default_factory=list)
    revision: Revision = LATEST_REVISION
    spec: DefinitionSpec = field(default_factory=DefinitionSpec)
    tokens: int = 0


class TemplateCompiler:
    """Compiles templates, and records their problems.

    `check_read` is given each variable that an expression reads, with the keys below it, and says what is wrong with
    reading it here. `check_comparison` does the same for each such read that is compared with a literal.
    """

    def __init__(
        self,
        context: CompileContext,
        check_read: Callable[[list[str]], str | None],
        check_comparison: Callable[[list[str], Any], str | None] | None = None,
    ) -> None:
        self.revision = context.revision
        self.spec = context.spec
        self._context = context
        self.check_read = check_read
        self._check_comparison = check_comparison
        # The definition's own text that goes into each rendering, in characters.
        self.size = 0

    def report(self, path: str, message: str) -> None:
        self._context.problems.append(Problem(path[:MAX_PATH_LENGTH], message))

    def checking(self, check_read: Callable[[list[str]], str | None]) -> "TemplateCompiler":
        """A compiler for a field that has other variables."""
        return TemplateCompiler(self._context, check_read)

    def condition(self, text: str, path: str, example: str) -> Value | None:
        compiled = self.value(text, path)
        if isinstance(compiled, Value):
            return compiled
        self.report(path, f"must be one expression, as in ${{{example}}}")
        return None

    def value(self, value: Any, path: str, depth: int = 0) -> Any:
        """A string that is one expression keeps the value's type."""
        self.size += 16
        path = path[:MAX_PATH_LENGTH]
        if depth > MAX_DEPTH // 2:
            self.report(path, f"is nested more than {MAX_DEPTH // 2} deep")
            return None
        if isinstance(value, dict):
            self.size += sum(map(len, value))
            return {key: self.value(each, f"{path}.{key}", depth + 1) for key, each in value.items()}
        if isinstance(value, list):
            return [self.value(each, f"{path}[{index}]", depth + 1) for index, each in enumerate(value)]
        if isinstance(value, str):
            parts = self.parts(value, path)
            return parts[0] if len(parts) == 1 else Text(parts)
        return value

    def text(self, text: str | None, path: str) -> str | Node | None:
        if text is None:
            return None
        parts = self.parts(text, path)
        return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else Text(parts)

    def parts(self, text: str, path: str, secrets: bool = False) -> list[str | Value]:
        """Text and expressions, in order. With `secrets`, the caller must deal with those that secret_in() finds."""
        self.size += len(text)
        parts: list[str | Value] = []
        plain, at = "", 0
        while opening := _OPENING.search(text, at):
            plain += text[at : opening.start()]
            at = opening.end()
            if opening[0] == "$${":
                plain += "${"
                continue
            try:
                if self._context.tokens > MAX_TOTAL_TOKENS:
                    raise ExpressionError(f"a definition's expressions may have {MAX_TOTAL_TOKENS} tokens in all")
                expression, at = parse(text, at, self.revision)
                self._context.tokens += expression.tokens
            except ExpressionError as error:
                self._context.tokens += MAX_TOKENS
                self.report(path, f"{text[opening.start() :][:80]!r}: {error}")
                return [Value(parse("null}", 0)[0], path)]
            if not (secrets and secret_in(expression)):
                self._check(expression, path)
            parts += [plain, Value(expression, path)]
            plain = ""
        return [part for part in (*parts, plain + text[at:]) if part] or [""]

    def _check(self, expression: Expression, path: str) -> None:
        messages = [self.check_read(read) for read in expression.reads]
        if self._check_comparison and not any(messages):
            messages += [self._check_comparison(read, literal) for read, literal in expression.comparisons]
        for message in dict.fromkeys(filter(None, messages)):
            self.report(path, f"${{{expression.source:.80}}}: {message}")


def parse(text: str, start: int, revision: Revision = LATEST_REVISION) -> tuple[Expression, int]:
    """Reads from `start` to the `}` that closes the expression. Also returns the position after that."""
    tokens, end = tokenize(text, start)
    parser = Parser if revision >= Revision.V2 else V1Parser
    return parser(tokens, text[start : end - 1]).parse(), end


def secret_in(expression: Expression) -> tuple[str, str] | None:
    """The Secret's name and key, if the expression is that and nothing more."""
    match expression.root:
        case Lookup(Variable("secrets"), [Constant(str(name)), Constant(str(key))]):
            return name, key
    return None
