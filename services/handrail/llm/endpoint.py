"""Defines the base class of endpoints, which send HTTP requests to one URL of a model."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from typing import ClassVar

from msgspec import Raw, Struct
from yarl import URL

from handrail.config import Model
from handrail.http_client import HttpClient, HttpResponse, NoReply, NotSent
from handrail.llm import errors
from handrail.llm.capabilities import Capabilities
from handrail.llm.errors import ModelError
from handrail.llm.replies import ReplyReader
from handrail.llm.throttle import Throttle
from handrail.llm.wire import Completion, Prompt
from handrail.sdk.fields import millis
from handrail.telemetry import spans
from handrail.util.json import MAX_PAYLOAD_BYTES, Json, JsonObject, encode, parse

OnText = Callable[[str], None]
"""Receives all the text so far, each time that a streamed reply changes."""

# On any route, these statuses mean a problem with the server or the key, not a missing route.
SERVER_UNUSABLE_STATUSES = (401, 403, 429, 502, 503, 504)
# A tokenizer's reply takes about fifty bytes for each token.
_MAX_REPLY_BYTES = 16 * MAX_PAYLOAD_BYTES


class ContextWindow(Struct, frozen=True):
    """Holds a server's token limits: for prompt and reply together, and for the prompt alone."""

    total: int
    input: int


class Endpoint(ABC):
    """Talks to one server. Each kind of server has a subclass, which adapts the requests to it.

    The methods that contact the server raise ModelError if that fails.
    """

    capabilities: ClassVar[Capabilities] = Capabilities()

    def __init__(self, model: Model, url: str, http_client: HttpClient) -> None:
        self.model = model
        self._http_client = http_client
        has_alternative = model.fallback or len(model.urls) > 1
        self.throttle = Throttle(model.max_concurrency, pause_seconds=0 if has_alternative else 0.1)
        self.load = 0  # How many requests are in flight or waiting for the throttle.
        self.down_until = 0.0  # Until this monotonic time, other endpoints are preferred.
        base_url = URL(url)
        path = base_url.path.rstrip("/").removesuffix("/chat/completions")
        self._root = base_url.with_path(path.removesuffix("/v1"), keep_query=True)
        # A URL with another path, such as `/api/v3`, is taken for the root of the OpenAI API.
        self.api_prefix = "v1/" if path.endswith("/v1") or not path else ""
        self._urls: dict[str, URL] = {}
        self._timeout = millis(model.timeout)
        self._headers = {"Content-Type": "application/json"}
        if model.api_key:
            self._headers["Authorization"] = f"Bearer {model.api_key.strip()}"
        self._window: ContextWindow | None = None
        self._is_window_cached = False
        self._window_lookup: asyncio.Task[None] | None = None

    async def context_window(self) -> ContextWindow | None:
        """Returns the context window, or None if neither the settings nor the server give it.

        The server's answer is cached, and concurrent callers share one lookup.
        """
        if size := self.model.context_tokens:
            return ContextWindow(size, size)
        if not self._is_window_cached:
            if self._window_lookup is None or self._window_lookup.done():
                self._window_lookup = asyncio.create_task(self._cache_window())
            await asyncio.shield(self._window_lookup)
        return self._window

    def clear_cached_limits(self) -> None:
        """Drops what is known of the server, which may have restarted with other limits."""
        self._is_window_cached = False

    @abstractmethod
    async def check(self) -> None:
        """Raises ModelError if the server cannot be used. Generates no text."""

    @abstractmethod
    async def fetch_context_window(self) -> ContextWindow | None:
        """Asks the server for its context window. Returns None if it does not say."""

    @abstractmethod
    async def count_tokens(self, prompt: Prompt) -> int | None:
        """Returns the number of tokens in the prompt, or None if the server cannot count them."""

    @abstractmethod
    async def complete(self, prompt: Prompt, max_tokens: int, on_text: OnText | None) -> Completion:
        """Generates a reply, and may stream its text to `on_text`."""

    def chat_body(self, prompt: Prompt) -> JsonObject:
        """Returns the fields of a chat request that every server takes."""
        constraints = prompt.constraints
        return {
            "model": self.model.name or None,
            "messages": Raw(prompt.messages),
            "tools": constraints.encoded_tools if constraints.tools else None,
            "stop": constraints.stop or None,
            "temperature": self.model.temperature,
        }

    async def probe(
        self, path: str, body: JsonObject | None = None, raise_on: Container[int] = ()
    ) -> Json:
        """Returns the JSON from a route that the server may lack, or None if it gives none.

        Sends a POST if there is a body, and otherwise a GET. Raises ModelError for a status in
        `raise_on`.
        """
        reply = await self._send(path, body, None)
        if reply.status in raise_on:
            raise self._error_from(reply, path)
        try:
            return parse(reply.body or b"") if reply.status == 200 else None
        except ValueError:
            return None

    async def generate(self, path: str, body: JsonObject, on_text: OnText | None) -> Completion:
        """Posts a request to generate text, and reads the reply, whether whole or streamed."""
        api_key = self.model.api_key
        reader = ReplyReader(api_key)

        def add_payload(data: bytes, streamed: bool) -> None:
            try:
                reader.add(parse(data), streamed)
            except (ValueError, TypeError):
                text = errors.hide_api_key(data.decode(errors="replace"), api_key)
                raise errors.from_response(200, f"not a completion: {text[:300]!r}") from None

        def on_line(line: bytes) -> None:
            field, _, data = line.partition(b":")
            data = data.strip()
            if field == b"error":  # Some versions of llama.cpp report an error in this field.
                raise errors.from_event(data.decode(errors="replace"), api_key)
            if field == b"data" and data == b"[DONE]":
                reader.saw_done = True
            elif field == b"data" and data and on_text:
                previous_text = reader.completion.text
                add_payload(data, streamed=True)
                if reader.completion.text != previous_text:
                    on_text(reader.completion.text)

        reply = await self._send(path, body, on_line if on_text else None)
        if reply.status != 200:
            raise self._error_from(reply, path)
        if reply.body is None:
            raise ModelError(f"the reply is over {_MAX_REPLY_BYTES} bytes", "none")
        if reply.body:
            add_payload(reply.body, streamed=False)
        reader.add_headers(reply.headers)
        return reader.finished(body.get("max_completion_tokens") or body.get("max_tokens"))

    async def _cache_window(self) -> None:
        try:
            self._window = await self.fetch_context_window()
        except ModelError as error:
            # Ignore a permanent refusal, because the API key may be valid only for generating.
            # If the key is wrong, the request to generate will report that.
            if error.remedy != "none":
                raise
        self._is_window_cached = True

    async def _send(
        self, path: str, body: JsonObject | None, on_line: Callable[[bytes], None] | None
    ) -> HttpResponse:
        if path not in self._urls:
            self._urls[path] = (self._root / path).with_query(self._root.query)
        # A field that is None is left out, because some servers refuse null for several fields.
        data = encode({k: v for k, v in body.items() if v is not None}) if body else None
        try:
            return await self._http_client.send(
                "POST" if body else "GET",
                self._urls[path],
                self._headers | spans.headers(),
                data,
                self._timeout,
                _MAX_REPLY_BYTES,
                on_line,
            )
        except (NotSent, NoReply) as error:
            raise ModelError(str(error), "retry") from None

    def _error_from(self, reply: HttpResponse, path: str) -> ModelError:
        location = f" (at {self._urls[path].path})" if reply.status == 404 else ""
        text = errors.hide_api_key(reply.text, self.model.api_key)
        return errors.from_response(reply.status, text + location, reply.retry_after)


def stream_options(on_text: OnText | None) -> JsonObject:
    """Returns the fields that make a chat request stream, if `on_text` is given."""
    return {"stream": True, "stream_options": {"include_usage": True}} if on_text else {}
