"""A model that follows a script. Prompts are built, and replies vetted, as for a real one."""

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


def checked(replies: Iterable[Reply]) -> deque[Reply]:
    """Raises ValueError."""
    if isinstance(replies, str | ScriptedCall | Says | Trouble):
        raise ValueError('model: must be a list of replies, such as [says("Done.")], or "real"')
    script = deque(replies)
    for number, reply in enumerate(script):
        parts = reply if isinstance(reply, list | tuple) and reply else [None]
        if not isinstance(reply, ScriptedCall | Says | Trouble) and {*map(type, parts)} != {
            ScriptedCall
        }:
            raise ValueError(f"model.{number}: write says(...) or calls(...), not {reply!r}")
    return script


def spelled(reply: Reply) -> str:
    match reply:
        case Says():
            return f"says {as_text(reply.answer)!r}"
        case Trouble():
            return f"{reply.kind} {reply.message!r}"
    return " and ".join(f"calls {c.tool} {as_text(c.arguments)}" for c in _calls(reply))


class ScriptedModels(Models):
    """All of a project's models share one script, and none has a fallback."""

    def __init__(
        self, models: Mapping[str, Model], http_client: HttpClient, script: deque[Reply]
    ) -> None:
        super().__init__({}, http_client)
        for name, model in models.items():
            plain = Model("openai", model.url, price=model.price)
            self._servers[name] = _Server(name, plain, http_client, script)


class _Server(ModelServer):
    def __init__(
        self, name: str, model: Model, http_client: HttpClient, script: deque[Reply]
    ) -> None:
        super().__init__(name, model, http_client)
        self._script = script

    async def complete(self, prompt: Prompt, on_text: OnText | None = None) -> Completion:
        if not self._script:
            raise ScriptError("the model was asked, and `model` has no reply left")
        match reply := self._script.popleft():
            case Trouble(kind, message):
                raise ModelError(message, "none" if kind == "fails" else "retry")
            case Says(answer, garbled):
                # Only an intent is asked for under a schema.
                text = as_text({"final_answer": answer} if prompt.constraints.schema else answer)
                return Completion(tidy(text, ())[0], finish="length" if garbled else "stop")
        named = [{"name": c.tool, "arguments": as_text(c.arguments)} for c in _calls(reply)]
        return Completion(calls=named)


def _calls(reply: ScriptedCall | Sequence[ScriptedCall]) -> Sequence[ScriptedCall]:
    return [reply] if isinstance(reply, ScriptedCall) else reply
