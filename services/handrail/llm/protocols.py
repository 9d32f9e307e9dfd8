"""The ways of having a model call tools: the server's native one, and constrained JSON."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import msgspec

from handrail.core.agent import visible_parameters
from handrail.core.events import ModelCall, ModelReplied
from handrail.core.flow import Agent, Flow
from handrail.core.values import Json, JsonObject, as_text, encode, parse, shorten
from handrail.llm import transcript
from handrail.llm.transcript import Outcome, Round, Transcript

_TGI_REFUSALS = ("notify_error", "no_tool")  # What older TGI "calls" when no tool fits.


class Protocol(ABC):
    """Built once for an agent. A request is its fixed opening, then the task's own messages."""

    def __init__(self, flow: Flow, agent: Agent, tgi: bool) -> None:
        self.agent, self.tgi = agent, tgi
        self.tools = [
            {
                "name": name,
                "description": flow.tools[name].description,
                "parameters": {"type": "object"} | visible_parameters(flow, agent, name),
            }
            for name in agent.tools
        ]
        system = "\n".join(filter(None, [agent.instructions.strip(), self.guidance()]))
        opening = [_message("system", system)] if system else []
        for number, example in enumerate(agent.examples):
            opening += self.render(transcript.of_example(example), number + 1)
            opening.append(_message("assistant", self.spell_answer(example.answer)))
        self.opening = [msgspec.Raw(encode(message)) for message in opening]

    def guidance(self) -> str:
        output = self.agent.output
        return f"Give your final answer as JSON of this schema: {as_text(output)}" if output else ""

    @abstractmethod
    def fields(self) -> JsonObject:
        """What every request carries besides its messages."""

    @abstractmethod
    def read(self, turn: str, text: str, calls: list[JsonObject]) -> ModelReplied: ...

    def spell_answer(self, answer: Json) -> str:
        return as_text(answer)

    def spell_call(self, outcome: Outcome) -> str:
        return _spaced({"name": outcome.tool, "arguments": outcome.arguments})

    def render(self, story: Transcript, number: int = 0) -> Iterator[JsonObject]:
        yield _message("user", story.request)
        for index, round_ in enumerate(story.rounds):
            if round_.complaint:
                yield _message("assistant", round_.text or "(nothing)")
                yield _message("user", round_.complaint)
            else:
                yield from self.render_calls(round_, f"{number:02}{index:05}")

    def render_calls(self, round_: Round, label: str) -> Iterator[JsonObject]:
        """As alternating plain text, which every chat template takes."""
        for outcome in round_.outcomes:
            yield _message("assistant", self.spell_call(outcome))
            yield _message("user", f"Tool result: {outcome.result}")


class Native(Protocol):
    def fields(self) -> JsonObject:
        tools = [{"type": "function", "function": tool} for tool in self.tools]
        return {"tools": tools} if tools else {}

    def render_calls(self, round_: Round, label: str) -> Iterator[JsonObject]:
        if self.tgi:  # It drops call ids, which some templates then miss.
            yield from super().render_calls(round_, label)
            return
        # Our own ids: a server's may repeat, and Mistral's template wants nine characters.
        ids = [f"{label}{index:02}" for index in range(len(round_.outcomes))]
        calls = [
            {
                "id": call_id,
                "type": "function",
                "function": {"name": outcome.tool, "arguments": as_text(outcome.arguments)},
            }
            for call_id, outcome in zip(ids, round_.outcomes, strict=True)
        ]
        yield {"role": "assistant", "content": round_.text or None, "tool_calls": calls}
        for call_id, outcome in zip(ids, round_.outcomes, strict=True):
            yield {"role": "tool", "tool_call_id": call_id, "content": outcome.result}

    def read(self, turn: str, text: str, calls: list[JsonObject]) -> ModelReplied:
        asked = tuple(_call(call.get("name"), call.get("arguments")) for call in calls)
        if self.tgi and asked and asked[0].tool in _TGI_REFUSALS:
            return ModelReplied(turn, " ".join(map(as_text, asked[0].arguments.values())))
        return ModelReplied(turn, text, asked)


class ConstrainedJson(Protocol):
    """The server holds the reply to a schema: one call, or the final answer."""

    def guidance(self) -> str:
        answer = "<your answer>" if self.agent.output else '"<your answer>"'
        call = '{"name": "<tool name>", "arguments": {...}}'
        lines = [
            "Reply with one JSON object.",
            f"To call a tool: {self._wrapped(call)}" if self.tools else None,
            f"""To finish: {self._wrapped('{"final_answer": ' + answer + "}")}""",
            super().guidance(),
            *(["\nTools:", *map(_spaced, self.tools)] if self.tools else []),
        ]
        return "\n".join(filter(None, lines))

    def fields(self) -> JsonObject:
        definitions: JsonObject = {}
        choices = [
            _object(
                name={"const": tool["name"]},
                arguments=_rehoused(tool["parameters"], f"tool{number}", definitions),
            )
            for number, tool in enumerate(self.tools)
        ]
        answer = _rehoused(self.agent.output or {"type": "string"}, "answer", definitions)
        union = {"anyOf": [*choices, _object(final_answer=answer)]}
        shared = {"$defs": definitions} if definitions else {}
        if self.tgi:  # Its own shape, and it wants `properties` at the top.
            return {"response_format": {"type": "json", "value": _object(reply=union) | shared}}
        named = {"name": "reply", "schema": union | shared}
        return {"response_format": {"type": "json_schema", "json_schema": named}}

    def spell_answer(self, answer: Json) -> str:
        return self._wrapped(_spaced({"final_answer": answer}))

    def spell_call(self, outcome: Outcome) -> str:
        return self._wrapped(super().spell_call(outcome))

    def read(self, turn: str, text: str, calls: list[JsonObject]) -> ModelReplied:
        try:
            reply = parse(text)
        except ValueError as error:
            return ModelReplied(turn, text, problem=f"it must be one JSON object ({error})")
        match reply.get("reply", reply) if isinstance(reply, dict) else None:
            case {"name": name, **rest}:
                return ModelReplied(turn, "", (_call(name, rest.get("arguments")),))
            case {"final_answer": answer}:
                return ModelReplied(turn, _spaced(answer) if self.agent.output else as_text(answer))
        return ModelReplied(turn, text, problem='it must have "name" or "final_answer"')

    def _wrapped(self, reply: str) -> str:
        return f'{{"reply": {reply}}}' if self.tgi else reply


def _message(role: str, content: str) -> JsonObject:
    return {"role": role, "content": content}


def _spaced(value: Json) -> str:
    """JSON as models have mostly seen it."""
    return msgspec.json.format(encode(value), indent=0).decode()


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


def _call(name: Json, arguments: Json) -> ModelCall:
    tool = as_text(name)
    try:
        parsed = parse(arguments or "{}") if isinstance(arguments, str | None) else arguments
    except ValueError as error:
        return ModelCall(tool, {}, f"the arguments are not JSON ({error}): {shorten(arguments)}")
    if not isinstance(parsed, dict):
        return ModelCall(tool, {}, "the arguments must be a JSON object")
    return ModelCall(tool, parsed)
