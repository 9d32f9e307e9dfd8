"""Keeps a call that a model only quotes, or only thinks about, from being run."""

import re

from handrail.llm import reasoning
from handrail.llm.protocols.base import ParsedReply, Protocol
from handrail.llm.transcript import CallRecord
from handrail.llm.wire import Completion, Prompt
from handrail.util.json import parse

_QUOTED = (
    "it may only quote a call, so nothing was run. To call a tool, reply with the call and "
    "nothing else. To tell of a call, use plain words"
)


def unless_quoted(protocol: Protocol, completion: Completion, prompt: Prompt) -> ParsedReply:
    """Reads a reply. A call amid prose is refused if a user or a tool has written the same."""
    reading, text = protocol.read(completion), completion.text
    is_bare = text.startswith(("{", "<", "```")) and text.endswith(("}", "]", ">", "```"))
    if completion.calls or not reading.calls or is_bare:
        return reading
    told = _letters("".join(m["content"] for m in parse(prompt.messages) if m["role"] == "user"))
    outcomes = (CallRecord(call.tool, call.arguments, "") for call in reading.calls[:100])
    is_quoted = any(
        _letters(spelling) in told
        for outcome in outcomes
        for spelling in (Protocol.spell_call(protocol, outcome), protocol.spell_call(outcome))
    )
    is_thought = "}" in text and reasoning.CLOSE in text.rpartition("}")[2]
    return ParsedReply(text, problem=_QUOTED) if is_quoted or is_thought else reading


def _letters(text: str) -> str:
    return re.sub(r"\W+", "", text)
