"""Compiles a job step's pod template, so that neither Kubernetes nor a shell reads an expression's value as code."""

import re
from typing import Any

from perdure_model.definition.template import Converted, Nested, TemplateCompiler, Text, Value

_SHELL = re.compile(r"(.*/)?(sh|bash|dash|ash|ksh|zsh)")
_SHELL_SCRIPT_FLAG = re.compile(r"-[a-zA-Z]*c[a-zA-Z]*")
_SHELL_SETTINGS = ("pipefail", "errexit", "nounset", "xtrace")
_INTERPRETER = re.compile(r"(.*/)?(python[0-9.]*|node|perl|ruby|php|psql|mysql)")
_PROGRAM_FLAG = re.compile(r"-[a-zA-Z]?[cer]|--eval|--command|--execute")
_SHELL_SYNTAX = re.compile(r"""\\.|\$\(\(?|<<|(?<![^\s;])#[^\n]*\n?|['"()]""", re.DOTALL)


def pod_template(template: dict[str, Any], path: str, compiler: TemplateCompiler) -> Any:
    spec = template.get("spec")
    if not isinstance(spec, dict) or not spec.get("containers"):
        compiler.report(f"{path}.spec.containers", "is required")
        return None
    return compiler.value({**template, "spec": with_containers_compiled(spec, f"{path}.spec", compiler)}, path)


def with_containers_compiled(spec: dict[str, Any], path: str, compiler: TemplateCompiler) -> dict[str, Any]:
    spec = dict(spec)
    for field in ("containers", "initContainers"):
        containers = spec.get(field, [])
        if not isinstance(containers, list) or not all(isinstance(each, dict) for each in containers):
            compiler.report(f"{path}.{field}", "must be a list of containers")
        elif containers:
            spec[field] = [
                Nested(container_template(each, f"{path}.{field}[{index}]", compiler))
                for index, each in enumerate(containers)
            ]
    return spec


def container_template(container: dict[str, Any], path: str, compiler: TemplateCompiler) -> dict[str, Any]:
    compiled = {
        key: compiler.value(value, f"{path}.{key}")
        for key, value in container.items()
        if key not in ("command", "args", "env") or not isinstance(value, list)
    }
    for key in ("command", "args", "env"):
        if isinstance(compiled.get(key), Value):
            compiled[key] = Converted(compiled[key], _escape_dollars)
    env = container.get("env", [])
    if isinstance(env, list):
        compiled["env"] = [_variable(each, f"{path}.env[{index}]", compiler) for index, each in enumerate(env)]
    earlier: list[str] = []
    for key in ("command", "args"):
        if not isinstance(container.get(key), list):
            continue
        compiled[key] = []
        for index, word in enumerate(container[key]):
            where = f"{path}.{key}[{index}]"
            if not isinstance(word, str):
                compiler.report(where, "must be a string; put it in quotes")
                continue
            parts = compiler.parts(word, where)
            if len(parts) > 1 and _is_script(earlier):
                parts = _script(parts, compiled["env"], compiler)
            elif len(parts) > 1 and _may_be_program(earlier):
                compiler.report(where, "a value here could run as code; pass it in env or as a later argument")
            compiled[key].append(unexpanded_word(parts))
            earlier.append(word)
    return compiled


def _variable(entry: Any, path: str, compiler: TemplateCompiler) -> Any:
    if not isinstance(entry, dict) or not isinstance(entry.get("value"), str):
        return compiler.value(entry, path)
    rest = compiler.value({key: each for key, each in entry.items() if key != "value"}, path)
    return {**rest, "value": unexpanded_word(compiler.parts(entry["value"], f"{path}.value"))}


def unexpanded_word(parts: list[str | Value]) -> Text:
    """Text whose values Kubernetes leaves as they are."""
    return Text([part if isinstance(part, str) else Converted(Text([part]), _escape_dollars) for part in parts])


def _escape_dollars(value: Any) -> Any:
    """Kubernetes expands $(NAME) in commands and variables, and turns $$ into $."""
    if isinstance(value, list):
        return [_escape_dollars(each) for each in value]
    if isinstance(value, dict):
        return {key: _escape_dollars(each) if key == "value" else each for key, each in value.items()}
    return value.replace("$", "$$") if isinstance(value, str) else value


def _is_script(earlier: list[str]) -> bool:
    """Whether the next word is a shell's script: only options, -c among them, lie between it and the shell's name."""
    has_flag = False
    for word in reversed(earlier[-8:]):
        if not word.startswith(("-", "+")) and word not in _SHELL_SETTINGS:
            return has_flag and bool(_SHELL.fullmatch(word[-64:]))
        has_flag = has_flag or bool(_SHELL_SCRIPT_FLAG.fullmatch(word[:16]))
    return False


def _may_be_program(earlier: list[str]) -> bool:
    """Whether the next word may be code for an interpreter, or for an entry point that only the image knows."""
    if earlier in (["-c"], ["-ec"]):
        return True
    named = any(_INTERPRETER.fullmatch(word[-64:]) for word in earlier[:8])
    return named and bool(_PROGRAM_FLAG.fullmatch(earlier[-1]))


def _script(parts: list[str | Value], env: Any, compiler: TemplateCompiler) -> list[str | Value]:
    """Moves each value to a variable, and quotes the reference for its context. Shells do not parse variables."""
    script = ""
    stack: list[str] = []
    for part in parts:
        if isinstance(part, str):
            script += part
            _track_quotes(part, stack)
        elif len(stack) > 32 or "<<" in stack or "$((" in stack or not isinstance(env, list):
            compiler.report(part.path, f"pass ${{{part.expression.source:.80}}} to this script in env")
        else:
            name = f"PERDURE_VALUE_{len(env)}"
            env.append({"name": name, "value": unexpanded_word([part])})
            before, after = {'"': ("", ""), "'": ("'\"", "\"'")}.get(stack[-1] if stack else "", ('"', '"'))
            script += f"{before}${{{name}}}{after}"
    return [script]


def _track_quotes(text: str, stack: list[str]) -> None:
    """Updates the stack of quotes, substitutions and here-documents that are open after this part of a script."""
    at = 0
    while found := _SHELL_SYNTAX.search(text, at):
        token, innermost = found[0], stack[-1] if stack else ""
        at = found.end()
        if (innermost == "'" and token != "'") or (innermost == '"' and token[0] == "#"):
            at = found.start() + 1
        elif token == innermost and token in "'\"":
            stack.pop()
        elif token == "$((":
            stack += [token, "("]
        elif token == "$(" or (innermost != '"' and token in ("'", '"', "(", "<<")):
            stack.append(token)
        elif token == ")" and innermost in ("(", "$(", "$(("):
            stack.pop()
