"""Records model requests in spans that follow OpenTelemetry's GenAI conventions."""

from handrail.core.model import events as ev
from handrail.core.model.state import TaskState
from handrail.llm.endpoint import OnText
from handrail.llm.errors import ModelError
from handrail.llm.server import ModelServer, TooLong
from handrail.llm.wire import Completion, Prompt
from handrail.telemetry import content, spans
from handrail.util.json import JsonObject, as_text, parse
from handrail.util.text import shorten


async def traced_complete(
    server: ModelServer, task: TaskState, prompt: Prompt, on_text: OnText | None = None
) -> Completion:
    """Calls `server.complete`, inside a span if the task is being traced."""
    if (parent := spans.current()) is None:
        return await server.complete(prompt, on_text)
    model = server.model
    name = model.name or server.name
    operation = "chat" if model.route == "chat" else "text_completion"
    attributes: spans.Attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": model.kind,
        "gen_ai.request.model": name,
        "gen_ai.request.max_tokens": model.max_tokens,
        "gen_ai.request.temperature": float(model.temperature),
        "gen_ai.conversation.id": task.accepted.conversation,
    }
    records_text = content.shows_text(task)
    with parent.child(f"{operation} {name}", attributes, "CLIENT") as span:
        if records_text:
            sent = [_to_genai_message(message) for message in parse(prompt.messages)]
            span.attributes["gen_ai.input.messages"] = as_text(sent)
        try:
            completion = await server.complete(prompt, on_text)
        except (ModelError, TooLong) as error:
            content.fail(span, task, str(error), "model_error", "the model server failed")
            raise
        span.attributes |= {
            "gen_ai.response.finish_reasons": [completion.finish] if completion.finish else None,
            "gen_ai.usage.input_tokens": completion.prompt_tokens or None,
            "gen_ai.usage.output_tokens": completion.completion_tokens or None,
        }
        if records_text:
            calls = [{"function": call} for call in completion.calls]
            output = _to_genai_message(
                {"role": "assistant", "content": completion.text, "tool_calls": calls}
            )
            output["finish_reason"] = completion.finish
            span.attributes["gen_ai.output.messages"] = as_text([output])
        return completion


def record_parsed_reply(span: spans.Span, task: TaskState, reply: ev.ModelReplied) -> None:
    """Records on the span how many calls the parsed reply has, and any problem with it."""
    span.attributes["handrail.calls"] = len(reply.calls)
    if problem := reply.problem or next((c.problem for c in reply.calls if c.problem), None):
        content.fail(span, task, problem, "bad_answer", "the reply is not in the form asked for")


def _to_genai_message(message: JsonObject) -> JsonObject:
    """Converts a chat message to the form that the GenAI conventions use."""
    parts: list[JsonObject] = []
    text = shorten(message.get("content") or "", content.LONGEST)
    if message["role"] == "tool":
        parts.append(
            {"type": "tool_call_response", "id": message.get("tool_call_id"), "response": text}
        )
    elif text:
        parts.append({"type": "text", "content": text})
    for call in message.get("tool_calls") or ():
        name, arguments = (call["function"].get(key) for key in ("name", "arguments"))
        parts.append(
            {"type": "tool_call", "id": call.get("id"), "name": name, "arguments": arguments}
        )
    return {"role": message["role"], "parts": parts}
