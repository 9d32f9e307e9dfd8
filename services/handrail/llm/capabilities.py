"""Describes how kinds of model server differ, so that the tool-calling protocols can adapt."""

from msgspec import Struct


class Capabilities(Struct, frozen=True, kw_only=True):
    """Says what a kind of server can do. The defaults describe an OpenAI-compatible server.

    Prompts are rebuilt from stored journals with these values. So `accepts_any_schema_root`,
    `resolves_tool_refs` and `keeps_call_ids` must never change for a released kind of server.
    """

    default_protocol: str = "native"
    """The protocol of a model whose configuration names none."""

    accepts_any_schema_root: bool = True
    """If False, the schema that constrains a reply must have `properties` at its top level."""

    resolves_tool_refs: bool = True
    """If False, the schema of a tool's parameters must not use `$ref` and `$defs`."""

    keeps_call_ids: bool = True
    """If False, the chat template never sees call ids, so earlier calls are sent as plain text."""

    counts_tool_tokens: bool = True
    """If False, a reply's count of prompt tokens may leave out the tools that the model saw."""

    no_match_tools: frozenset[str] = frozenset()
    """The names of the tools that the server adds, for the model to call when no other tool fits.

    The arguments of such a call are the model's answer.
    """
