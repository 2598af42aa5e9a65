"""Cuts an expression into nodes. Brackets and dots are all that it understands: precedence is the library's."""

import contextlib
import re
from dataclasses import dataclass

from perdure_protocol.definition.expression import nodes
from perdure_protocol.definition.expression.functions import METERED, NATIVE
from perdure_protocol.definition.expression.meter import ExpressionError, Meter
from perdure_protocol.definition.expression.nodes import Node

# The library recurses over a chain of operators, and a long enough one overflows its stack.
MOST_TOKENS = 500
MOST_NESTING = 24

_TOKEN = re.compile(
    r"""(?:\s|//[^\n]*)*+(
        [bB]?[rR](?:'''.*?'''|\"\"\".*?\"\"\"|'[^'\n]*'|"[^"\n]*")
      | [bB]?(?:'''(?:\\.|[^\\])*?'''|\"\"\"(?:\\.|[^\\])*?\"\"\"|'(?:\\.|[^\\'\n])*+'|"(?:\\.|[^\\"\n])*+")
      | 0x[0-9a-fA-F]+[uU]? | (?:\d*\.\d+|\d+)(?:[eE][+-]?\d+)?[uU]?
      | \w+ | && | \|\| | [=!<>]= | \S
    )""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_OPERATORS = frozenset({"in", "&&", "||", "==", "!=", "<=", ">=", *"<>+-*/%!?:"})
_BUILT_IN = frozenset({"true", "false", "null", "int", "uint", "double", "bool", "string", "bytes", "list", "map"})
_MACROS = {"all": (2,), "exists": (2,), "exists_one": (2,), "filter": (2,), "map": (2, 3)}

Pieces = list[str | Node]


@dataclass(frozen=True, slots=True)
class Expression:
    source: str
    root: Node
    tokens: int
    # Each variable that it reads, followed by the keys below it that are known without running it.
    reads: list[list[str]]


def parse(text: str, start: int) -> tuple[Expression, int]:
    """Reads from `start` to the `}` that closes the expression. Also returns the position after that."""
    tokens: list[str] = []
    end, open_braces = start, 1
    while open_braces:
        found = _TOKEN.match(text, end)
        if not found:
            raise ExpressionError("${ is never closed; write $${ for a plain ${")
        if len(tokens) > MOST_TOKENS:
            raise ExpressionError(f"an expression may have at most {MOST_TOKENS} names, literals and operators")
        if found[1] in ("'", '"', "\\"):
            raise ExpressionError(f"syntax error: a stray {found[1]}")
        tokens.append(found[1])
        end = found.end()
        open_braces += (found[1] == "{") - (found[1] == "}")
    source = text[start : end - 1]
    parser = _Parser(tokens, source)
    root = parser.node(parser.run())
    parser.expect("}")
    return Expression(source.strip(), root, len(tokens), parser.reads), end


class _Parser:
    def __init__(self, tokens: list[str], source: str) -> None:
        self.reads: list[list[str]] = []
        self._tokens = [*tokens, "", "", ""]
        self._source = source
        self._at = 0
        self._depth = 0
        self._bound: list[str] = []

    def run(self) -> Pieces:
        """Operands and operators, up to a comma or a closing bracket."""
        pieces: Pieces = []
        while (token := self._peek()) not in (",", ")", "]", "}", ""):
            pieces += [self._take()] if token in _OPERATORS else self._operand()
        return pieces

    def node(self, pieces: Pieces) -> Node:
        match pieces:
            case [Node() as only]:
                return only
            case [str(digits)] if digits.isascii() and digits.isdigit() and len(digits) < 19:
                return nodes.Constant(int(digits))
        try:
            computed = nodes.Computed(pieces)
        except ExpressionError:
            nodes.compile_cel(self._source)  # For a message in the user's own tokens.
            raise
        if len(pieces) == 1:
            with contextlib.suppress(ExpressionError):
                return nodes.Constant(computed.evaluate({}, Meter()))
        return computed

    def expect(self, wanted: str) -> None:
        if (token := self._take()) != wanted:
            raise ExpressionError(f"syntax error: expected {wanted!r}, not {token!r:.40}")

    def _peek(self, ahead: int = 0) -> str:
        return self._tokens[self._at + ahead]

    def _take(self) -> str:
        token = self._peek()
        self._at += bool(token)
        return token

    def _name(self) -> str:
        if not (token := self._take()).isidentifier():
            raise ExpressionError(f"syntax error: expected a name, not {token!r:.40}")
        return token

    def _deeper(self) -> None:
        self._depth += 1
        if self._depth > MOST_NESTING:
            raise ExpressionError(f"an expression may nest brackets and calls at most {MOST_NESTING} deep")

    def _runs(self, closer: str) -> list[Pieces]:
        runs = [self.run()]
        while self._peek() == ",":
            self._take()
            runs.append(self.run())
        self.expect(closer)
        return [] if runs == [[]] else runs

    def _bracketed(self, opener: str) -> Pieces:
        inside = [piece for run in self._runs(_CLOSERS[opener]) for piece in (",", *run)]
        return [opener, *inside[1:], _CLOSERS[opener]]

    def _operand(self) -> Pieces:
        outer_depth = self._depth
        self._deeper()
        pieces, read = self._primary()
        while self._peek() in (".", "["):
            if self._take() == "[":
                key = self.node(self.run())
                self.expect("]")
            elif self._peek(1) == "(":
                self._deeper()
                pieces, read = self._call(self._name(), pieces), None
                continue
            else:
                key = nodes.Constant(self._name())
            if read is not None and isinstance(key, nodes.Constant) and isinstance(key.value, str):
                read.append(key.value)
            else:
                read = None
            base = self.node(pieces)
            base, keys = (base.base, base.keys) if isinstance(base, nodes.Lookup) else (base, [])
            pieces = [nodes.Lookup(base, [*keys, key])]
        self._depth = outer_depth
        return pieces

    def _primary(self) -> tuple[Pieces, list[str] | None]:
        token = self._take()
        if token in _CLOSERS:
            return self._bracketed(token), None
        if not token.isidentifier():
            return [token], None
        if self._peek() == "(":
            return self._call(token, None), None
        if token in self._bound:
            return [nodes.Variable(token)], None
        if self._peek() == "." and self._peek(2) == "(" and token in ("math", "lists", "base64", "json"):
            self._take()
            return self._call(f"{token}.{self._name()}", None), None
        if token in _BUILT_IN or token == "null_type":
            return [token], None
        self.reads.append([token])
        return [nodes.Variable(token)], self.reads[-1]

    def _call(self, name: str, target: Pieces | None) -> Pieces:
        self.expect("(")
        if name in NATIVE:
            return [*([*target, "."] if target else []), name, *self._bracketed("(")]
        if target and name in _MACROS:
            return [self._macro(name, self.node(target))]
        args = [self.node(run) for run in [*([target] if target else []), *self._runs(")")]]
        match name, args:
            case "size", [of]:
                return [nodes.Size(of)]
            case "has", [nodes.Lookup(base, [*keys, nodes.Constant(str(last))])]:
                return [nodes.Has(nodes.Lookup(base, keys), last)]
            case "size" | "has", _:
                raise ExpressionError(f"{name}() takes one argument, as in {name}(input.items)")
        if name not in METERED:
            raise ExpressionError(f"there is no function {name:.80}()")
        return [nodes.Call(name, args)]

    def _macro(self, name: str, over: Node) -> Node:
        variable = self._name()
        self.expect(",")
        self._bound.append(variable)
        bodies = [self.node(run) for run in self._runs(")")]
        self._bound.pop()
        if len(bodies) + 1 not in _MACROS[name]:
            raise ExpressionError(f"{name}() takes a name and an expression, as in items.{name}(x, x > 0)")
        if name == "map":
            return nodes.Macro(name, over, variable, bodies[0] if len(bodies) == 2 else None, bodies[-1])
        return nodes.Macro(name, over, variable, bodies[0], None)
