"""Calls HTTP tools, and reads from each status what can be known of the effect."""

from dataclasses import dataclass
from functools import lru_cache
from re import Match
from urllib.parse import quote

import msgspec
from yarl import URL

from handrail.core.values import MAX_PAYLOAD_BYTES, Json, JsonObject, Millis, as_text, encode, parse
from handrail.sdk import Context, Http, Next, ToolError, TryAgain
from handrail.sdk.tools import URL_PLACEHOLDER
from handrail.transport import NoReply, Reply, Transport

_TURNED_AWAY = (408, 425, 429)

_parse_url = lru_cache(1024)(URL)


class _Envelope(msgspec.Struct):
    state_updates: JsonObject | None = None
    next_step: str | None = None
    why: str | None = None


@dataclass(frozen=True, slots=True)
class Request:
    endpoint: Http
    arguments: JsonObject
    wrapped: JsonObject  # The body of an undo, guard or reconcile.
    ctx: Context


async def send(
    transport: Transport, request: Request, keyed: bool, write: bool, timeout: Millis
) -> object:
    endpoint, ctx = request.endpoint, request.ctx
    headers = {"Handrail-Tenant": ctx.tenant, "Handrail-Task-Id": quote(ctx.task_id)}
    if keyed:
        headers["Idempotency-Key"] = ctx.idempotency_key
    url, rest = _address(endpoint.url, request.arguments)
    body = None
    if endpoint.method in ("GET", "DELETE"):
        url = url.extend_query(_query(rest))
    else:
        body, headers["Content-Type"] = encode(request.wrapped or rest), "application/json"
    headers.update(endpoint.headers)
    reply = await transport.send(endpoint.method, url, headers, body, timeout, MAX_PAYLOAD_BYTES)
    if 200 <= reply.status < 300:
        return _result(endpoint, reply, write)
    if reply.status in endpoint.not_found:
        return None
    denied = reply.headers.get("Handrail-Executed", "").lower() == "false" and reply.status >= 500
    if denied or reply.status in (*_TURNED_AWAY, *endpoint.not_executed):
        raise TryAgain(reply.complaint, after=reply.retry_after / 1000)
    if 400 <= reply.status < 500 or (reply.status < 400 and not write):
        raise ToolError(reply.complaint)
    if not write:
        raise TryAgain(reply.complaint, after=reply.retry_after / 1000)
    # A 5xx may come after the effect, and a redirect is how many servers say that it is done.
    raise NoReply(reply.complaint)


def _address(template: str, arguments: JsonObject) -> tuple[URL, JsonObject]:
    if "{" not in template:
        return _parse_url(template), arguments

    def segment(match: Match[str]) -> str:
        value = arguments.get(match[1])
        if value in (None, "", ".", ".."):
            raise ToolError(f"{match[1]} cannot be {as_text(value)!r}")
        return quote(as_text(value), safe="")

    used = URL_PLACEHOLDER.findall(template)
    rest = {name: value for name, value in arguments.items() if name not in used}
    return URL(URL_PLACEHOLDER.sub(segment, template)), rest


def _query(arguments: JsonObject) -> list[tuple[str, str]]:
    return [
        (name, as_text(item))
        for name, value in arguments.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None
    ]


def _result(endpoint: Http, reply: Reply, write: bool) -> object:
    try:
        if reply.body is None:
            raise ValueError(f"it is over {MAX_PAYLOAD_BYTES} bytes")
        if not endpoint.envelope:
            return _json_or_text(reply)
        envelope = msgspec.convert(parse(reply.body), _Envelope)
    except ValueError as error:
        if write:  # It happened all the same, and must not look like a failure.
            return f"Done, but its reply cannot be read: {error}"
        raise ToolError(f"its reply cannot be read: {error}") from None
    return Next(envelope.next_step, why=envelope.why, updates=envelope.state_updates or {})


def _json_or_text(reply: Reply) -> Json:
    try:
        return parse(reply.body or b"null")
    except ValueError:
        return reply.text
