"""Fakes vLLM, llama.cpp and Ollama, including how each reports its limits and how each fails."""

import inspect
import json
import re
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer

from support.world import require_paired

STREAM = web.RequestKey("stream", web.StreamResponse)


def tokens_of(text):
    """Splits text into the fake tokens that the stand-ins count and stream."""
    return re.findall(r"\s*\w{1,6}|\s*[^\w\s]|\s+", text)


def refusal(status, body):
    """Returns an exception that a handler can raise to answer with this status and body."""
    error = web.HTTPBadRequest(text=body if isinstance(body, str) else json.dumps(body))
    error.set_status(status)
    return error


@asynccontextmanager
async def event_stream(request):
    """Opens a server-sent event stream, and yields a function that sends one event."""
    request[STREAM] = response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)

    async def send(event):
        data = event if isinstance(event, str) else json.dumps(event)
        await response.write(f":\n\ndata: {data}\n\n".encode())

    yield send
    await response.write_eof()


def streamed(*deltas, finish="stop", done=True, events=()):
    """Returns a response that holds a complete event stream of chat deltas.

    `events` are sent unchanged after the deltas. A false `finish` or `done` omits that final event.
    """
    sent = [*({"choices": [{"delta": delta}]} for delta in deltas), *events]
    sent += [{"choices": [{"delta": {}, "finish_reason": finish}]}] * bool(finish)
    lines = [*map(json.dumps, sent), *["[DONE]"] * done]
    text = "".join(f"data: {line}\n\n" for line in lines)
    return web.Response(text=text, content_type="text/event-stream")


def in_order(*replies):
    """Returns a function for `World.model` that gives the next reply to each request."""
    left = list(replies)
    return lambda body: left.pop(0)


class StandIn:
    """The base of the fake model servers. `context` is the size of the context window in tokens.

    `model(body)` may be async. It returns text, a reply from `calls`, or an exception to raise.
    `generations` records the bodies that reached `model`, `refusals` the error bodies that were
    sent, and `paths` the path of every HTTP request.
    """

    def __init__(self, context=4096):
        self.context = context
        self.model = lambda body: "Done."
        self.generations, self.refusals, self.paths = [], [], []

    def script(self, *replies):
        """Makes the model give the next of these replies to each request."""
        left = list(replies)
        self.model = lambda body: left.pop(0)

    async def __aenter__(self):
        app = web.Application(client_max_size=1 << 26, middlewares=[self._log])
        app.add_routes(self.routes())
        self._server = TestServer(app)
        await self._server.start_server(access_log=None, shutdown_timeout=0.01)
        self.url = f"http://127.0.0.1:{self._server.port}"
        return self

    async def __aexit__(self, *_):
        await self._server.close()

    async def reply_to(self, body):
        self.generations.append(body)
        reply = self.model(body)
        reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, Exception):
            raise reply
        return reply

    @web.middleware
    async def _log(self, request, handler):
        self.paths.append(request.path)
        try:
            reply = await handler(request)
        except web.HTTPBadRequest as error:
            self.refusals.append(error.text)
            raise
        return request[STREAM] if STREAM in request else web.json_response(reply)


class OpenAiCompatible(StandIn):
    """A server that does not report its limits, like most hosted services.

    For a streamed request, `model` may also return an async iterator of tokens.
    """

    def routes(self):
        return [web.post("/v1/chat/completions", self.chat), web.get("/v1/models", self.models)]

    async def models(self, _):
        return {"data": [{"id": "m"}]}

    def render(self, body):
        """Returns the prompt text whose tokens count against the context window."""
        return json.dumps([body.get("tools"), body["messages"]], ensure_ascii=False)

    def size(self, body):
        return len(tokens_of(self.render(body)))

    def check_length(self, body):
        if (asked := self.size(body) + body["max_tokens"]) > self.context:
            text = (
                f"This model's maximum context length is {self.context} tokens. "
                f"However, you requested {asked} tokens."
            )
            raise refusal(400, {"error": {"message": text, "type": "BadRequestError", "code": 400}})

    async def chat(self, request):
        require_paired((body := await request.json())["messages"])
        self.check_length(body)
        reply = await self.reply_to(body)
        usage = {"prompt_tokens": self.size(body), "completion_tokens": 10}
        if not body.get("stream"):
            message = {"content": reply} if isinstance(reply, str) else reply
            return {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}
        async with event_stream(request) as send:
            async for delta in _deltas(reply):
                await send({"choices": [{"delta": delta}]})
            await send({"choices": [{"delta": {}, "finish_reason": "stop"}]})
            await send({"choices": [], "usage": usage})
            await send("[DONE]")
        return None


async def _deltas(reply):
    if isinstance(reply, str):
        for token in tokens_of(reply):
            yield {"content": token}
    elif isinstance(reply, dict):
        for index, call in enumerate(reply["tool_calls"]):
            yield {"tool_calls": [{"index": index, "function": {"name": call["function"]["name"]}}]}
            for token in tokens_of(call["function"]["arguments"]):
                yield {"tool_calls": [{"index": index, "function": {"arguments": token}}]}
    else:
        async for token in reply:
            yield {"content": token}


class Vllm(OpenAiCompatible):
    """A server that reports its context size in `/v1/models`, and counts tokens on request."""

    def routes(self):
        return [*super().routes(), web.post("/tokenize", self.tokenize)]

    async def models(self, _):
        listed = {"other": 10 * self.context, "m": self.context}
        return {"data": [{"id": name, "max_model_len": size} for name, size in listed.items()]}

    async def tokenize(self, request):
        count = self.size(await request.json())
        return {"count": count, "max_model_len": self.context, "tokens": [1] * count}


class LlamaCpp(OpenAiCompatible):
    """A server that reports its context size in `/props`, and counts tokens in two requests."""

    takes_tools = True

    def routes(self):
        return [
            *super().routes(),
            web.get("/props", self.props),
            web.post("/apply-template", self.apply_template),
            web.post("/tokenize", self.tokenize),
        ]

    def render(self, body):
        return super().render(body if self.takes_tools else body | {"tools": None})

    async def props(self, _):
        return {"default_generation_settings": {"n_ctx": self.context}}

    async def apply_template(self, request):
        return {"prompt": self.render(await request.json())}

    async def tokenize(self, request):
        return {"tokens": [1] * len(tokens_of((await request.json())["content"]))}

    def check_length(self, body):
        if self.size(body) > self.context:
            raise refusal(400, {"error": {"code": 400, "type": "exceed_context_size_error"}})


class Ollama(OpenAiCompatible):
    """A server that reports its context size only once loaded, and silently cuts long prompts."""

    loaded = False

    def routes(self):
        own = [web.get("/api/ps", self.running), web.post("/api/generate", self.load)]
        return [*super().routes(), *own]

    async def running(self, _):
        return {"models": [{"name": "m:latest", "context_length": self.context}] * self.loaded}

    async def load(self, _):
        self.loaded = True
        return {"done": True}

    def check_length(self, body):
        self.loaded = True
        if self.size(body) > self.context:
            self.refusals.append("the prompt was silently truncated")
