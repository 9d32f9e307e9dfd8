"""The web console: pages made on the server, and one script that sends forms and keeps up."""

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

Page: TypeAlias = Callable[[Browser], Awaitable[web.Response]]

_PAGES: dict[tuple[str, str], Page] = {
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
_FOR_ANYONE = ("/sign-in", "/sign-out")
_FILES = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}
_STATUSES = {"unknown_task": 404, "not_found": 404, "not_entitled": 403}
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
        *(_file(name, content_type) for name, content_type in _FILES.items()),
        web.post("/ticket", partial(sessions.issue_ticket, app)),
    ]


async def _serve(app: AppContext, page: Page, request: web.Request) -> web.Response:
    browser = Browser(app, request)
    _ = browser.words
    try:
        response = await _guarded(page, browser)
    except Refusal as refusal:
        response = _trouble(browser, refusal.detail, _STATUSES.get(refusal.reason, 422))
    except StoreUnavailable:
        response = _trouble(browser, _("Redis is unavailable. Please try again."), 503)
    if "lang" in request.query and "live" not in request.query:
        response.set_cookie(LANGUAGE_COOKIE, _.language, max_age=365 * 86_400, path="")
    response.headers.update(_HEADERS)
    return response


async def _guarded(page: Page, browser: Browser) -> web.Response:
    request, _ = browser.request, browser.words
    if request.method == "POST":
        # No other site can send a header of its own, so this guards signing in as well.
        given = request.headers.get("Handrail-CSRF", "").encode(errors="replace")
        if not hmac.compare_digest(given, browser.csrf_token.encode()):
            return browser.answer(_("Your sign-in has changed. Reload this page."), 403)
    if request.path in _FOR_ANYONE:
        return await page(browser)
    if caller := await sessions.signed_in(browser):
        browser.caller = caller
        return await page(browser)
    if request.method == "POST" or "live" in request.query:
        return browser.answer(_("Your sign-in has changed. Reload this page."), 401)
    return browser.page("sign_in", is_local=bool(browser.app.settings.dev_key))


def _trouble(browser: Browser, message: str, status: int) -> web.Response:
    if browser.request.method == "POST":
        return browser.answer(message, status)
    return browser.page("trouble", status, message=message)


def _file(name: str, content_type: str) -> web.RouteDef:
    text = files(__name__).joinpath("static", name).read_text("utf-8")

    async def serve(_: web.Request) -> web.Response:
        return web.Response(text=text, content_type=content_type, headers=_HEADERS)

    return web.get(f"/{name}", serve)
