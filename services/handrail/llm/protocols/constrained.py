"""The server holds each reply to a schema: one call, or the final answer."""

from contextlib import suppress

from pydantic_core import from_json

from handrail.llm.protocols.base import CALL_IN_TEXT, ParsedReply, Protocol, recover, spaced
from handrail.llm.reasoning import without_reasoning
from handrail.llm.transcript import CallRecord
from handrail.llm.wire import Constraints
from handrail.util.json import Json, JsonObject, as_text, encode, parse


class ConstrainedJson(Protocol):
    must_call = False

    def guidance(self) -> str:
        tools = self.setting.tools
        answer = "<your answer>" if self.setting.output else '"<your answer>"'
        call = '{"name": "<tool name>", "arguments": {...}}'
        lines = [
            "Reply with one JSON object.",
            f"To call a tool: {self._wrapped(call)}" if tools else None,
            f"""To finish: {self._wrapped('{"final_answer": ' + answer + "}")}""",
            super().guidance(),
            *(["\nTools:", *map(spaced, tools)] if tools else []),
        ]
        return "\n".join(filter(None, lines))

    def constraints(self, may_call: bool) -> Constraints:
        definitions: JsonObject = {}
        choices = [
            _object(
                name={"const": tool["name"]},
                arguments=_rehoused(tool["parameters"], f"tool{number}", definitions),
            )
            for number, tool in enumerate(self.setting.callable if may_call else ())
        ]
        answer = _rehoused(self.setting.output or {"type": "string"}, "answer", definitions)
        if not (choices and self.must_call):
            choices.append(_object(final_answer=answer))
        union = {"anyOf": choices} if len(choices) > 1 else choices[0]
        # TGI wants `properties` at the top.
        schema = _object(reply=union) if self.setting.tgi else union
        return Constraints(schema=schema | ({"$defs": definitions} if definitions else {}))

    def spell_answer(self, answer: Json) -> str:
        return self._wrapped(spaced({"final_answer": answer}))

    def spell_call(self, outcome: CallRecord) -> str:
        return self._wrapped(super().spell_call(outcome))

    def read_text(self, text: str) -> ParsedReply:
        match _unwrapped(recover(text)):
            case {"name": _} as call:
                return ParsedReply("", (self.call_of(call),))
            case {"final_answer": answer}:
                said = encode(answer).decode() if self.setting.output else as_text(answer).strip()
                prose = f"{text.partition('{')[0]}\n{text.rpartition('}')[2]}"
                if self.answer(said).problem or self.has_call(prose):
                    return ParsedReply(text, problem=CALL_IN_TEXT)
                return ParsedReply(said if without_reasoning(said) else "")
        return ParsedReply(
            text, problem='it must be one JSON object, with "name" or "final_answer"'
        )

    def visible(self, text: str) -> str:
        with suppress(ValueError):
            match _unwrapped(from_json(text, allow_partial="trailing-strings")):
                case {"final_answer": str(answer)}:
                    return answer
        return ""

    def _wrapped(self, reply: str) -> str:
        return f'{{"reply": {reply}}}' if self.setting.tgi else reply


def _unwrapped(reply: Json) -> Json:
    return reply.get("reply", reply) if isinstance(reply, dict) else None


def _object(**properties: Json) -> JsonObject:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _rehoused(schema: Json, name: str, definitions: JsonObject) -> Json:
    """A schema made fit to stand inside another: its references follow it to `$defs`."""
    text = as_text(schema)
    if '"$ref":"#' not in text:
        return schema
    definitions[name] = parse(text.replace('"$ref":"#', f'"$ref":"#/$defs/{name}'))
    return {"$ref": f"#/$defs/{name}"}
