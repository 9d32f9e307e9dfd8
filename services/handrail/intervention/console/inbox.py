"""Open requests, and what people do about them. Every form names the request that it showed."""

from aiohttp import web

from handrail.api.filters import TaskFilter
from handrail.api.messages import Intervention, Refusal
from handrail.api.responses import Verdict
from handrail.api.typed_input import Expected, result_schema
from handrail.api.views import view
from handrail.core.masking import Mask
from handrail.engine.intervene import intervene
from handrail.engine.task_handle import TaskHandle
from handrail.intervention.console.browser import Browser
from handrail.intervention.console.editor import Editor
from handrail.intervention.console.i18n import Translator
from handrail.intervention.console.links import link
from handrail.intervention.console.tasks import open_task, page_of
from handrail.service.web import idempotency_key
from handrail.util.json import JsonObject, encode

_WITH_RESULT = ("answer", "happened", "retry", "skip")


async def inbox(browser: Browser) -> web.Response:
    page = await page_of(browser, TaskFilter(needs_person=True), 25)
    (count,) = await browser.app.store.fleet.sizes(browser.caller.tenant, ["asking"])
    return browser.page("inbox", page=page, count=count)


async def request(browser: Browser) -> web.Response:
    task = await open_task(browser)
    asked, wanted = task.state.request, browser.query.get("id")
    if asked and not wanted:  # Only an address that names its request can be reloaded safely.
        address = link("request", task=browser.query["task"], id=asked.id)
        return web.Response(status=303, headers={"Location": address})
    # A newer request is never put where the reader expects the one that they came for.
    is_open = asked is not None and asked.id == wanted
    expected = _expected(task)
    return browser.page(
        "request",
        expected=expected,
        hint=_hint(expected, browser.words),
        task=view(task.state, "waiting"),
        is_open=is_open,
        buttons=asked.buttons if asked else {},
        fields=Editor(task.flow, task.state).fields if is_open else [],
    )


async def decide(browser: Browser) -> web.Response:
    task, form, _ = await open_task(browser), await browser.form(), browser.words
    if not (named := browser.query.get("id")):
        raise Refusal("invalid", "id: the request must be named")
    asked, action = task.state.request, form.get("action", "")
    editor = Editor(task.flow, task.state) if asked and asked.id == named else None
    if action in ("save", "save_and_approve"):
        return await _edit(browser, task, editor, form)
    if action in ("approve", "retry") and editor and editor.changes(form, _):
        return browser.answer(_("You have changed the arguments. Save that, or undo it."), 422)
    typed = form.get("result", "").strip() if action in _WITH_RESULT else ""
    if action == "answer" and not typed:
        return browser.answer(_("The answer is empty."), 422)
    if typed and editor is None:
        return _closed(browser, task, _done(action, None, _))
    expected = _expected(task)
    try:
        message = {"request_id": named, "result": expected.read(typed) if typed else None}
    except ValueError as fault:
        why = _("{hint}. This does not fit: {fault}", hint=_hint(expected, _), fault=fault)
        return browser.answer(why, 422)
    if action == "skip":
        message |= {"intervention_type": "override"}
    else:
        message |= {"intervention_type": "confirm", "decision": action}
    return await _send(
        browser, task, message, form, _done(action, asked.kind if asked else None, _)
    )


async def abort(browser: Browser) -> web.Response:
    task, form, _ = await open_task(browser), await browser.form(), browser.words
    message = {"intervention_type": "abort", "undo": "undo" in form}
    return await _send(browser, task, message, form, _("Aborted"))


async def _edit(
    browser: Browser, task: TaskHandle, editor: Editor | None, form: dict[str, str]
) -> web.Response:
    _, approves = browser.words, form["action"] == "save_and_approve"
    done = _("Changed and approved") if approves else _("Changed")
    if editor is None:
        return _closed(browser, task, done)
    if not (changes := editor.changes(form, _)):
        return browser.answer(_("Nothing was changed."), 422)
    message = {
        "intervention_type": "modify",
        "request_id": browser.query["id"],
        "target_step": editor.target,
        "new_params": changes,
        "decision": "approve" if approves else None,
    }
    return await _send(browser, task, message, form, done)


def _closed(browser: Browser, task: TaskHandle, done: str) -> web.Response:
    """Answer a form that can no longer be read, because its request and its schema are gone."""
    cards = browser.words.cards
    sent = task.state.verdicts.get((browser.caller.name, idempotency_key(browser.request) or ""))
    if sent and sent.applied:
        return browser.answer(cards.recorded.format(decision=done), done=True)
    return browser.answer(cards.refusals["no_open_request"], 409)


async def _send(
    browser: Browser, task: TaskHandle, message: JsonObject, form: dict[str, str], done: str
) -> web.Response:
    app, caller, cards = browser.app, browser.caller, browser.words.cards
    envelope = {"task_id": task.state.accepted.task_id, "comment": form.get("comment") or None}
    sender = app.access.sender(
        app.access.speaking_for(caller, None),
        "console",
        idempotency_key(browser.request),
        app.now(),
    )
    verdict = await intervene(
        app, caller.tenant, Intervention.read(encode(message | envelope)), sender
    )
    if verdict.applied:
        return browser.answer(cards.recorded.format(decision=done), done=True)
    return browser.answer(_why_not(browser, task, message, verdict), 409)


def _why_not(browser: Browser, task: TaskHandle, message: JsonObject, verdict: Verdict) -> str:
    cards, mask = browser.words.cards, Mask.of(task.state)
    mask.learn(message)  # A schema's complaint quotes the value.
    why = cards.refusals.get(verdict.reason or "") or mask.hide(verdict.detail)
    return cards.refused.format(why=why)


def _done(action: str, kind: str | None, _: Translator) -> str:
    if (action, kind) == ("retry", "unknown_outcome"):
        return _("Did not happen")
    return _("Skipped") if action == "skip" else _.cards.closings.get(action, "")


def _expected(task: TaskHandle) -> Expected:
    asked = task.state.request
    return Expected(result_schema(task.flow, task.state, asked) if asked else None)


def _hint(expected: Expected, _: Translator) -> str:
    return {
        "choice": _("Choose one"),
        "number": _("Type a number"),
        "boolean": _("Type yes or no"),
        "json": _("Type JSON"),
        "text": _("Type text"),
        "any": _("Type text, or a JSON object or list"),
    }[expected.kind]
