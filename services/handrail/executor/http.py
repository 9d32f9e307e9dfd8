"""Calls HTTP tools, and works out from the reply's status whether a write took place."""

from functools import lru_cache
from urllib.parse import quote, urlencode

import msgspec
from yarl import URL

from handrail.api.lenient_input import describe_unknown, has_value
from handrail.executor.attempt import Attempt, Unrecordable, json_or_text
from handrail.http_client import HttpClient, HttpResponse, NoReply, StillRunning
from handrail.sdk import Http, Next, ToolError, TryAgain
from handrail.sdk.placeholders import ABSENT
from handrail.telemetry import spans
from handrail.util.json import Json, JsonObject, as_text, encode, parse

# These statuses mean that the tool's server did not act on the request, and may accept it later.
_TRY_AGAIN_STATUSES = (408, 425, 429)
# A proxy gives these statuses when it gets no answer from the tool's server, which may still be
# working.
_GATEWAY_STATUSES = (502, 504, 520, 524)
_CONTENT_TYPES = {"json": "application/json", "form": "application/x-www-form-urlencoded"}

_parse_url = lru_cache(1024)(URL)


class _Envelope(msgspec.Struct):
    """Holds the reply of an `envelope` tool, which is the HTTP form of `Next`."""

    state_updates: JsonObject | None = None
    next_step: str | None = None
    why: str | None = None


async def send(http_client: HttpClient, endpoint: Http, attempt: Attempt) -> object:
    """Sends the HTTP request, and returns the tool's result.

    Raises ToolError, TryAgain or NotSent if the call had no effect, and NoReply if it may have had.
    """
    url, headers, body = _build_request(endpoint, attempt)
    reply = await http_client.send(
        endpoint.method,
        url,
        headers,
        body,
        attempt.timeout,
        endpoint.max_bytes,
        # This process may be paused while it connects, so a write's `send_by` time is checked again
        # just before sending.
        last_check=attempt.require_on_time if attempt.write else None,
    )
    if 200 <= reply.status < 300:
        if endpoint.succeeds_if:
            require_success(endpoint.succeeds_if, reply)
        return _read_result(endpoint, reply, attempt.write)
    if reply.status in endpoint.not_found:
        return None
    # The body is shortened only later, after redaction, because redaction would miss a secret that
    # was cut in half.
    message = f"HTTP {reply.status} {reply.text.strip()}".strip()
    not_executed = (
        reply.headers.get("Handrail-Executed", "").lower() == "false" and reply.status >= 500
    )
    if not_executed or reply.status in (*_TRY_AGAIN_STATUSES, *endpoint.not_executed):
        raise TryAgain(message, after=reply.retry_after / 1000)
    if 400 <= reply.status < 500 or (reply.status < 400 and not attempt.write):
        raise ToolError(message)
    if not attempt.write:
        raise TryAgain(message, after=reply.retry_after / 1000)
    # The write's outcome is unknown. A 5xx may come after the effect, and many servers answer a
    # successful write with a redirect.
    raise (StillRunning if reply.status in _GATEWAY_STATUSES else NoReply)(message)


def require_success(wanted: JsonObject, reply: HttpResponse) -> None:
    """Checks a reply against `succeeds_if`.

    Raises ToolError if a field has another value, and NoReply if a field is missing.
    """
    body = json_or_text(reply.body or b"")
    message = f"HTTP {reply.status} {reply.text.strip()}"
    for path, value in wanted.items():
        found = body
        for part in path.split("."):
            found = found.get(part, ABSENT) if isinstance(found, dict) else ABSENT
        if found is ABSENT:  # The reply reports neither success nor refusal.
            raise NoReply(f"its reply has no {path}: {message}")
        if as_text(found) != as_text(value):
            raise ToolError(message)


def _build_request(endpoint: Http, attempt: Attempt) -> tuple[URL, dict[str, str], bytes | None]:
    """Returns the URL, the headers and the body to send."""
    ctx, used = attempt.ctx, endpoint.placeholders
    rest = attempt.arguments  # The arguments that no placeholder uses go in the query or the body.
    if used:
        placed = set().union(*used.values())
        rest = {name: value for name, value in rest.items() if name not in placed}
    url = URL(attempt.filler.url(endpoint.url)) if "url" in used else _parse_url(endpoint.url)
    bodiless = endpoint.method in ("GET", "DELETE") and endpoint.body is None
    if endpoint.query is not None:
        url = url.extend_query(_pairs(attempt.filler.json(endpoint.query)))
    elif bodiless:  # An argument cannot override a query parameter of the configured URL.
        url = url.extend_query([pair for pair in _pairs(rest) if pair[0] not in url.query])

    headers = {"Handrail-Tenant": ctx.tenant, "Handrail-Task-Id": quote(ctx.task_id)}
    headers |= spans.headers()
    if attempt.sends_key:
        headers["Idempotency-Key"] = ctx.idempotency_key
    content: Json = ABSENT if bodiless else attempt.extras or rest
    if endpoint.body is not None:
        content = attempt.filler.json(endpoint.body)
    body = None
    if content is not ABSENT:
        headers["Content-Type"] = _CONTENT_TYPES[endpoint.encoding]
        is_form = endpoint.encoding == "form"
        body = urlencode(_pairs(content)).encode() if is_form else encode(content)
    headers |= attempt.filler.headers(endpoint.headers) if "headers" in used else endpoint.headers
    return url, headers, body


def _pairs(arguments: JsonObject) -> list[tuple[str, str]]:
    """Returns the pairs of a query or a form. A list repeats its name, and null is left out."""
    return [
        (name, as_text(item))
        for name, value in arguments.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None
    ]


def _read_result(endpoint: Http, reply: HttpResponse, write: bool) -> object:
    try:
        if reply.body is None:
            raise ValueError(f"it is over {endpoint.max_bytes} bytes")
        if not endpoint.envelope:
            return json_or_text(reply.body)
        envelope = msgspec.convert(fields := parse(reply.body), _Envelope)
        known = _Envelope.__struct_fields__
        if unknown := [name for name in fields if name not in known and has_value(fields[name])]:
            raise ValueError(describe_unknown("field", unknown, known))
    except ValueError as error:
        if write:  # The write took place, so an unreadable reply must not look like a failure.
            return Unrecordable(str(error))
        raise ToolError(f"its reply cannot be read: {error}") from None
    return Next(envelope.next_step, why=envelope.why, updates=envelope.state_updates or {})
