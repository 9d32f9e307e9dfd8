"""Serves the web console: server-rendered pages, and a script that sends forms and polls."""

import hmac
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from typing import TypeAlias

from aiohttp import web

from handrail.api.messages import Refusal
from handrail.engine.context import AppContext
from handrail.intervention.console import fleet, inbox, sessions, tasks, tools
from handrail.intervention.console.browser import LANGUAGE_COOKIE, Browser
from handrail.intervention.console.links import link_to
from handrail.store import StoreUnavailable

__all__ = ["link_to", "routes", "sessions"]

PageHandler: TypeAlias = Callable[[Browser], Awaitable[web.Response]]

_PAGES: dict[tuple[str, str], PageHandler] = {
    ("GET", "/"): inbox.inbox,
    ("GET", "/request"): inbox.request,
    ("POST", "/request"): inbox.decide,
    ("GET", "/tasks"): tasks.search,
    ("GET", "/task"): tasks.task,
    ("POST", "/task"): inbox.abort,
    ("GET", "/event"): tasks.event,
    ("GET", "/fleet"): fleet.fleet,
    ("GET", "/tools"): tools.tools,
    ("GET", "/tool"): tools.tool,
    ("POST", "/tool"): tools.change,
    ("GET", "/sign-in"): sessions.redeem_ticket,
    ("POST", "/sign-in"): sessions.sign_in,
    ("POST", "/sign-out"): sessions.sign_out,
}
_PUBLIC_PATHS = ("/sign-in", "/sign-out")
_STATIC_FILES = {
    "console.css": "text/css",
    "console.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}
_HTTP_STATUS_BY_REASON = {"unknown_task": 404, "not_found": 404, "not_entitled": 403}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def routes(app: AppContext) -> list[web.RouteDef]:
    return [
        *(web.route(*route, partial(_serve, app, page)) for route, page in _PAGES.items()),
        *(_static_route(name, content_type) for name, content_type in _STATIC_FILES.items()),
        web.post("/ticket", partial(sessions.issue_ticket, app)),
    ]


async def _serve(app: AppContext, page: PageHandler, request: web.Request) -> web.Response:
    """Serves a page with the security headers, and turns refusals and outages into errors."""
    browser = Browser(app, request)
    _ = browser.translator
    try:
        response = await _serve_if_allowed(page, browser)
    except Refusal as refusal:
        status = _HTTP_STATUS_BY_REASON.get(refusal.reason, 422)
        response = _error_response(browser, refusal.detail, status)
    except StoreUnavailable:
        response = _error_response(browser, _("Redis is unavailable. Please try again."), 503)
    if "lang" in request.query and "live" not in request.query:
        response.set_cookie(LANGUAGE_COOKIE, _.language, max_age=365 * 86_400, path="")
    response.headers.update(_HEADERS)
    return response


async def _serve_if_allowed(page: PageHandler, browser: Browser) -> web.Response:
    """Calls the page's handler if the CSRF token and the session are valid."""
    request = browser.request
    _ = browser.translator
    if request.method == "POST":
        # Before sign-in the CSRF token is not secret. The check still protects the sign-in form,
        # because another site cannot set a custom header.
        given = request.headers.get("Handrail-CSRF", "").encode(errors="replace")
        if not hmac.compare_digest(given, browser.csrf_token.encode()):
            return browser.answer(_("Your sign-in has changed. Reload this page."), 403)
    if request.path in _PUBLIC_PATHS:
        return await page(browser)
    if caller := await sessions.signed_in(browser):
        browser.caller = caller
        return await page(browser)
    if request.method == "POST" or "live" in request.query:
        return browser.answer(_("Your sign-in has changed. Reload this page."), 401)
    return browser.page("sign_in", is_local=bool(browser.app.settings.dev_key))


def _error_response(browser: Browser, message: str, status: int) -> web.Response:
    if browser.request.method == "POST":
        return browser.answer(message, status)
    return browser.page("error", status, message=message)


def _static_route(name: str, content_type: str) -> web.RouteDef:
    text = files(__name__).joinpath("static", name).read_text("utf-8")

    async def serve(_: web.Request) -> web.Response:
        return web.Response(text=text, content_type=content_type, headers=_HEADERS)

    return web.get(f"/{name}", serve)
