"""Authenticates HTTP requests, checks their queries and reports errors, for every service."""

import logging
from collections.abc import Collection, Iterable
from http import HTTPStatus

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from pydantic import BaseModel

from handrail.api.lenient_input import DRY_RUN, describe_unknown, is_id
from handrail.api.messages import Refusal, require_no_dry_run_header
from handrail.api.responses import HttpProblem, Verdict
from handrail.engine.auth import Caller, bearer_key
from handrail.engine.context import AppContext
from handrail.service.streaming import stream_large_bodies
from handrail.service.wrong_keys import Throttled, WrongKeys
from handrail.store import CommandFailed, StoreFull, StoreUnavailable
from handrail.util.json import MAX_PAYLOAD_BYTES
from handrail.util.text import shorten

log = logging.getLogger(__name__)

TASK = "/v1/tasks/{task_id:[^/]+}"

_WRONG_KEYS = web.AppKey("wrong_keys", WrongKeys)

# The HTTP status for each reason of a refusal. Any other reason is a conflict with the task's
# state, and gets 409.
_STATUSES = {
    "unauthorized": 401,
    "not_entitled": 403,
    "wrong_tenant": 403,
    "unknown_task": 404,
    "expired": 410,
    "forbidden": 403,
    "too_large": 413,
    "queue_full": 429,
    "unavailable": 503,
    "newer_format": 503,
    "invalid": 422,
    "unknown_agent": 422,
    "unknown_step": 422,
    "not_modifiable": 422,
    "wrong_decision": 422,
}
_OTHER_SERVICE_HINT = " (intake takes tasks; the intervention service takes interventions)"
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def application(routes: Iterable[web.RouteDef]) -> web.Application:
    logging.getLogger("aiohttp.server").addFilter(_redact_malformed_request)
    server = web.Application(
        middlewares=[stream_large_bodies, _errors_as_problems], client_max_size=MAX_PAYLOAD_BYTES
    )
    server[_WRONG_KEYS] = WrongKeys()
    server.add_routes(routes)
    return server


def authenticate(app: AppContext, request: web.Request) -> Caller:
    """Returns the holder of the request's key. Raises Refusal."""
    authorization = request.headers.get("Authorization", "")
    try:
        return app.access.by_key(authorization)
    except Refusal:
        if bearer_key(authorization):
            count_wrong_key(request)
        raise


def count_wrong_key(request: web.Request) -> None:
    """Records a wrong key. Raises Throttled if the client's address has sent too many."""
    # The route is logged instead of the path, because a path may hold a key.
    route = request.match_info.route.resource
    request.app[_WRONG_KEYS].count(request.remote or "", route.canonical if route else "")


def checked_caller(app: AppContext, request: web.Request, *parameters: str) -> Caller:
    """Returns the authenticated caller of an HTTP request to the API.

    Raises Refusal for a wrong key. It also refuses what the route would silently ignore: a dry-run
    header, or a query parameter that is not in `parameters`.
    """
    caller = authenticate(app, request)
    require_no_dry_run_header(request.headers)
    if request.query:
        _check_query(request, parameters)
    return caller


def query_of(request: web.Request) -> dict[str, str]:
    """Returns the query parameters that have a value."""
    return {name: value for name, value in request.query.items() if value}


def idempotency_key(request: web.Request) -> str | None:
    """Returns the `Idempotency-Key` header, with any bytes that are not UTF-8 escaped."""
    return (
        request.headers.get("Idempotency-Key", "").encode(errors="backslashreplace").decode()
        or None
    )


def respond(model: BaseModel, status: int = 200) -> web.Response:
    return web.json_response(body=model.model_dump_json().encode(), status=status)


def respond_verdict(verdict: Verdict) -> web.Response:
    return respond(verdict, 200 if verdict.applied else _STATUSES.get(verdict.reason or "", 409))


@web.middleware
async def _errors_as_problems(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Turns an exception into an `application/problem+json` response."""
    try:
        if not is_id(request.match_info.get("task_id", "none")):
            raise Refusal("unknown_task", "no task can have this id")
        return await handler(request)
    except Throttled as refusal:
        response = _problem(429, refusal.reason, refusal.detail)
        response.headers.update(refusal.headers)
        return response
    except Refusal as refusal:
        return _problem(_STATUSES.get(refusal.reason, 409), refusal.reason, refusal.detail)
    except StoreFull as error:
        return _problem(503, "store_full", str(error))
    except CommandFailed:
        return _problem(500, "internal_error", "a Redis command failed; see the service's log")
    except StoreUnavailable:
        detail = "Redis is unavailable. The request may have taken effect; resend it under its id."
        return _problem(503, "unavailable", detail)
    except web.HTTPRequestEntityTooLarge as error:
        return _problem(413, "too_large", error.text or "")  # The text names the route's limit.
    except web.RequestPayloadError:
        return _problem(422, "invalid", "the body is not encoded as its headers say")
    except web.HTTPError as error:
        reason = error.reason.lower().replace(" ", "_")
        detail = f"this service has no {request.method} {request.path!r}{_OTHER_SERVICE_HINT}"
        response = _problem(error.status, reason, detail)
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
        return response
    except ConnectionError:
        raise  # The client has disconnected, so nobody would get a response.
    except Exception:
        log.exception("a request could not be handled", extra={"event": "internal_error"})
        return _problem(500, "internal_error", "see the service's log")


def _redact_malformed_request(record: logging.LogRecord) -> bool:
    """Removes the request's text from aiohttp's log of a malformed request.

    That text may hold a secret, such as an API key that was sent with a stray carriage return.
    """
    if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError):
        record.msg, record.args = "a request was not HTTP (%s)", (type(error).__name__,)
        record.exc_info, record.levelno, record.levelname = None, logging.WARNING, "WARNING"
    return True


def _check_query(request: web.Request, parameters: Collection[str]) -> None:
    # A name without "=" is a flag, as in `?simulate`. A name with an empty value counts as unset.
    flags = [
        part for part in request.rel_url.raw_query_string.split("&") if part and "=" not in part
    ]
    given = query_of(request)
    unknown = [name for name in (*given, *flags) if name not in parameters]
    for name in request.query:
        if DRY_RUN.search(name):
            raise Refusal("invalid", f"{shorten(name, 60)!r}: dry_run belongs in the body")
    if unknown:
        raise Refusal("invalid", describe_unknown("query parameter", unknown, parameters))
    if flags:
        raise Refusal("invalid", f"{flags[0]}: it needs a value")
    for name, value in request.query.items():
        if value and value != given[name] and name != "label":
            raise Refusal("invalid", f"{name}: it is given twice, with different values")


def _problem(status: int, reason: str, detail: str) -> web.Response:
    title = HTTPStatus(status).phrase
    problem = HttpProblem(
        type="about:blank", title=title, status=status, detail=detail, reason=reason
    )
    response = respond(problem, status)
    response.content_type = "application/problem+json"
    response.headers.update(_HEADERS_BY_STATUS.get(status, {}))
    return response
