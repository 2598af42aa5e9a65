"""Splits an expression into tokens."""

import re

from perdure_model.definition.expression.meter import ExpressionError

# Evaluation recurses over a chain of operators, so this also bounds the depth of the stack.
MAX_TOKENS = 500

_TOKEN = re.compile(
    r"""(?:\s|//[^\n]*)*+(
        [bB]?[rR](?:'''.*?'''|\"\"\".*?\"\"\"|'[^'\n]*'|"[^"\n]*")
      | [bB]?(?:'''(?:\\.|[^\\])*?'''|\"\"\"(?:\\.|[^\\])*?\"\"\"|'(?:\\.|[^\\'\n])*+'|"(?:\\.|[^\\"\n])*+")
      | 0x[0-9a-fA-F]+[uU]? | (?:\d*\.\d+|\d+)(?:[eE][+-]?\d+)?[uU]?
      | `[^`\n]*` | \w+ | && | \|\| | [=!<>]= | \S
    )""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)


def tokenize(text: str, start: int) -> tuple[list[str], int]:
    """Reads from `start` to the `}` that closes the expression. Also returns the position after that."""
    tokens: list[str] = []
    end, open_braces = start, 1
    while open_braces:
        found = _TOKEN.match(text, end)
        if not found:
            raise ExpressionError("${ is never closed; write $${ for a plain ${")
        if len(tokens) > MAX_TOKENS:
            raise ExpressionError(f"an expression may have at most {MAX_TOKENS} names, literals and operators")
        if found[1] in ("'", '"', "`", "\\"):
            raise ExpressionError(f"syntax error: a stray {found[1]}")
        tokens.append(found[1])
        end = found.end()
        open_braces += {"{": 1, "}": -1}.get(found[1], 0)
    return tokens, end
