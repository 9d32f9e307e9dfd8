"""JSON between `<tool_call>` tags, in free text, as many open models were trained to write it."""

from handrail.llm.protocols.base import ParsedReply, Protocol, before, recover, spaced
from handrail.llm.transcript import CallRecord
from handrail.llm.wire import Constraints

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_FORM = f'{OPEN}[{{"name": "<tool name>", "arguments": {{"<name>": <value>}}}}]{CLOSE}'


class Tagged(Protocol):
    def guidance(self) -> str:
        # Wrapped, as in the chat templates that such models were trained on.
        tools = [{"type": "function", "function": tool} for tool in self.setting.tools]
        lines = [
            f"To call tools, reply with nothing but:\n{_FORM}",
            "If none of them fits, or you have what you need, answer in plain words instead.",
            super().guidance(),
            f"You have these tools:\n<tools>{spaced(tools)}</tools>",
        ]
        return "\n\n".join(filter(None, lines))

    def constraints(self, may_call: bool) -> Constraints:
        return Constraints(stop=("<tool_response>",))

    def spell_call(self, outcome: CallRecord) -> str:
        return f"{OPEN}[{super().spell_call(outcome)}]{CLOSE}"

    def spell_result(self, result: str) -> str:
        return f"<tool_response>{result}</tool_response>"

    def visible(self, text: str) -> str:
        return before(OPEN, text)

    def read_text(self, text: str) -> ParsedReply:
        prose, *blocks = text.split(OPEN)
        calls = []
        for block in blocks:
            found = recover(block.partition(CLOSE)[0])
            for item in found if isinstance(found, list) else [found]:
                if not isinstance(item, dict) or "name" not in item:
                    return ParsedReply(text, problem=f"a call must read {_FORM}")
                calls.append(self.call_of(item))
        if blocks and not calls and not prose.strip():
            return ParsedReply(text, problem="if no tool is needed, answer in plain words")
        return ParsedReply(prose.strip(), tuple(calls)) if calls else self.answer(prose.strip())
