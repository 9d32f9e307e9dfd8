"""Implements the `native` protocol, which uses the server's own `tools` and `tool_calls`."""

from collections.abc import Iterator

from referencing import Registry
from referencing.jsonschema import DRAFT202012

from handrail.llm.protocols.base import ParsedReply, ToolProtocol
from handrail.llm.tgi.replies import unwrap_call
from handrail.llm.transcript import PastTurn
from handrail.llm.wire import Completion, Constraints
from handrail.util.jinja import escape_tokens
from handrail.util.json import Json, JsonObject, as_text


class Native(ToolProtocol):
    def constraints(self, may_call: bool) -> Constraints:
        functions = self.options.callable_tools
        if not self.options.capabilities.resolves_tool_refs:
            functions = [f | {"parameters": _inline_refs(f["parameters"])} for f in functions]
        tools = [{"type": "function", "function": function} for function in functions]
        # To forbid calls the tools are left out, because Ollama ignores `tool_choice: none`, and
        # other servers misread it.
        return Constraints(tools=tools if may_call else ())

    def render_calls(self, past_turn: PastTurn, id_prefix: str) -> Iterator[JsonObject]:
        if not self.options.capabilities.keeps_call_ids:
            yield from super().render_calls(past_turn, id_prefix)
            return
        # The server's call ids are not reused, because they may repeat. The new ids have nine
        # characters, which Mistral's chat template requires.
        ids = [f"{id_prefix}{index % 100:02}" for index in range(len(past_turn.calls))]
        calls = [
            {
                "id": call_id,
                "type": "function",
                "function": {
                    "name": record.tool,
                    "arguments": escape_tokens(as_text(record.arguments)),
                },
            }
            for call_id, record in zip(ids, past_turn.calls, strict=True)
        ]
        yield {"role": "assistant", "content": past_turn.text or None, "tool_calls": calls}
        for call_id, record in zip(ids, past_turn.calls, strict=True):
            yield {"role": "tool", "tool_call_id": call_id, "content": record.result}

    def read_calls(self, completion: Completion) -> ParsedReply:
        calls = tuple(self.parse_call(unwrap_call(call)) for call in completion.calls)
        # A call to a tool that the server added, such as `no_tool`, is really the model's answer,
        # unless the agent has a tool of its own with that name.
        offered = {tool["name"] for tool in self.options.tools}
        if calls[0].tool in self.options.capabilities.no_match_tools - offered:
            return self.read_answer(" ".join(map(as_text, calls[0].arguments.values())))
        return ParsedReply(completion.text, calls)

    def read_text(self, text: str) -> ParsedReply:
        return self.read_answer(text)


def _inline_refs(schema: JsonObject) -> Json:
    """Returns the schema with each `$ref` replaced by its target.

    A recursive reference is dropped, so the server allows anything there. The arguments are still
    validated against the full schema afterwards.
    """
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))

    def expand(node: Json, open_refs: tuple[str, ...]) -> Json:
        if isinstance(node, list):
            return [expand(item, open_refs) for item in node]
        if not isinstance(node, dict):
            return node
        expanded = {key: expand(value, open_refs) for key, value in node.items() if key != "$defs"}
        if not isinstance(reference := expanded.get("$ref"), str):
            return expanded
        del expanded["$ref"]
        target = None if reference in open_refs else resolver.lookup(reference).contents
        if not isinstance(target, dict):
            return expanded
        return expand(target, (*open_refs, reference)) | expanded

    return expand(schema, ())
