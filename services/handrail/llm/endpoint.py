"""One server of a model, as far as TGI and the OpenAI-compatible ones are alike."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Container

from msgspec import Raw, Struct
from yarl import URL

from handrail.config import Model
from handrail.http_client import HttpClient, HttpResponse, NoReply, NotSent
from handrail.llm import errors
from handrail.llm.errors import ModelError
from handrail.llm.replies import ReplyReader
from handrail.llm.throttle import Throttle
from handrail.llm.wire import Completion, Prompt
from handrail.sdk.fields import millis
from handrail.telemetry import spans
from handrail.util.json import MAX_PAYLOAD_BYTES, Json, JsonObject, encode, parse

OnText = Callable[[str], None]

# Statuses that speak of the server or the key, whatever the route.
UNUSABLE = (401, 403, 429, 502, 503, 504)
_LONGEST_REPLY = 16 * MAX_PAYLOAD_BYTES  # A tokenizer's takes some fifty bytes a token.


class Window(Struct, frozen=True):
    """A server's limits, in tokens."""

    total: int
    input: int


class Endpoint(ABC):
    def __init__(self, model: Model, url: str, http_client: HttpClient) -> None:
        self.model, self._http_client = model, http_client
        has_alternative = model.fallback or len(model.urls) > 1
        self.throttle = Throttle(model.max_concurrency, pause=0 if has_alternative else 0.1)
        self.load = 0  # Requests in flight or waiting for it.
        self.down_until = 0.0
        given = URL(url)
        path = given.path.rstrip("/").removesuffix("/chat/completions")
        self._root = given.with_path(path.removesuffix("/v1"), keep_query=True)
        self.api = "v1/" if path.endswith("/v1") or not path or model.kind == "tgi" else ""
        self._urls: dict[str, URL] = {}
        self._timeout = millis(model.timeout)
        self._headers = {"Content-Type": "application/json"}
        if model.api_key:
            self._headers["Authorization"] = f"Bearer {model.api_key.strip()}"
        self._window: Window | None = None
        self._knows_window = False
        self._looking: asyncio.Task[None] | None = None

    async def window(self) -> Window | None:
        """None if the server does not say. Requests that need it together share one look."""
        if size := self.model.context_tokens:
            return Window(size, size)
        if not self._knows_window:
            if self._looking is None or self._looking.done():
                self._looking = asyncio.create_task(self._learn_window())
            await asyncio.shield(self._looking)
        return self._window

    def forget(self) -> None:
        """The server may have been started again, with other limits."""
        self._knows_window = False

    @abstractmethod
    async def reach(self) -> None:
        """Raises ModelError if the server cannot be used, as the rest do. Generates nothing."""

    @abstractmethod
    async def find_window(self) -> Window | None: ...

    @abstractmethod
    async def count(self, prompt: Prompt) -> int | None:
        """None if the server does not count tokens."""

    @abstractmethod
    async def complete(
        self, prompt: Prompt, max_tokens: int, on_text: OnText | None
    ) -> Completion: ...

    def chat_body(self, prompt: Prompt) -> JsonObject:
        constraints = prompt.constraints
        return {
            "model": self.model.name or None,
            "messages": Raw(prompt.messages),
            "tools": constraints.encoded_tools if constraints.tools else None,
            "stop": constraints.stop or None,
            "temperature": self.model.temperature,
        }

    async def look(
        self, path: str, body: JsonObject | None = None, failing_on: Container[int] = ()
    ) -> Json:
        """What a route answers, or None if this server lacks it."""
        reply = await self._send(path, body, None)
        if reply.status in failing_on:
            raise self._error(reply, path)
        try:
            return parse(reply.body or b"") if reply.status == 200 else None
        except ValueError:
            return None

    async def generate(self, path: str, body: JsonObject, on_text: OnText | None) -> Completion:
        reader = ReplyReader(key := self.model.api_key)

        def take(data: bytes, streamed: bool) -> None:
            try:
                reader.add(parse(data), streamed)
            except (ValueError, TypeError):
                text = errors.masked(data.decode(errors="replace"), key)
                raise errors.of_reply(200, f"not a completion: {text[:300]!r}") from None

        def on_line(line: bytes) -> None:
            field, _, data = line.partition(b":")
            data = data.strip()
            if field == b"error":  # Some versions of llama.cpp.
                raise errors.of_event(data.decode(errors="replace"), key)
            if field == b"data" and data == b"[DONE]":
                reader.saw_done = True
            elif field == b"data" and data and on_text:
                before = reader.completion.text
                take(data, streamed=True)
                if reader.completion.text != before:
                    on_text(reader.completion.text)

        reply = await self._send(path, body, on_line if on_text else None)
        if reply.status != 200:
            raise self._error(reply, path)
        if reply.body is None:
            raise ModelError(f"the reply is over {_LONGEST_REPLY} bytes", "none")
        if reply.body:
            take(reply.body, streamed=False)
        completion = reader.finished(body.get("max_completion_tokens") or body.get("max_tokens"))
        if (counted := reply.headers.get("x-prompt-tokens", "")).isdecimal() and len(counted) < 10:
            completion.prompt_tokens = int(counted)
        return completion

    async def _learn_window(self) -> None:
        try:
            self._window = await self.find_window()
        except ModelError as error:
            # A key may be good for generating alone. If it is not, generating will say so.
            if error.remedy != "none":
                raise
        self._knows_window = True

    async def _send(
        self, path: str, body: JsonObject | None, on_line: Callable[[bytes], None] | None
    ) -> HttpResponse:
        if path not in self._urls:
            self._urls[path] = (self._root / path).with_query(self._root.query)
        # TGI refuses null for several fields.
        data = encode({k: v for k, v in body.items() if v is not None}) if body else None
        try:
            return await self._http_client.send(
                "POST" if body else "GET",
                self._urls[path],
                self._headers | spans.headers(),
                data,
                self._timeout,
                _LONGEST_REPLY,
                on_line,
            )
        except (NotSent, NoReply) as error:
            raise ModelError(str(error), "retry") from None

    def _error(self, reply: HttpResponse, path: str) -> ModelError:
        where = f" (at {self._urls[path].path})" if reply.status == 404 else ""
        text = errors.masked(reply.text, self.model.api_key)
        return errors.of_reply(reply.status, text + where, reply.retry_after)


def streaming(on_text: OnText | None) -> JsonObject:
    return {"stream": True, "stream_options": {"include_usage": True}} if on_text else {}
