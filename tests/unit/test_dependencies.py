"""Whatever the source imports is declared, so that it does not vanish when another library stops needing it."""

import ast
import importlib.metadata
import sys
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.tools import REPOSITORY

# Several distributions share the `google` namespace.
_SHARED = {"google.protobuf": ["protobuf"], "google.rpc": ["googleapis-common-protos"]}
# It may not be installed.
_OPTIONAL = {"pydantic_ai": ["pydantic-ai-slim"]}


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_every_imported_package_is_declared():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    lines = [*project["project"]["dependencies"], *project["project"]["optional-dependencies"]["agents"]]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    imported = {
        ".".join(name.split(".")[: 2 if name.startswith("google.") else 1])
        for package in packages
        for path in (REPOSITORY / package).rglob("*.py")
        for name in imports_in(path)
    }
    providers = {**importlib.metadata.packages_distributions(), **_SHARED, **_OPTIONAL}
    foreign = {name for name in imported - sys.stdlib_module_names if not name.startswith("perdure")}
    undeclared = {name for name in foreign if declared.isdisjoint(map(canonicalize_name, providers[name]))}
    # Only pytest imports the plugin.
    assert undeclared == {"pytest"}
