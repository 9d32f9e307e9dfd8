"""Calls HTTP tools, and reads from each status what can be known of the effect."""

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

_TURNED_AWAY = (408, 425, 429)
# A proxy answers with these when it has lost sight of the service, which may well go on.
_FROM_A_PROXY = (502, 504, 520, 524)
_CONTENT_TYPES = {"json": "application/json", "form": "application/x-www-form-urlencoded"}

_parse_url = lru_cache(1024)(URL)


class _Envelope(msgspec.Struct):
    state_updates: JsonObject | None = None
    next_step: str | None = None
    why: str | None = None


async def send(http_client: HttpClient, endpoint: Http, attempt: Attempt) -> object:
    url, headers, body = _request(endpoint, attempt)
    reply = await http_client.send(
        endpoint.method,
        url,
        headers,
        body,
        attempt.timeout,
        endpoint.max_bytes,
        # Connecting takes time, and a process may be paused meanwhile.
        last_check=attempt.require_on_time if attempt.write else None,
    )
    if 200 <= reply.status < 300:
        if endpoint.succeeds_if:
            require_success(endpoint.succeeds_if, reply)
        return _result(endpoint, reply, attempt.write)
    if reply.status in endpoint.not_found:
        return None
    # Whole, because shortening could cut a secret so that it is no longer found.
    complaint = f"HTTP {reply.status} {reply.text.strip()}".strip()
    denied = reply.headers.get("Handrail-Executed", "").lower() == "false" and reply.status >= 500
    if denied or reply.status in (*_TURNED_AWAY, *endpoint.not_executed):
        raise TryAgain(complaint, after=reply.retry_after / 1000)
    if 400 <= reply.status < 500 or (reply.status < 400 and not attempt.write):
        raise ToolError(complaint)
    if not attempt.write:
        raise TryAgain(complaint, after=reply.retry_after / 1000)
    # A 5xx may come after the effect, and a redirect is how many servers say that it is done.
    raise (StillRunning if reply.status in _FROM_A_PROXY else NoReply)(complaint)


def require_success(wanted: JsonObject, reply: HttpResponse) -> None:
    body, complaint = json_or_text(reply.body or b""), f"HTTP {reply.status} {reply.text.strip()}"
    for path, value in wanted.items():
        found = body
        for part in path.split("."):
            found = found.get(part, ABSENT) if isinstance(found, dict) else ABSENT
        if found is ABSENT:  # It says neither that it worked nor that it refused.
            raise NoReply(f"its reply has no {path}: {complaint}")
        if as_text(found) != as_text(value):
            raise ToolError(complaint)


def _request(endpoint: Http, attempt: Attempt) -> tuple[URL, dict[str, str], bytes | None]:
    ctx, used, rest = attempt.ctx, endpoint.placeholders, attempt.arguments
    if used:
        placed = set().union(*used.values())
        rest = {name: value for name, value in rest.items() if name not in placed}
    url = URL(attempt.filler.url(endpoint.url)) if "url" in used else _parse_url(endpoint.url)
    bodiless = endpoint.method in ("GET", "DELETE") and endpoint.body is None
    if endpoint.query is not None:
        url = url.extend_query(_pairs(attempt.filler.json(endpoint.query)))
    elif bodiless:  # An argument never competes with what the configuration has put there.
        url = url.extend_query([pair for pair in _pairs(rest) if pair[0] not in url.query])

    headers = {"Handrail-Tenant": ctx.tenant, "Handrail-Task-Id": quote(ctx.task_id)}
    headers |= spans.headers()
    if attempt.keyed:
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
    return [
        (name, as_text(item))
        for name, value in arguments.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None
    ]


def _result(endpoint: Http, reply: HttpResponse, write: bool) -> object:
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
        if write:  # It happened all the same, and must not look like a failure.
            return Unrecordable(str(error))
        raise ToolError(f"its reply cannot be read: {error}") from None
    return Next(envelope.next_step, why=envelope.why, updates=envelope.state_updates or {})
