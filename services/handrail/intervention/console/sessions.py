"""Signing in and out. A session is worth what its key is worth now, on whichever replica."""

from aiohttp import web

from handrail.config.tenants import hash_of
from handrail.core.messages import Refusal
from handrail.core.values import Millis
from handrail.intervention.console.browser import Browser
from handrail.runtime.access import Caller
from handrail.runtime.node import Node
from handrail.store.sessions import Sessions

SESSION: Millis = 12 * 3_600_000
REMEMBERED: Millis = 30 * 86_400_000
TICKET: Millis = 30 * 60_000


async def signed_in(browser: Browser) -> Caller | None:
    return _operator(browser.node, await _sessions(browser).find(browser.token))


async def sign_in(browser: Browser) -> web.Response:
    form = await browser.form()
    key_hash, _ = hash_of(form.get("key", "").strip()), browser.words
    if not _operator(browser.node, key_hash):
        return browser.answer(_("This is not an operator's key."), 403)
    return await _begin(browser, key_hash, "remember" in form, browser.answer(reload=True))


async def sign_out(browser: Browser) -> web.Response:
    await _sessions(browser).close(browser.token)
    response = browser.answer(reload=True)
    response.del_cookie(browser.cookie, path="")
    return response


async def issue_ticket(node: Node, request: web.Request) -> web.Response:
    """For the links that `dev` and `demo` print. No link can sign anyone in to another fleet."""
    key_hash = hash_of(request.headers.get("Authorization", "").removeprefix("Bearer "))
    caller = node.access.by_hash(key_hash)
    if not caller or caller.standing != "developer":
        raise Refusal("unauthorized", "only the key of `handrail dev` gets a link that signs in")
    return web.json_response({"ticket": await _tickets(node).open(key_hash, TICKET)})


async def redeem_ticket(browser: Browser) -> web.Response:
    onward = web.Response(status=303, headers={"Location": "./"})
    key_hash = await _tickets(browser.node).close(browser.query.get("ticket", ""))
    return await _begin(browser, key_hash, True, onward) if key_hash else onward


async def _begin(
    browser: Browser, key_hash: str, remember: bool, response: web.Response
) -> web.Response:
    await _sessions(browser).close(browser.token)
    response.set_cookie(
        browser.cookie,
        await _sessions(browser).open(key_hash, REMEMBERED if remember else SESSION),
        max_age=REMEMBERED // 1000 if remember else None,
        path="",  # The browser takes the console's own, whatever a proxy has put before it.
        secure=browser.request.headers.get("Origin", "").startswith("https:"),
        httponly=True,
        samesite="Lax",  # A card's link comes from another site, and must arrive signed in.
    )
    return response


def _operator(node: Node, key_hash: str) -> Caller | None:
    caller = node.access.by_hash(key_hash)
    try:
        return caller and caller.require("read", "intervene")
    except Refusal:
        return None


def _sessions(browser: Browser) -> Sessions:
    return Sessions(browser.node.store.redis, "session")


def _tickets(node: Node) -> Sessions:
    return Sessions(node.store.redis, "ticket")
