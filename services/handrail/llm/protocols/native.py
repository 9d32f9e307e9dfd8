"""The server's own `tools`."""

from collections.abc import Iterator

from handrail.core.prompts import defuse
from handrail.core.values import JsonObject, as_text
from handrail.llm.protocols.base import Protocol, Reading, call_of
from handrail.llm.transcript import Round
from handrail.llm.wire import Completion, Constraints

_TGI_REFUSALS = ("notify_error", "no_tool")  # What older TGI "calls" when no tool fits.


class Native(Protocol):
    def constraints(self, may_call: bool) -> Constraints:
        tools = [{"type": "function", "function": tool} for tool in self.setting.callable]
        # Left out rather than `tool_choice: none`, which Ollama ignores and old TGI misreads.
        return Constraints(tools=tools if may_call else ())

    def render_calls(self, round_: Round, label: str) -> Iterator[JsonObject]:
        if self.setting.tgi:  # It drops call ids, which some templates then miss.
            yield from super().render_calls(round_, label)
            return
        # Our own ids: a server's may repeat, and Mistral's template wants nine characters.
        ids = [f"{label}{index % 100:02}" for index in range(len(round_.outcomes))]
        calls = [
            {
                "id": call_id,
                "type": "function",
                "function": {"name": outcome.tool, "arguments": defuse(as_text(outcome.arguments))},
            }
            for call_id, outcome in zip(ids, round_.outcomes, strict=True)
        ]
        yield {"role": "assistant", "content": round_.text or None, "tool_calls": calls}
        for call_id, outcome in zip(ids, round_.outcomes, strict=True):
            yield {"role": "tool", "tool_call_id": call_id, "content": outcome.result}

    def read(self, completion: Completion) -> Reading:
        calls = tuple(call_of(call.get("name"), call.get("arguments")) for call in completion.calls)
        if self.setting.tgi and calls and calls[0].tool in _TGI_REFUSALS:
            return self.answer(" ".join(map(as_text, calls[0].arguments.values())))
        return Reading(completion.text, calls) if calls else self.answer(completion.text)
