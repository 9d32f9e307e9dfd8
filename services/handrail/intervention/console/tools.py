"""Serves the pages on which an admin adds or changes a declared tool."""

from aiohttp import web
from pydantic import ValidationError

from handrail.api.messages import Refusal
from handrail.intervention.admin.tool_editing import ToolEdit, ToolEditor
from handrail.intervention.console.browser import Browser
from handrail.intervention.console.links import link
from handrail.util.errors import describe_errors
from handrail.util.hashing import digest


async def tools(browser: Browser) -> web.Response:
    catalog = await ToolEditor(browser.app, browser.caller).catalog()
    return browser.page("tools", catalog=catalog, saved="saved" in browser.query)


async def tool(browser: Browser) -> web.Response:
    catalog = await ToolEditor(browser.app, browser.caller).catalog()
    name = browser.query.get("name")
    entry = next((entry for entry in catalog.tools if entry.name == name), None)
    if name and not entry:
        raise Refusal("not_found", browser.translator("There is no such tool."))
    return browser.page("tool", catalog=catalog, tool=entry)


async def change(browser: Browser) -> web.Response:
    """Handles a tool's form, which checks, saves or reverts a definition."""
    editor = ToolEditor(browser.app, browser.caller)
    form = await browser.form()
    _ = browser.translator
    action = form.get("action")
    try:
        edit = ToolEdit(
            name=form.get("name", "").strip(),
            definition=None if action == "revert" else form.get("definition", ""),
            agents=[key.removeprefix("agent:") for key in form if key.startswith("agent:")],
            revision=form.get("revision", ""),
        )
    except ValidationError as error:
        raise Refusal("invalid", "\n".join(describe_errors(error))) from None
    review = await editor.check(edit)
    # The digest ties a confirmation to exactly this edit and these warnings.
    review_digest = digest(edit.model_dump(), review.warnings)
    if action in ("save", "revert"):
        is_confirmed = form.get("confirm") == review_digest
        review = await editor.save(edit.model_copy(update={"confirm": is_confirmed}))
    if review.saved:
        return browser.answer(go=link("tools", saved=edit.name))
    if review.problems:
        return browser.answer(_bullet_list(_("This cannot be saved:"), review.problems), 422)
    if review.warnings:
        heading = _("It is valid, but needs your confirmation:")
        return browser.answer(_bullet_list(heading, review.warnings), 409, confirm=review_digest)
    return browser.answer(_("It is valid, and changes: {names}", names=", ".join(review.changed)))


def _bullet_list(heading: str, items: list[str]) -> str:
    return "\n• ".join([heading, *items])
