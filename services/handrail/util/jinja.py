"""Renders users' Jinja2 templates in a sandbox, and escapes models' control tokens in text."""

import re
from functools import lru_cache
from typing import TYPE_CHECKING

from handrail.util.json import JsonObject, as_text

if TYPE_CHECKING:
    from jinja2 import Template

VARIABLES = ("input", "state", "summary", "context", "requester", "tenant")

_CONTROL_TAGS = "tool_call|tool_response|tools|think|s|bos|eos|start_of_turn|end_of_turn|</?SYS>"
_CONTROL_TOKEN_START = re.compile(
    rf"<(?=[|｜]|/?(?:{_CONTROL_TAGS})>)"
    r"|\[(?=/?(?:INST|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS|SYSTEM_PROMPT|ARGS)\])"
)
_LOOKALIKES = {"<": "＜", "[": "［"}


def escape_tokens(text: str) -> str:
    """Replaces the opening bracket of each control token, such as `[INST]`, with a lookalike.

    Deleting tokens would be unsafe: `[IN[INST]ST]` would become `[INST]`.
    """
    if "<" not in text and "[" not in text:  # This test is much faster than the regex.
        return text
    return _CONTROL_TOKEN_START.sub(lambda match: _LOOKALIKES[match[0]], text)


def is_template(source: str) -> bool:
    return "{{" in source or "{%" in source


def render(source: str, variables: JsonObject) -> str:
    """Renders a template, escaping control tokens in the inserted values. Raises ValueError."""
    try:
        return _compile(source).render(variables)
    except Exception as error:
        raise ValueError(f"its template failed: {error}") from error


def require_template(source: str, known: tuple[str, ...]) -> str:
    """Returns `source`. Raises ValueError if it has bad syntax or a variable not in `known`."""
    if not is_template(source):
        return source
    from jinja2 import TemplateError, meta

    try:
        names = meta.find_undeclared_variables(_compile(source).environment.parse(source))
    except TemplateError as error:
        raise ValueError(f"not a Jinja2 template: {error}") from None
    if unknown := names - set(known):
        raise ValueError(f"the template uses {min(unknown)!r}; it may use {', '.join(known)}")
    return source


@lru_cache(256)
def _compile(source: str) -> "Template":
    from jinja2 import StrictUndefined, Undefined
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def escape_value(value: object) -> object:
        return value if isinstance(value, Undefined) else escape_tokens(as_text(value))

    sandbox = ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=escape_value)
    return sandbox.from_string(source)
