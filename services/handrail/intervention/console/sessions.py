"""Signs people in to the console and out of it.

A session has the current rights of the API key that opened it, and ends if that key is removed.
"""

import asyncio
from contextlib import suppress
from typing import NoReturn

from aiohttp import web

from handrail.api.messages import Refusal
from handrail.config.tenants import hash_of
from handrail.engine.auth import Caller, bearer_key
from handrail.engine.context import AppContext
from handrail.intervention.console.browser import Browser
from handrail.service.web import authenticate, count_wrong_key
from handrail.service.wrong_keys import Throttled
from handrail.store import StoreUnavailable
from handrail.util.time import Millis

SESSION_TTL: Millis = 12 * 3_600_000
REMEMBERED_SESSION_TTL: Millis = 30 * 86_400_000
TICKET_TTL: Millis = 30 * 60_000
# How often to look for removed keys, in seconds. This is much shorter than the time between two
# reloads of the configuration, so that no reload is missed.
POLL_INTERVAL = 0.1


async def signed_in(browser: Browser) -> Caller | None:
    """Returns the caller of the browser's session, or None if it has no valid session."""
    key_hash = await browser.app.store.sessions.find(browser.session_token)
    caller = _operator(browser.app, key_hash)
    if key_hash and not caller:  # `end_with_their_keys` may not have seen the removal yet.
        await browser.app.store.sessions.close(browser.session_token)
    return caller


async def end_with_their_keys(app: AppContext) -> NoReturn:
    """Ends the sessions of removed keys, at startup and when a new configuration removes one.

    It does not do so at other times, because another replica may have loaded a new key first. This
    replica would mistake that key for a removed one, and end its sessions.
    """
    access = app.access
    keys = _operator_key_hashes(app)
    # The keys whose sessions may remain. This is None while there is nothing to end.
    survivors: set[str] | None = keys
    while True:
        if app.access is not access:
            access = app.access
            previous_keys, keys = keys, _operator_key_hashes(app)
            if removed := previous_keys - keys:
                survivors = keys if survivors is None else survivors - removed
        if survivors is not None:
            with suppress(StoreUnavailable):
                await app.store.sessions.end_all_except(survivors)
                survivors = None
        await asyncio.sleep(POLL_INTERVAL)


async def sign_in(browser: Browser) -> web.Response:
    form = await browser.form()
    _ = browser.translator
    key_hash = hash_of(form.get("key", "").strip())
    if not _operator(browser.app, key_hash):
        try:
            count_wrong_key(browser.request)
        except Throttled as refusal:
            response = browser.answer(_("This key is wrong, and too many have been tried."), 429)
            response.headers.update(refusal.headers)
            return response
        return browser.answer(_("This is not an operator's key."), 403)
    return await _start_session(browser, key_hash, "remember" in form, browser.answer(reload=True))


async def sign_out(browser: Browser) -> web.Response:
    await browser.app.store.sessions.close(browser.session_token)
    response = browser.answer(reload=True)
    response.del_cookie(browser.cookie_name, path="")
    return response


async def issue_ticket(app: AppContext, request: web.Request) -> web.Response:
    """Issues a ticket: the single-use token in the sign-in links that `dev` and `demo` print.

    Only the key of `handrail dev` gets a ticket, so no link can sign anyone in to a production
    fleet.
    """
    if authenticate(app, request).standing != "developer":
        raise Refusal("unauthorized", "only the key of `handrail dev` gets a link that signs in")
    key_hash = hash_of(bearer_key(request.headers["Authorization"]))
    return web.json_response({"ticket": await app.store.tickets.open(key_hash, TICKET_TTL)})


async def redeem_ticket(browser: Browser) -> web.Response:
    """Signs the browser in if the link's token is valid. Redirects to the inbox either way."""
    redirect = web.Response(status=303, headers={"Location": "./"})
    key_hash = await browser.app.store.tickets.close(browser.query.get("ticket", ""))
    return await _start_session(browser, key_hash, True, redirect) if key_hash else redirect


async def _start_session(
    browser: Browser, key_hash: str, remember: bool, response: web.Response
) -> web.Response:
    await browser.app.store.sessions.close(browser.session_token)
    ttl = REMEMBERED_SESSION_TTL if remember else SESSION_TTL
    response.set_cookie(
        browser.cookie_name,
        await browser.app.store.sessions.open(key_hash, ttl),
        max_age=ttl // 1000 if remember else None,
        path="",  # The browser then uses the console's path, including any proxy's prefix.
        secure=browser.request.headers.get("Origin", "").startswith("https:"),
        httponly=True,
        samesite="Lax",  # A card's link comes from another site, and must arrive signed in.
    )
    return response


def _operator(app: AppContext, key_hash: str) -> Caller | None:
    """Returns the key's caller if the key may use the console, and otherwise None."""
    caller = app.access.by_hash(key_hash)
    try:
        return caller and caller.require("read", "intervene")
    except Refusal:
        return None


def _operator_key_hashes(app: AppContext) -> set[str]:
    return {key_hash for key_hash in app.access.key_hashes() if _operator(app, key_hash)}
