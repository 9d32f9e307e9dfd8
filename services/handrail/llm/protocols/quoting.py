"""Keeps a call that a model only quotes, or only thinks about, from being run."""

import re

from handrail.llm import reasoning
from handrail.llm.protocols.base import ParsedReply, ToolProtocol
from handrail.llm.transcript import CallRecord
from handrail.llm.wire import Completion, Prompt
from handrail.util.json import parse

_QUOTED_CALL = (
    "it may only quote a call, so nothing was run. To call a tool, reply with the call and "
    "nothing else. To tell of a call, use plain words"
)


def read_unless_quoted(
    protocol: ToolProtocol, completion: Completion, prompt: Prompt
) -> ParsedReply:
    """Parses a reply, but refuses calls in prose that the model may not have meant to make.

    Such a call is refused if a user message or a tool's result contains the same call. It is also
    refused if `</think>` follows it, because it is then part of the model's reasoning.
    """
    parsed = protocol.read(completion)
    text = completion.text
    has_no_prose = text.startswith(("{", "<", "```")) and text.endswith(("}", "]", ">", "```"))
    if completion.calls or not parsed.calls or has_no_prose:
        return parsed
    user_messages = (m["content"] for m in parse(prompt.messages) if m["role"] == "user")
    user_text = _word_characters("".join(user_messages))
    records = (CallRecord(call.tool, call.arguments, "") for call in parsed.calls[:100])
    is_quoted = any(
        _word_characters(formatted) in user_text
        for record in records
        for formatted in (ToolProtocol.format_call(protocol, record), protocol.format_call(record))
    )
    is_in_reasoning = "}" in text and reasoning.CLOSE in text.rpartition("}")[2]
    return ParsedReply(text, problem=_QUOTED_CALL) if is_quoted or is_in_reasoning else parsed


def _word_characters(text: str) -> str:
    """Removes spaces and punctuation, so that a comparison ignores formatting."""
    return re.sub(r"\W+", "", text)
