"""Serves the pages of open requests, and turns their forms into interventions.

Every form names the request that it showed, so that it can never decide a newer request.
"""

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
from handrail.store import OPEN_REQUESTS_INDEX
from handrail.util.json import JsonObject, encode

_ACTIONS_WITH_RESULT = ("answer", "happened", "retry", "skip")


async def inbox(browser: Browser) -> web.Response:
    page = await page_of(browser, TaskFilter(needs_person=True), 25)
    (count,) = await browser.app.store.fleet.index_sizes(
        browser.caller.tenant, [OPEN_REQUESTS_INDEX]
    )
    return browser.page("inbox", page=page, count=count)


async def request(browser: Browser) -> web.Response:
    task = await open_task(browser)
    open_request = task.state.request
    wanted_id = browser.query.get("id")
    if open_request and not wanted_id:
        # Name the request in the URL, so that a reload cannot show a different request.
        address = link("request", task=browser.query["task"], id=open_request.id)
        return web.Response(status=303, headers={"Location": address})
    # If the named request has closed, the page says so. It never shows a newer one in its place.
    is_open = open_request is not None and open_request.id == wanted_id
    expected = _expected(task)
    return browser.page(
        "request",
        expected=expected,
        hint=_hint(expected, browser.translator),
        task=view(task.state, "waiting"),
        is_open=is_open,
        buttons=open_request.buttons if open_request else {},
        fields=Editor(task.flow, task.state).fields if is_open else [],
    )


async def decide(browser: Browser) -> web.Response:
    """Handles a request's form: a decision, an answer, a skip or an edit of the arguments."""
    task = await open_task(browser)
    form = await browser.form()
    _ = browser.translator
    if not (request_id := browser.query.get("id")):
        raise Refusal("invalid", "id: the request's id is required")
    open_request = task.state.request
    action = form.get("action", "")
    is_open = open_request is not None and open_request.id == request_id
    editor = Editor(task.flow, task.state) if is_open else None
    if action in ("save", "save_and_approve"):
        return await _edit(browser, task, editor, form)
    if action in ("approve", "retry") and editor and editor.changes(form, _):
        return browser.answer(_("You have changed the arguments. Save that, or undo it."), 422)
    typed = form.get("result", "").strip() if action in _ACTIONS_WITH_RESULT else ""
    if action == "answer" and not typed:
        return browser.answer(_("The answer is empty."), 422)
    if typed and editor is None:
        return _respond_to_closed(browser, task, _action_label(action, None, _))
    expected = _expected(task)
    try:
        message = {"request_id": request_id, "result": expected.read(typed) if typed else None}
    except ValueError as error:
        detail = _("{hint}. This does not fit: {error}", hint=_hint(expected, _), error=error)
        return browser.answer(detail, 422)
    if action == "skip":
        message |= {"intervention_type": "override"}
    else:
        message |= {"intervention_type": "confirm", "decision": action}
    action_label = _action_label(action, open_request.kind if open_request else None, _)
    return await _send(browser, task, message, form, action_label)


async def abort(browser: Browser) -> web.Response:
    task = await open_task(browser)
    form = await browser.form()
    _ = browser.translator
    message = {"intervention_type": "abort", "undo": "undo" in form}
    return await _send(browser, task, message, form, _("Aborted"))


async def _edit(
    browser: Browser, task: TaskHandle, editor: Editor | None, form: dict[str, str]
) -> web.Response:
    """Sends the changed arguments as a modify. `editor` is None if the request has closed."""
    _ = browser.translator
    approves = form["action"] == "save_and_approve"
    action_label = _("Changed and approved") if approves else _("Changed")
    if editor is None:
        return _respond_to_closed(browser, task, action_label)
    if not (changes := editor.changes(form, _)):
        return browser.answer(_("Nothing was changed."), 422)
    message = {
        "intervention_type": "modify",
        "request_id": browser.query["id"],
        "target_step": editor.target,
        "new_params": changes,
        "decision": "approve" if approves else None,
    }
    return await _send(browser, task, message, form, action_label)


def _respond_to_closed(browser: Browser, task: TaskHandle, action_label: str) -> web.Response:
    """Responds to a form whose request has closed.

    The form's fields cannot be parsed without the request, so no intervention is sent. If the same
    form was sent and applied before, the response reports success again.
    """
    cards = browser.translator.cards
    sent = task.state.verdicts.get((browser.caller.name, idempotency_key(browser.request) or ""))
    if sent and sent.applied:
        return browser.answer(cards.recorded.format(decision=action_label), done=True)
    return browser.answer(cards.refusals["no_open_request"], 409)


async def _send(
    browser: Browser, task: TaskHandle, message: JsonObject, form: dict[str, str], action_label: str
) -> web.Response:
    """Sends the intervention and responds with its verdict."""
    app, caller = browser.app, browser.caller
    cards = browser.translator.cards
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
        return browser.answer(cards.recorded.format(decision=action_label), done=True)
    return browser.answer(_refusal_text(browser, task, message, verdict), 409)


def _refusal_text(browser: Browser, task: TaskHandle, message: JsonObject, verdict: Verdict) -> str:
    cards = browser.translator.cards
    mask = Mask.of(task.state)
    mask.learn(message)  # A validation error may quote a sensitive value from the message.
    reason = cards.refusals.get(verdict.reason or "") or mask.hide(verdict.detail)
    return cards.refused.format(why=reason)


def _action_label(action: str, kind: str | None, _: Translator) -> str:
    """Returns the words that confirm an action, such as "Approved"."""
    if (action, kind) == ("retry", "unknown_outcome"):
        return _("Did not happen")
    return _("Skipped") if action == "skip" else _.cards.closings.get(action, "")


def _expected(task: TaskHandle) -> Expected:
    open_request = task.state.request
    return Expected(result_schema(task.flow, task.state, open_request) if open_request else None)


def _hint(expected: Expected, _: Translator) -> str:
    return {
        "choice": _("Choose one"),
        "number": _("Type a number"),
        "boolean": _("Type yes or no"),
        "json": _("Type JSON"),
        "text": _("Type text"),
        "any": _("Type text, or a JSON object or list"),
    }[expected.kind]
