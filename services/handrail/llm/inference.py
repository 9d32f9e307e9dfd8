"""Has a model complete a prompt, in a span that follows the GenAI conventions."""

from handrail.core.model import events as ev
from handrail.core.model.state import TaskState
from handrail.llm.endpoint import OnText
from handrail.llm.errors import ModelError
from handrail.llm.server import ModelServer, TooLong
from handrail.llm.wire import Completion, Prompt
from handrail.telemetry import content, spans
from handrail.util.json import JsonObject, as_text, parse
from handrail.util.text import shorten


async def complete(
    server: ModelServer, task: TaskState, prompt: Prompt, on_text: OnText | None = None
) -> Completion:
    """Raises ModelError or TooLong."""
    if (parent := spans.current()) is None:
        return await server.complete(prompt, on_text)
    model, name = server.model, server.model.name or server.name
    operation = "chat" if model.route == "chat" else "text_completion"
    asked: spans.Attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": model.kind,
        "gen_ai.request.model": name,
        "gen_ai.request.max_tokens": model.max_tokens,
        "gen_ai.request.temperature": float(model.temperature),
        "gen_ai.conversation.id": task.accepted.conversation,
    }
    shows = content.shows_text(task)
    with parent.child(f"{operation} {name}", asked, "CLIENT") as span:
        if shows:
            sent = [_message(message) for message in parse(prompt.messages)]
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
        if shows:
            calls = [{"function": call} for call in completion.calls]
            said = _message({"role": "assistant", "content": completion.text, "tool_calls": calls})
            said["finish_reason"] = completion.finish
            span.attributes["gen_ai.output.messages"] = as_text([said])
        return completion


def note_reading(span: spans.Span, task: TaskState, reply: ev.ModelReplied) -> None:
    span.attributes["handrail.calls"] = len(reply.calls)
    if problem := reply.problem or next((c.problem for c in reply.calls if c.problem), None):
        content.fail(span, task, problem, "bad_answer", "the reply is not in the form asked for")


def _message(message: JsonObject) -> JsonObject:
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
