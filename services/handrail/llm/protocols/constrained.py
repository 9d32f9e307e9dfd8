"""Implements the `json` protocol: the server constrains each reply to one call or the answer."""

from contextlib import suppress

from pydantic_core import from_json

from handrail.llm.json_recovery import extract_json
from handrail.llm.protocols.base import CALL_IN_TEXT, ParsedReply, ToolProtocol, spaced_json
from handrail.llm.reasoning import without_reasoning
from handrail.llm.transcript import CallRecord
from handrail.llm.wire import Constraints
from handrail.util.json import Json, JsonObject, as_text, encode, parse


class ConstrainedJson(ToolProtocol):
    must_call = False  # If True, the schema allows no final answer while a tool can be called.

    def guidance(self) -> str:
        tools = self.options.tools
        answer = "<your answer>" if self.options.output else '"<your answer>"'
        call = '{"name": "<tool name>", "arguments": {...}}'
        lines = [
            "Reply with one JSON object.",
            f"To call a tool: {self._wrap(call)}" if tools else None,
            f"""To finish: {self._wrap('{"final_answer": ' + answer + "}")}""",
            super().guidance(),
            *(["\nTools:", *map(spaced_json, tools)] if tools else []),
        ]
        return "\n".join(filter(None, lines))

    def constraints(self, may_call: bool) -> Constraints:
        definitions: JsonObject = {}
        choices = [
            _object_schema(
                name={"const": tool["name"]},
                arguments=_nest_schema(tool["parameters"], f"tool{number}", definitions),
            )
            for number, tool in enumerate(self.options.callable_tools if may_call else ())
        ]
        answer = _nest_schema(self.options.output or {"type": "string"}, "answer", definitions)
        if not (choices and self.must_call):
            choices.append(_object_schema(final_answer=answer))
        union = {"anyOf": choices} if len(choices) > 1 else choices[0]
        schema = _object_schema(reply=union) if self._wraps_replies else union
        return Constraints(schema=schema | ({"$defs": definitions} if definitions else {}))

    def format_answer(self, answer: Json) -> str:
        return self._wrap(spaced_json({"final_answer": answer}))

    def format_call(self, record: CallRecord) -> str:
        return self._wrap(super().format_call(record))

    def read_text(self, text: str) -> ParsedReply:
        match _unwrap(extract_json(text)):
            case {"name": _} as call:
                return ParsedReply("", (self.parse_call(call),))
            case {"final_answer": answer}:
                answer_text = (
                    encode(answer).decode() if self.options.output else as_text(answer).strip()
                )
                prose = f"{text.partition('{')[0]}\n{text.rpartition('}')[2]}"
                if self.read_answer(answer_text).problem or self.has_call(prose):
                    return ParsedReply(text, problem=CALL_IN_TEXT)
                return ParsedReply(answer_text if without_reasoning(answer_text) else "")
        return ParsedReply(
            text, problem='it must be one JSON object, with "name" or "final_answer"'
        )

    def visible(self, text: str) -> str:
        with suppress(ValueError):
            match _unwrap(from_json(text, allow_partial="trailing-strings")):
                case {"final_answer": str(answer)}:
                    return answer
        return ""

    @property
    def _wraps_replies(self) -> bool:
        """Returns True if replies are nested in `{"reply": ...}`.

        That is for servers that need `properties` at the top level of the reply's schema.
        """
        return not self.options.capabilities.accepts_any_schema_root

    def _wrap(self, reply: str) -> str:
        return f'{{"reply": {reply}}}' if self._wraps_replies else reply


def _unwrap(reply: Json) -> Json:
    return reply.get("reply", reply) if isinstance(reply, dict) else None


def _object_schema(**properties: Json) -> JsonObject:
    """Returns the schema of an object that has exactly these properties."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _nest_schema(schema: Json, name: str, definitions: JsonObject) -> Json:
    """Returns a schema that can be nested in another.

    A schema with local references is moved into `definitions` under `name`, and its references are
    rewritten to point there.
    """
    text = as_text(schema)
    if '"$ref":"#' not in text:
        return schema
    definitions[name] = parse(text.replace('"$ref":"#', f'"$ref":"#/$defs/{name}'))
    return {"$ref": f"#/$defs/{name}"}
