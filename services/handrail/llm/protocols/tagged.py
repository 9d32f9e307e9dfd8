"""Implements the `tagged` protocol: calls are JSON between `<tool_call>` tags, in free text.

Many open models were trained on this format.
"""

from handrail.llm.json_recovery import extract_json
from handrail.llm.protocols.base import ParsedReply, ToolProtocol, spaced_json, text_before
from handrail.llm.transcript import CallRecord
from handrail.llm.wire import Constraints

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_CALL_FORMAT = f'{OPEN}[{{"name": "<tool name>", "arguments": {{"<name>": <value>}}}}]{CLOSE}'


class Tagged(ToolProtocol):
    def guidance(self) -> str:
        # Each tool is wrapped as in the chat templates that these models were trained on.
        tools = [{"type": "function", "function": tool} for tool in self.options.tools]
        lines = [
            f"To call tools, reply with nothing but:\n{_CALL_FORMAT}",
            "If none of them fits, or you have what you need, answer in plain words instead.",
            super().guidance(),
            f"You have these tools:\n<tools>{spaced_json(tools)}</tools>",
        ]
        return "\n\n".join(filter(None, lines))

    def constraints(self, may_call: bool) -> Constraints:
        return Constraints(stop=("<tool_response>",))

    def format_call(self, record: CallRecord) -> str:
        return f"{OPEN}[{super().format_call(record)}]{CLOSE}"

    def format_result(self, result: str) -> str:
        return f"<tool_response>{result}</tool_response>"

    def visible(self, text: str) -> str:
        return text_before(OPEN, text)

    def read_text(self, text: str) -> ParsedReply:
        prose, *blocks = text.split(OPEN)
        calls = []
        for block in blocks:
            found = extract_json(block.partition(CLOSE)[0])
            for item in found if isinstance(found, list) else [found]:
                if not isinstance(item, dict) or "name" not in item:
                    return ParsedReply(text, problem=f"a call must read {_CALL_FORMAT}")
                calls.append(self.parse_call(item))
        if blocks and not calls and not prose.strip():
            return ParsedReply(text, problem="if no tool is needed, answer in plain words")
        return (
            ParsedReply(prose.strip(), tuple(calls)) if calls else self.read_answer(prose.strip())
        )
