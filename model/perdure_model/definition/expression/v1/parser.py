"""Cuts an expression into nodes, and leaves literals, operators and their precedence to the library."""

import contextlib

from perdure_model.definition.expression.meter import CostMeter, ExpressionError
from perdure_model.definition.expression.nodes import Constant, Node, Variable
from perdure_model.definition.expression.parser import Parser, Read
from perdure_model.definition.expression.v1.functions import METERED, NATIVE
from perdure_model.definition.expression.v1.nodes import Computed, V1Lookup

_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_OPERATORS = frozenset({"in", "&&", "||", "==", "!=", "<=", ">=", *"<>+-*/%!?:"})
_BUILT_IN = ("true", "false", "null", "int", "uint", "double", "bool", "string", "bytes", "list", "map", "null_type")

Pieces = list[str | Node]


class V1Parser(Parser):
    lookup_type = V1Lookup
    functions = METERED

    def _expression(self) -> Node:
        return _node(self._pieces())

    def _pieces(self) -> Pieces:
        """Operands and operators, up to a comma or a closing bracket."""
        pieces: Pieces = []
        while (token := self._peek()) not in (",", ")", "]", "}", ""):
            pieces += [self._take()] if token in _OPERATORS else self._operand()
        return pieces

    def _operand(self) -> Pieces:
        pieces, read = self._first_pieces()
        while self._peek() in (".", "["):
            if self._peek() == "." and self._peek(2) == "(":
                self._take()
                pieces, read = self._call_pieces(self._name(), pieces), None
            else:
                node, read = self._lookup(_node(pieces), read)
                pieces = [node]
        return pieces

    def _first_pieces(self) -> tuple[Pieces, Read | None]:
        if self._peek() in self._bound and self._peek(1) != "(":
            return [Variable(self._take())], None
        if name := self._function_name():
            return self._call_pieces(name, []), None
        if self._peek() in _CLOSERS:
            return self._bracketed(), None
        token = self._take()
        if not token.isidentifier() or token in _BUILT_IN:
            return [token], None
        node, read = self._variable(token)
        return [node], read

    def _call_pieces(self, name: str, target: Pieces) -> Pieces:
        if name in NATIVE:
            return [*([*target, "."] if target else []), name, *self._bracketed()]
        return [self._call(name, _node(target) if target else None)]

    def _bracketed(self) -> Pieces:
        opener = self._take()
        pieces: Pieces = [opener, *self._pieces()]
        while self._accept(","):
            pieces += [",", *self._pieces()]
        self._expect(_CLOSERS[opener])
        return [*pieces, _CLOSERS[opener]]


def _node(pieces: Pieces) -> Node:
    match pieces:
        case [Node() as only]:
            return only
        case [str(digits)] if digits.isascii() and digits.isdigit() and len(digits) < 19:
            return Constant(int(digits))
    computed = Computed(pieces)
    if len(pieces) == 1:
        with contextlib.suppress(ExpressionError):
            return Constant(computed.evaluate({}, CostMeter()))
    return computed
