"""The server's own `tools`."""

from collections.abc import Iterator

from referencing import Registry
from referencing.jsonschema import DRAFT202012

from handrail.llm.protocols.base import ParsedReply, Protocol, recover
from handrail.llm.transcript import Round
from handrail.llm.wire import Completion, Constraints
from handrail.util.jinja import defuse
from handrail.util.json import Json, JsonObject, as_text

_TGI_REFUSALS = {"notify_error", "no_tool"}  # What older TGI "calls" when no tool fits.


class Native(Protocol):
    def constraints(self, may_call: bool) -> Constraints:
        functions = self.setting.callable
        if self.setting.tgi:  # It drops `$defs`.
            functions = [f | {"parameters": _inlined(f["parameters"])} for f in functions]
        tools = [{"type": "function", "function": function} for function in functions]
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

    def read_calls(self, completion: Completion) -> ParsedReply:
        calls = tuple(self.call_of(_unwrapped(function)) for function in completion.calls)
        refusals = _TGI_REFUSALS.difference(tool["name"] for tool in self.setting.tools)
        if self.setting.tgi and calls[0].tool in refusals:
            return self.answer(" ".join(map(as_text, calls[0].arguments.values())))
        return ParsedReply(completion.text, calls)

    def read_text(self, text: str) -> ParsedReply:
        return self.answer(text)


def _unwrapped(function: JsonObject) -> JsonObject:
    """TGI before 3.2 streams its own wrapper, and the end token."""
    if not function.get("name") and isinstance(arguments := function.get("arguments"), str):
        match recover(arguments):
            case {"function": {"_name": name, **rest}}:
                return {"name": name, "arguments": rest}
    return function


def _inlined(schema: JsonObject) -> Json:
    """Without references. Where a schema holds itself, anything goes until validation."""
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))

    def expand(node: Json, within: tuple[str, ...]) -> Json:
        if isinstance(node, list):
            return [expand(item, within) for item in node]
        if not isinstance(node, dict):
            return node
        own = {key: expand(value, within) for key, value in node.items() if key != "$defs"}
        if not isinstance(reference := own.get("$ref"), str):
            return own
        del own["$ref"]
        target = None if reference in within else resolver.lookup(reference).contents
        return expand(target, (*within, reference)) | own if isinstance(target, dict) else own

    return expand(schema, ())
