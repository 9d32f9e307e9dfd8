"""Signs people in and out. A session has the present rights of its key, and ends with the key."""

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
from handrail.store.sessions import Sessions, end_all_except
from handrail.util.time import Millis

SESSION: Millis = 12 * 3_600_000
REMEMBERED: Millis = 30 * 86_400_000
TICKET: Millis = 30 * 60_000
LOOK_EVERY = 0.1  # Much less than the time between two reloads of the configuration.


async def signed_in(browser: Browser) -> Caller | None:
    key_hash = await _sessions(browser).find(browser.token)
    caller = _operator(browser.app, key_hash)
    if key_hash and not caller:  # `end_with_their_keys` may not have seen the removal yet.
        await _sessions(browser).close(browser.token)
    return caller


async def end_with_their_keys(app: AppContext) -> NoReturn:
    """Ends the sessions of keys that are gone, at the start and whenever one is removed.

    It does not do so at other times, when another replica may already know of a newer key.
    """
    access, keys = app.access, _operators_keys(app)
    survivors: set[str] | None = keys  # None once Redis has been told.
    while True:
        if app.access is not access:
            access, before, keys = app.access, keys, _operators_keys(app)
            if removed := before - keys:
                survivors = keys if survivors is None else survivors - removed
        if survivors is not None:
            with suppress(StoreUnavailable):
                await end_all_except(app.store.redis, survivors)
                survivors = None
        await asyncio.sleep(LOOK_EVERY)


async def sign_in(browser: Browser) -> web.Response:
    form = await browser.form()
    key_hash, _ = hash_of(form.get("key", "").strip()), browser.words
    if not _operator(browser.app, key_hash):
        try:
            count_wrong_key(browser.request)
        except Throttled as refusal:
            response = browser.answer(_("This key is wrong, and too many have been tried."), 429)
            response.headers.update(refusal.headers)
            return response
        return browser.answer(_("This is not an operator's key."), 403)
    return await _begin(browser, key_hash, "remember" in form, browser.answer(reload=True))


async def sign_out(browser: Browser) -> web.Response:
    await _sessions(browser).close(browser.token)
    response = browser.answer(reload=True)
    response.del_cookie(browser.cookie, path="")
    return response


async def issue_ticket(app: AppContext, request: web.Request) -> web.Response:
    """For the links that `dev` and `demo` print. No link can sign anyone in to another fleet."""
    if authenticate(app, request).standing != "developer":
        raise Refusal("unauthorized", "only the key of `handrail dev` gets a link that signs in")
    key_hash = hash_of(bearer_key(request.headers["Authorization"]))
    return web.json_response({"ticket": await _tickets(app).open(key_hash, TICKET)})


async def redeem_ticket(browser: Browser) -> web.Response:
    onward = web.Response(status=303, headers={"Location": "./"})
    key_hash = await _tickets(browser.app).close(browser.query.get("ticket", ""))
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


def _operator(app: AppContext, key_hash: str) -> Caller | None:
    caller = app.access.by_hash(key_hash)
    try:
        return caller and caller.require("read", "intervene")
    except Refusal:
        return None


def _operators_keys(app: AppContext) -> set[str]:
    return {key_hash for key_hash in app.access.key_hashes() if _operator(app, key_hash)}


def _sessions(browser: Browser) -> Sessions:
    return Sessions(browser.app.store.redis, "session")


def _tickets(app: AppContext) -> Sessions:
    return Sessions(app.store.redis, "ticket")
