"""Lays out a task's view, its requests and its explanation as rows."""

import shlex
from collections.abc import Iterator
from datetime import datetime

from handrail.api.admin import Explanation
from handrail.api.describe import who_decides
from handrail.api.responses import RequestView, TaskView
from handrail.cli.render.screen import BAD, GOOD, PERSON, QUIET, Row, Screen
from handrail.cli.render.text import echo_json, plain, spelled

STATUS_COLOURS = {"succeeded": GOOD, "failed": BAD, "aborted": BAD, "waiting": PERSON}

# The command for each decision whose command is not just `<decision> <task id>`.
_COMMANDS = {
    "happened": "settle {} happened",
    "retry": "settle {} retry",
    "answer": "answer {} VALUE",
}


def print_view(view: TaskView, as_json: bool) -> None:
    if as_json:
        echo_json(view.model_dump(mode="json"))
    else:
        Screen().rows(task_rows(view))


def task_rows(view: TaskView) -> Iterator[Row]:
    """Yields a task's summary, and the commands that can decide each open request."""
    yield Row("task", f"{view.task_id}  ({view.agent}{', dry run' if view.dry_run else ''})")
    place = f" at {view.step}" if view.step != view.agent and not view.final else ""
    yield Row("status", view.status + place, style=STATUS_COLOURS.get(view.status, ""))
    if view.labels:
        yield Row("labels", ", ".join(f"{key}={value}" for key, value in view.labels.items()))
    if view.outcome:
        yield Row("outcome", view.outcome)
    if view.output is not None:
        yield Row("output", plain(view.output))
    if view.error:
        yield Row("error", f"{view.error.reason}: {view.error.detail}", BAD)
    for effect in view.not_undone:
        yield Row("in effect", f"{effect.tool} {spelled(effect.arguments)}: {effect.why}", BAD)
    if wait := view.waiting_for:
        until = f", until {moment(wait.until)}" if wait.until else ""
        yield Row("waits for", wait.reason + until)
    for request in view.requests:
        yield from request_rows(request)
        commands = [_COMMANDS.get(d, d + " {}") for d in request.decisions]
        if request.kind == "failure":
            commands.append("override {}")
        lines = (f"handrail {command.format(shlex.quote(view.task_id))}" for command in commands)
        yield Row("next", "\n".join(lines), QUIET)


def request_rows(request: RequestView) -> Iterator[Row]:
    """Yields a request's rows. The arguments are never cut, because a person consents to them."""
    yield Row("request", f"{request.request_id}  ({request.kind.replace('_', ' ')})", PERSON)
    if request.tool:
        yield Row("tool", f"{request.tool} {spelled(request.arguments)}", PERSON, "bold")
    if request.text:
        yield Row("text", request.text, PERSON)
    if request.approvers or request.required > 1:
        yield Row("approvers", str(who_decides(request.approvers, request.required)), PERSON)
    if request.approved_by:
        yield Row("approved", ", ".join(request.approved_by), PERSON)
    if request.expires_at:
        yield Row("expires", moment(request.expires_at), PERSON)
    if request.undelivered:
        yield Row("card", f"has not reached everyone: {request.undelivered}", BAD)


def explanation_rows(explanation: Explanation) -> Iterator[Row]:
    yield Row("task", explanation.task_id)
    yield Row("status", explanation.status, style=STATUS_COLOURS.get(explanation.status, ""))
    for reason in explanation.reasons:
        yield Row("why", reason.detail, PERSON, "bold")
        for label, when in (("since", reason.since), ("until", reason.until)):
            if when:
                yield Row(label, moment(when))
        yield Row("next", reason.remedy, QUIET)


def gist(view: TaskView) -> str:
    """Returns the most important fact about a task, for its line in a list."""
    for request in view.requests:
        return f"{request.kind.replace('_', ' ')}: {request.tool or request.text}"
    if view.waiting_for:
        return view.waiting_for.reason
    if view.error:
        return view.error.detail
    return view.outcome or ("" if view.output is None else plain(view.output))


def moment(when: datetime) -> str:
    """Formats a date and time in the local time zone."""
    return f"{when.astimezone():%F %T}"
