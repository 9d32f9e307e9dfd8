"""A chat-completions server: TGI, or one that speaks OpenAI's protocol."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from handrail.config import Model
from handrail.core.agent import vet
from handrail.core.events import ModelFailed, ModelReplied
from handrail.core.flow import Agent, Flow
from handrail.core.state import TaskState
from handrail.core.values import MAX_PAYLOAD_BYTES, JsonObject, encode, parse
from handrail.llm import transcript
from handrail.llm.protocols import ConstrainedJson, Native, Protocol
from handrail.sdk.fields import millis
from handrail.transport import NoReply, NotSent, Reply, Transport

_PASSING = (408, 424, 429)  # And every 5xx. TGI's 424 is a failure during generation.


class _ToolCall(Struct):
    function: JsonObject


class _Message(Struct):
    content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Struct):
    message: _Message
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


class ModelServer:
    def __init__(self, model: Model, transport: Transport) -> None:
        self._model, self._transport = model, transport
        self._tgi, self._timeout = model.kind == "tgi", millis(model.timeout)
        url = URL(model.url)
        base = url.path.rstrip("/").removesuffix("/chat/completions")
        if not base or (self._tgi and not base.endswith("/v1")):
            base += "/v1"
        self._base = url.with_path(base, keep_query=True)
        self._chat = self._endpoint("chat/completions")
        self._headers = {"Content-Type": "application/json"}
        if model.api_key:
            self._headers["Authorization"] = f"Bearer {model.api_key.strip()}"
        self._prepared: dict[tuple[str, str], tuple[Protocol, JsonObject]] = {}

    async def ask(self, flow: Flow, task: TaskState, agent: Agent) -> ModelReplied | ModelFailed:
        turn, key = task.next_turn, (task.accepted.flow, task.visit.step)
        if key not in self._prepared:
            self._prepared[key] = self._prepare(flow, agent)
        protocol, fields = self._prepared[key]
        messages = [*protocol.opening, *protocol.render(transcript.of_task(flow, task, agent))]
        try:
            reply = await self._send("POST", self._chat, encode(fields | {"messages": messages}))
        except (NotSent, NoReply) as error:
            return ModelFailed(turn, str(error), retryable=True)
        if reply.status != 200:
            retryable = reply.status in _PASSING or reply.status >= 500
            return ModelFailed(turn, self._complaint(reply), retryable, reply.retry_after)
        try:
            completion = msgspec.convert(parse(reply.body or b""), _Completion)
            choice, usage = completion.choices[0], completion.usage or _Usage()
        except (ValueError, IndexError):
            return ModelFailed(turn, f"not a chat completion: {self._complaint(reply)}", True)
        text = _without_reasoning(choice.message.content or "")
        if choice.finish_reason == "length":
            # Even where a cut-off call still parses, it is not what the model meant.
            limit = self._model.max_tokens
            event = ModelReplied(turn, text, problem=f"it was cut off at {limit} tokens; be brief")
        else:
            event = protocol.read(turn, text, [c.function for c in choice.message.tool_calls or ()])
        return replace(
            vet(flow, task, agent, event),
            prompt_tokens=usage.prompt_tokens or 0,
            completion_tokens=usage.completion_tokens or 0,
        )

    async def probe(self) -> str | None:
        """What is wrong with the server, as far as can be told without generating."""
        try:
            reply = await self._send("GET", self._endpoint("models"), None)
        except (NotSent, NoReply) as error:
            return str(error)
        # Not every server lists its models, so only a refusal or a failure counts.
        return self._complaint(reply) if reply.status in (401, 403, 502, 503) else None

    def _prepare(self, flow: Flow, agent: Agent) -> tuple[Protocol, JsonObject]:
        model = self._model
        constrained = (model.protocol or ("json" if self._tgi else "native")) == "json"
        kind = ConstrainedJson if constrained and (agent.tools or agent.output) else Native
        protocol = kind(flow, agent, self._tgi)
        fields = {
            "model": model.name or ("tgi" if self._tgi else None),
            "temperature": model.temperature,
            "max_tokens": model.max_tokens,
            **protocol.fields(),
            **model.extra_body,
        }
        return protocol, {k: msgspec.Raw(encode(v)) for k, v in fields.items() if v is not None}

    def _endpoint(self, path: str) -> URL:
        return (self._base / path).with_query(self._base.query)

    async def _send(self, method: str, url: URL, body: bytes | None) -> Reply:
        return await self._transport.send(
            method, url, self._headers, body, self._timeout, MAX_PAYLOAD_BYTES
        )

    def _complaint(self, reply: Reply) -> str:
        key = self._model.api_key
        return reply.complaint.replace(key, "***") if key else reply.complaint


def _without_reasoning(text: str) -> str:
    if text.lstrip().startswith("<think>"):
        text = text.partition("</think>")[2]
    return text.strip()
