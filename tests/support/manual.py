"""Finds the manual's examples, for tests that run them."""

import ast
import re

from tests.support.tools import REPOSITORY


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (REPOSITORY / page).read_text())


def block_with(page, language, text):
    (found,) = [block for block in blocks(page, language) if text in block]
    return found


def compiled(code):
    return compile(code, "<manual>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
