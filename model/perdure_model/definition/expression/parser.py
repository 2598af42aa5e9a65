"""Parses the tokens of an expression into a tree, by recursive descent."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from perdure_model.definition.expression import literals, nodes
from perdure_model.definition.expression.functions import FUNCTIONS
from perdure_model.definition.expression.meter import ExpressionError
from perdure_model.definition.expression.nodes import Node
from perdure_model.definition.expression.values import TYPES

MAX_NESTING = 24
MACROS = {"all": (2,), "exists": (2,), "exists_one": (2,), "filter": (2,), "map": (2, 3)}

_NAMESPACES = ("math", "lists", "base64", "json")
_PRECEDENCE = {
    "||": 1,
    "&&": 2,
    **dict.fromkeys(["==", "!=", "<", "<=", ">", ">=", "in"], 3),
    **dict.fromkeys(["+", "-"], 4),
    **dict.fromkeys(["*", "/", "%"], 5),
}
_CONSTANTS = {"true": True, "false": False, "null": None, **{each.name: each for each in TYPES.values()}}
_NUMBER = re.compile(r"\.?[0-9]")

_Item = TypeVar("_Item")
# A variable, followed by the keys below it that are known without running the expression.
Read = list[str]


@dataclass(frozen=True, slots=True)
class Expression:
    source: str
    root: Node
    tokens: int
    reads: list[Read]
    # Each read that `==`, `!=` or `in` compares with a literal, and that literal.
    comparisons: list[tuple[Read, Any]]


class Parser:
    lookup_type = nodes.Lookup
    functions = FUNCTIONS

    def __init__(self, tokens: list[str], source: str) -> None:
        self._tokens = tokens
        self._source = source
        self._position = 0
        self._depth = 0
        # The variables of the enclosing macros.
        self._bound: list[str] = []
        self._reads: list[Read] = []
        self._comparisons: list[tuple[Read, Any]] = []

    def parse(self) -> Expression:
        root = self._expression()
        self._expect("}")
        return Expression(self._source.strip(), root, len(self._tokens), self._reads, self._comparisons)

    def _expression(self) -> Node:
        test = self._binary(1)
        if not self._accept("?"):
            return test
        if_true = self._expression()
        self._expect(":")
        return nodes.Conditional(test, if_true, self._expression())

    def _binary(self, min_precedence: int) -> Node:
        left = self._unary()
        while (precedence := _PRECEDENCE.get(self._peek(), 0)) >= min_precedence:
            symbol = self._take()
            right = self._binary(precedence + 1)
            self._record_comparison(symbol, left, right)
            left = (nodes.Logical if symbol in ("&&", "||") else nodes.Binary)(symbol, left, right)
        return left

    def _unary(self) -> Node:
        symbols = []
        while self._peek() in ("!", "-") and not self._at_negative_number():
            symbols.append(self._take())
        node = self._member()
        for symbol in reversed(symbols):
            node = nodes.Unary(symbol, node)
        return node

    def _member(self) -> Node:
        outer_depth = self._depth
        self._increase_depth()
        node, read = self._primary()
        while self._peek() in (".", "["):
            if self._peek() == "." and self._peek(2) == "(":
                self._take()
                self._increase_depth()
                node, read = self._call(self._name(), node), None
            else:
                node, read = self._lookup(node, read)
        self._depth = outer_depth
        return node

    def _lookup(self, base: Node, read: Read | None) -> tuple[Node, Read | None]:
        if self._take() == "[":
            key = self._expression()
            self._expect("]")
        elif self._peek().startswith("`"):
            key = nodes.Constant(self._take()[1:-1])
        else:
            key = nodes.Constant(self._name())
        if read is not None and isinstance(key, nodes.Constant) and isinstance(key.value, str):
            read.append(key.value)
        else:
            read = None
        base, keys = (base.base, base.keys) if isinstance(base, nodes.Lookup) else (base, [])
        return self.lookup_type(base, [*keys, key]), read

    def _primary(self) -> tuple[Node, Read | None]:
        if self._peek() in self._bound and self._peek(1) != "(":
            return nodes.Variable(self._take()), None
        if name := self._function_name():
            return self._call(name, None), None
        if literal := self._literal():
            return literal, None
        if not self._peek().isidentifier() or self._peek() == "in":
            raise ExpressionError(f"syntax error: expected a value, not {self._peek()!r:.40}")
        return self._variable(self._take())

    def _variable(self, name: str) -> tuple[Node, Read]:
        self._reads.append([name])
        return nodes.Variable(name), self._reads[-1]

    def _function_name(self) -> str | None:
        if self._peek().isidentifier() and self._peek(1) == "(":
            return self._take()
        if self._peek() in _NAMESPACES and self._peek(1) == "." and self._peek(3) == "(":
            return self._take() + self._take() + self._name()
        return None

    def _literal(self) -> Node | None:
        """Also reads an expression in parentheses."""
        if self._accept("("):
            node = self._expression()
            self._expect(")")
            return node
        if self._accept("["):
            return nodes.ListLiteral(self._separated(self._expression, "]"))
        if self._accept("{"):
            return nodes.MapLiteral(self._separated(self._entry, "}"))
        if self._at_negative_number():
            return nodes.Constant(literals.number(self._take() + self._take()))
        if _NUMBER.match(self._peek()):
            return nodes.Constant(literals.number(self._take()))
        if (text := literals.quoted(self._peek())) is not None:
            self._take()
            return nodes.Constant(text)
        # The names of the two time types have five tokens, as in google.protobuf.Duration.
        length = 5 if self._peek() == "google" else 1
        if (name := "".join(self._tokens[self._position : self._position + length])) in _CONSTANTS:
            self._position += length
            return nodes.Constant(_CONSTANTS[name])
        return None

    def _entry(self) -> tuple[Node, Node]:
        key = self._expression()
        self._expect(":")
        return key, self._expression()

    def _call(self, name: str, target: Node | None) -> Node:
        self._expect("(")
        if target and name in MACROS:
            return self._macro(name, target)
        args = [*([target] if target else []), *self._separated(self._expression, ")")]
        match name, args:
            case "size", [of]:
                return nodes.Size(of)
            case "has", [nodes.Lookup(base, [*keys, nodes.Constant(str(last))])]:
                return nodes.Has(self.lookup_type(base, keys), last)
            case "size" | "has", _:
                raise ExpressionError(f"{name}() takes one argument, as in {name}(input.items)")
        if name not in self.functions:
            raise ExpressionError(f"there is no function {name:.80}()")
        return nodes.FunctionCall(name, self.functions[name], args)

    def _macro(self, name: str, over: Node) -> Node:
        variable = self._name()
        self._expect(",")
        self._bound.append(variable)
        bodies = self._separated(self._expression, ")")
        self._bound.pop()
        if len(bodies) + 1 not in MACROS[name]:
            raise ExpressionError(f"{name}() takes a name and an expression, as in items.{name}(x, x > 0)")
        if name == "map":
            return nodes.Macro(name, over, variable, bodies[0] if len(bodies) == 2 else None, bodies[-1])
        return nodes.Macro(name, over, variable, bodies[0], None)

    def _separated(self, read_item: Callable[[], _Item], closer: str) -> list[_Item]:
        items = []
        while self._peek() != closer:
            items.append(read_item())
            if not self._accept(","):
                break
        self._expect(closer)
        return items

    def _record_comparison(self, symbol: str, left: Node, right: Node) -> None:
        pairs = []
        if symbol in ("==", "!="):
            pairs = [(left, right), (right, left)]
        elif symbol == "in" and isinstance(right, nodes.ListLiteral):
            pairs = [(left, item) for item in right.items]
        for node, other in pairs:
            if isinstance(other, nodes.Constant) and (read := self._whole_read(node)):
                self._comparisons.append((read, other.value))

    def _whole_read(self, node: Node) -> Read | None:
        base, keys = (node.base, node.keys) if isinstance(node, nodes.Lookup) else (node, [])
        names = [key.value for key in keys if isinstance(key, nodes.Constant) and isinstance(key.value, str)]
        if isinstance(base, nodes.Variable) and base.name not in self._bound and len(names) == len(keys):
            return [base.name, *names]
        return None

    def _at_negative_number(self) -> bool:
        return self._peek() == "-" and bool(_NUMBER.match(self._peek(1)))

    def _peek(self, ahead: int = 0) -> str:
        position = self._position + ahead
        return self._tokens[position] if position < len(self._tokens) else ""

    def _take(self) -> str:
        token = self._peek()
        self._position += 1
        return token

    def _accept(self, wanted: str) -> bool:
        return self._peek() == wanted and bool(self._take())

    def _expect(self, wanted: str) -> None:
        if (token := self._take()) != wanted:
            raise ExpressionError(f"syntax error: expected {wanted!r}, not {token!r:.40}")

    def _name(self) -> str:
        if not (token := self._take()).isidentifier():
            raise ExpressionError(f"syntax error: expected a name, not {token!r:.40}")
        return token

    def _increase_depth(self) -> None:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise ExpressionError(f"an expression may nest brackets and calls at most {MAX_NESTING} deep")
