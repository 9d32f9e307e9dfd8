"""Provides a model that follows a script.

Only the server is replaced. Prompts are built and replies are checked as they are for a real model.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from handrail.config import Model
from handrail.http_client import HttpClient
from handrail.llm import Models
from handrail.llm.endpoint import OnText
from handrail.llm.errors import ModelError
from handrail.llm.server import ModelServer
from handrail.llm.wire import Completion, Prompt, tidy
from handrail.testing.script import Says, ScriptedCall, ScriptError, Trouble
from handrail.util.json import as_text

Reply: TypeAlias = ScriptedCall | Sequence[ScriptedCall] | Says | Trouble


def validate_replies(replies: Iterable[Reply]) -> deque[Reply]:
    """Returns the replies as a queue. Raises ValueError if one of them is not a reply."""
    if isinstance(replies, str | ScriptedCall | Says | Trouble):
        raise ValueError('model: must be a list of replies, such as [says("Done.")], or "real"')
    queue = deque(replies)
    for index, reply in enumerate(queue):
        is_call_list = isinstance(reply, list | tuple) and {*map(type, reply)} == {ScriptedCall}
        if not (is_call_list or isinstance(reply, ScriptedCall | Says | Trouble)):
            raise ValueError(f"model.{index}: write says(...) or calls(...), not {reply!r}")
    return queue


def describe_reply(reply: Reply) -> str:
    """Returns a phrase for an error message, such as `says 'Done.'`."""
    match reply:
        case Says():
            return f"says {as_text(reply.answer)!r}"
        case Trouble():
            return f"{reply.kind} {reply.message!r}"
    return " and ".join(f"calls {c.tool} {as_text(c.arguments)}" for c in _calls_of(reply))


class ScriptedModels(Models):
    """Answers for all of a project's models from one queue of replies, with no fallbacks."""

    def __init__(
        self, models: Mapping[str, Model], http_client: HttpClient, replies: deque[Reply]
    ) -> None:
        super().__init__({}, http_client)
        for name, model in models.items():
            plain = Model("openai", model.url, price=model.price)
            self._servers[name] = _ScriptedServer(name, plain, http_client, replies)


class _ScriptedServer(ModelServer):
    def __init__(
        self, name: str, model: Model, http_client: HttpClient, replies: deque[Reply]
    ) -> None:
        super().__init__(name, model, http_client)
        self._replies = replies

    async def complete(self, prompt: Prompt, on_text: OnText | None = None) -> Completion:
        if not self._replies:
            raise ScriptError("the model was asked, and `model` has no reply left")
        match reply := self._replies.popleft():
            case Trouble(kind, message):
                raise ModelError(message, "none" if kind == "fails" else "retry")
            case Says(answer, garbled):
                # With a scripted model, only a prompt that asks for an intent has a schema. That
                # schema expects the answer under `final_answer`.
                text = as_text({"final_answer": answer} if prompt.constraints.schema else answer)
                return Completion(tidy(text, ())[0], finish="length" if garbled else "stop")
        calls = [{"name": c.tool, "arguments": as_text(c.arguments)} for c in _calls_of(reply)]
        return Completion(calls=calls)


def _calls_of(reply: ScriptedCall | Sequence[ScriptedCall]) -> Sequence[ScriptedCall]:
    return [reply] if isinstance(reply, ScriptedCall) else reply
