"""Implements the blocking and the async client, which submit tasks and intervene in them."""

import asyncio
import inspect
import os
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import aclosing, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import httpx
from httpx_sse import EventSource, ServerSentEvent
from pydantic_core import from_json, to_json
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from handrail.client import admin_api, task_api
from handrail.client.task_api import Operation
from handrail.util.json import JsonObject, parse
from handrail.util.text import shorten

P = ParamSpec("P")
T = TypeVar("T")

DEV_FILE = Path(".handrail/dev.json")
DEFAULT_URLS = {"intake": "http://127.0.0.1:7400", "intervention": "http://127.0.0.1:7401"}
_NO_PROXY_MOUNTS: dict[str, None] = {"all://127.0.0.1": None, "all://localhost": None}
_TIMEOUT_SECONDS = 30
_RECONNECT_DELAY_SECONDS = 0.2


class HandrailError(Exception):
    """Says that an HTTP request to Handrail failed.

    A refused intervention does not raise this. Its method returns the verdict instead.
    """

    def __init__(self, reason: str, detail: str, status: int | None = None) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail
        self.status = status


def find_dev_stack() -> JsonObject:
    """Returns the URLs and the key of a `handrail dev` that runs in this directory or above it.

    Returns an empty dictionary if there is none. A file that another user owns is ignored.
    """
    here = Path.cwd()
    for file in (directory / DEV_FILE for directory in (here, *here.parents)):
        with suppress(OSError):
            if file.stat().st_uid == os.getuid():
                return dict(parse(file.read_bytes()))
    return {}


_retry_if_unavailable = retry(
    retry=retry_if_exception(
        lambda error: isinstance(error, HandrailError) and error.status in (None, 502, 503, 504)
    ),
    stop=stop_after_attempt(4),
    wait=wait_exponential(0.2),
    reraise=True,
)


class _BaseClient:
    """Finds the URLs and the API key, and builds HTTP requests, for both clients."""

    def __init__(self, url: str | None, api_key: str | None, intervention_url: str | None) -> None:
        url = url or os.environ.get("HANDRAIL_URL")
        intervention_url = intervention_url or os.environ.get("HANDRAIL_INTERVENTION_URL")
        # `handrail dev` is ignored if a URL was given, so that its key is never sent to another
        # fleet.
        dev = {} if url or intervention_url else find_dev_stack()
        self._urls = {
            "intake": url or dev.get("url") or DEFAULT_URLS["intake"],
            "intervention": intervention_url
            or dev.get("intervention_url")
            or url
            or DEFAULT_URLS["intervention"],
        }
        for address in self._urls.values():
            if not address.startswith(("http://", "https://")):
                raise HandrailError(
                    "invalid", f"{address!r} must start with http:// or https://", 400
                )
        key = api_key or os.environ.get("HANDRAIL_API_KEY") or dev.get("api_key")
        if not key:
            detail = "there is no API key: set HANDRAIL_API_KEY, or run `handrail dev` here"
            raise HandrailError("unauthorized", detail, 401)
        self._headers = {
            "Authorization": f"Bearer {key.strip()}",
            "Content-Type": "application/json",
        }

    def _request(self, operation: Operation[Any], **headers: str) -> httpx.Request:
        return httpx.Request(
            "GET" if operation.body is None else "POST",
            self._urls[operation.service].rstrip("/") + operation.path,
            params={key: value for key, value in operation.query.items() if value},
            headers=self._headers | headers,
            content=None if operation.body is None else to_json(operation.body),
            extensions={
                "timeout": httpx.Timeout(
                    _TIMEOUT_SECONDS + operation.query.get("wait", 0)
                ).as_dict()
            },
        )


class _EventStream:
    """Tracks how far `watch` has read, so that it can resume after a lost connection."""

    def __init__(self, client: _BaseClient, task_id: str, tokens: bool) -> None:
        self._client = client
        self._task_id = task_id
        self._tokens = tokens
        self._last_seq = 0
        self.ended = False

    def request(self) -> httpx.Request:
        headers = {"Accept": "text/event-stream", "Last-Event-ID": str(self._last_seq)}
        return self._client._request(task_api.events(self._task_id), **headers)

    def parse(self, frame: ServerSentEvent) -> JsonObject | None:
        """Returns a frame's event and records its position, or returns None to skip the frame."""
        if not frame.data or (frame.event == "token" and not self._tokens):
            return None
        event: JsonObject = from_json(frame.data)
        self._last_seq = event.get("seq", self._last_seq)
        self.ended = event["type"] == "task_finished"
        return event


@contextmanager
def _wrap_transport_errors(request: httpx.Request) -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        detail = f"cannot reach {request.url.netloc.decode()}: {str(error) or type(error).__name__}"
        raise HandrailError("unreachable", detail) from error


def _raise_for_error(response: httpx.Response) -> httpx.Response:
    """Returns a successful response or a verdict. Raises HandrailError for any other response."""
    if response.is_success:
        return response
    with suppress(ValueError):
        match parse(response.content):
            case {"applied": bool()}:
                return response
            case {"reason": str(reason), "detail": str(detail)}:
                raise HandrailError(reason, detail, response.status_code)
    detail = shorten(f"HTTP {response.status_code} {response.text}")
    raise HandrailError("http_error", detail, response.status_code)


def _with_signature_of(method: T, describe: Callable[..., Any]) -> T:
    """Gives a method its operation's name, docstring and signature, so that `help` shows them."""
    self_parameter = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    signature = inspect.Signature(
        [self_parameter, *inspect.signature(describe).parameters.values()]
    )
    for name, value in {
        "__name__": describe.__name__,
        "__doc__": describe.__doc__,
        "__signature__": signature,
    }.items():
        setattr(method, name, value)
    return method


def _blocking(describe: Callable[P, Operation[T]]) -> Callable[Concatenate["Client", P], T]:
    """Makes a method of `Client` from a function that describes an operation."""

    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        operation = describe(*args, **kwargs)
        return operation.parse(self._send(self._request(operation)).content)

    return _with_signature_of(method, describe)


def _awaitable(
    describe: Callable[P, Operation[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    """Makes a method of `AsyncClient` from a function that describes an operation."""

    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        operation = describe(*args, **kwargs)
        return operation.parse((await self._send(self._request(operation))).content)

    return _with_signature_of(method, describe)


class Client(_BaseClient):
    """Calls Handrail's HTTP API, and blocks until it has the response.

    The arguments default to `HANDRAIL_URL`, `HANDRAIL_API_KEY` and `HANDRAIL_INTERVENTION_URL`.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        intervention_url: str | None = None,
    ) -> None:
        super().__init__(url, api_key, intervention_url)
        self._http = httpx.Client(
            mounts=_NO_PROXY_MOUNTS, limits=httpx.Limits(max_connections=None)
        )

    submit = _blocking(task_api.submit)
    get = _blocking(task_api.get)
    tasks = _blocking(task_api.tasks)
    events = _blocking(task_api.events)
    prompts = _blocking(task_api.prompts)
    answer = _blocking(task_api.answer)
    confirm = _blocking(task_api.confirm)
    approve = _blocking(task_api.approve)
    reject = _blocking(task_api.reject)
    modify = _blocking(task_api.modify)
    override = _blocking(task_api.override)
    abort = _blocking(task_api.abort)
    explain = _blocking(admin_api.explain)
    overview = _blocking(admin_api.overview)
    retry = _blocking(admin_api.retry)
    abort_all = _blocking(admin_api.abort_all)
    fork = _blocking(admin_api.fork)
    pause = _blocking(admin_api.pause)
    resume = _blocking(admin_api.resume)
    pauses = _blocking(admin_api.pauses)
    rejected = _blocking(admin_api.rejected)
    resend = _blocking(admin_api.resend)
    discard = _blocking(admin_api.discard)
    audit = _blocking(admin_api.audit)
    erase = _blocking(admin_api.erase)

    def watch(self, task_id: str, *, tokens: bool = False) -> Iterator[JsonObject]:
        """Yields the task's events from the first, and then as they happen, until it ends."""
        stream = _EventStream(self, task_id, tokens)
        while True:
            response = self._send(stream.request(), stream=True)
            with closing(response), suppress(httpx.TransportError):
                for frame in EventSource(response).iter_sse():
                    if event := stream.parse(frame):
                        yield event
                    if stream.ended:
                        return
            time.sleep(_RECONNECT_DELAY_SECONDS)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @_retry_if_unavailable
    def _send(self, request: httpx.Request, stream: bool = False) -> httpx.Response:
        with _wrap_transport_errors(request):
            response = self._http.send(request, stream=stream)
            if not response.is_success:
                response.read()
        return _raise_for_error(response)


class AsyncClient(_BaseClient):
    """Offers the methods of `Client` as coroutines."""

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        intervention_url: str | None = None,
    ) -> None:
        super().__init__(url, api_key, intervention_url)
        self._http = httpx.AsyncClient(
            mounts=_NO_PROXY_MOUNTS,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
        )

    submit = _awaitable(task_api.submit)
    get = _awaitable(task_api.get)
    tasks = _awaitable(task_api.tasks)
    events = _awaitable(task_api.events)
    prompts = _awaitable(task_api.prompts)
    answer = _awaitable(task_api.answer)
    confirm = _awaitable(task_api.confirm)
    approve = _awaitable(task_api.approve)
    reject = _awaitable(task_api.reject)
    modify = _awaitable(task_api.modify)
    override = _awaitable(task_api.override)
    abort = _awaitable(task_api.abort)
    explain = _awaitable(admin_api.explain)
    overview = _awaitable(admin_api.overview)
    retry = _awaitable(admin_api.retry)
    abort_all = _awaitable(admin_api.abort_all)
    fork = _awaitable(admin_api.fork)
    pause = _awaitable(admin_api.pause)
    resume = _awaitable(admin_api.resume)
    pauses = _awaitable(admin_api.pauses)
    rejected = _awaitable(admin_api.rejected)
    resend = _awaitable(admin_api.resend)
    discard = _awaitable(admin_api.discard)
    audit = _awaitable(admin_api.audit)
    erase = _awaitable(admin_api.erase)

    async def watch(self, task_id: str, *, tokens: bool = False) -> AsyncIterator[JsonObject]:
        """Yields the task's events from the first, and then as they happen, until it ends."""
        stream = _EventStream(self, task_id, tokens)
        while True:
            async with aclosing(await self._send(stream.request(), stream=True)) as response:
                with suppress(httpx.TransportError):
                    async for frame in EventSource(response).aiter_sse():
                        if event := stream.parse(frame):
                            yield event
                        if stream.ended:
                            return
            await asyncio.sleep(_RECONNECT_DELAY_SECONDS)

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @_retry_if_unavailable
    async def _send(self, request: httpx.Request, stream: bool = False) -> httpx.Response:
        with _wrap_transport_errors(request):
            response = await self._http.send(request, stream=stream)
            if not response.is_success:
                await response.aread()
        return _raise_for_error(response)
