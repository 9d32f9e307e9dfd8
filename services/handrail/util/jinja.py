"""Users' Jinja2 templates, which run in a sandbox, and text that must not pass for a marker."""

import re
from functools import lru_cache
from typing import TYPE_CHECKING

from handrail.util.json import JsonObject, as_text

if TYPE_CHECKING:
    from jinja2 import Template

VARIABLES = ("input", "state", "summary", "context", "requester", "tenant")

_TAGS = "tool_call|tool_response|tools|think|s|bos|eos|start_of_turn|end_of_turn|</?SYS>"
_MARKER = re.compile(
    rf"<(?=[|｜]|/?(?:{_TAGS})>)"
    r"|\[(?=/?(?:INST|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS|SYSTEM_PROMPT|ARGS)\])"
)
_LOOKALIKES = {"<": "＜", "[": "［"}


def defuse(text: str) -> str:
    """Swaps a marker's bracket for a lookalike. Removing markers could assemble new ones."""
    if "<" not in text and "[" not in text:  # Far quicker than the pattern.
        return text
    return _MARKER.sub(lambda match: _LOOKALIKES[match[0]], text)


def is_template(source: str) -> bool:
    return "{{" in source or "{%" in source


def render(source: str, variables: JsonObject) -> str:
    """Raises ValueError."""
    try:
        return _compile(source).render(variables)
    except Exception as error:
        raise ValueError(f"its template failed: {error}") from error


def require_template(source: str, known: tuple[str, ...]) -> str:
    """Raises ValueError."""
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

    def inserted(value: object) -> object:
        return value if isinstance(value, Undefined) else defuse(as_text(value))

    sandbox = ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=inserted)
    return sandbox.from_string(source)
