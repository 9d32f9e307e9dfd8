"""Tells an approver who has changed what."""

from collections.abc import Iterator

from msgspec.structs import replace

from handrail.core.masking import Mask
from handrail.core.model import events as ev
from handrail.core.model.state import Change, TaskState
from handrail.util.json import Json, JsonObject, encode
from handrail.util.text import shorten

_LONGEST_VALUE = 200


def summary(task: TaskState) -> list[str]:
    """Return a line for each change. Only a person's last change to one thing is listed."""
    latest: dict[object, Change] = {}
    values: JsonObject = {}
    for change in task.changes:
        if change.kind == "state":  # A rewind has put back the value from before any change.
            earlier = {name: values[name] for name in change.after if name in values}
            values |= change.after
            if earlier == change.after:
                continue
            change = replace(change, before=change.before | earlier)
        key = change.by.name, change.kind, change.subject, *change.after
        first = latest.pop(key, change)
        latest[key] = replace(change, before=first.before)
    edited = {(c.by.name, c.subject) for c in task.changes if c.kind == "state"}
    mask = Mask.of(task)
    made = (
        f"{change.by.name} {_words(change, mask)}."
        for change in latest.values()
        if change.kind != "rerun" or (change.by.name, change.subject) not in edited
    )
    return [*made, *_ahead(task, mask)]


def votes_to_skip(task: TaskState, request: ev.Request) -> list[str]:
    """Return a line for each vote to skip what a request is about."""
    return [
        f"{vote.by} has voted to skip this, perhaps because it was done by hand."
        for vote in task.skip_votes
        if vote.target in (request.call, task.visit.step)
    ]


def is_legible(change: Change) -> bool:
    """Say whether `summary` shows the whole of a change."""
    return not any(_shown(value).endswith("…") for value in change.after.values())


def _ahead(task: TaskState, mask: Mask) -> Iterator[str]:
    for step, skip in task.skips.items():
        yield f"{skip.event.by} has asked to skip the later step {step}."
    for step, fields in task.pending_edits.items():
        for name in sorted(fields):
            edit = task.last_edit[name]
            value = mask.hide_as("arguments", {name: edit.params[name]})[name]
            yield f"{edit.by} has asked to set {name} to {_shown(value)} at the later step {step}."


def _words(change: Change, mask: Mask) -> str:
    before, after = (mask.hide_as("arguments", v) for v in (change.before, change.after))
    subject, given = change.subject, ", ".join(map(_shown, after.values()))
    match change.kind:
        case "state" | "call" if after:
            edits = (f"{n} from {_shown(before[n])} to {_shown(v)}" for n, v in after.items())
            return f"changed {', '.join(edits)}" + (f" in {subject}" * (change.kind == "call"))
        case "skip":
            sets = ", ".join(f"{name} to {_shown(value)}" for name, value in after.items())
            return f"skipped {subject}" + (f" and set {sets}" if sets else "")
        case "lapsed_skip":
            return f"had skipped {subject}, perhaps to do it by hand; that skip no longer counts"
        case "answer":
            return f"answered {subject} with {given}"
        case "result":
            return f"said that {subject} happened, with the result {given}"
        case _:
            return f"had {subject} run again"


def _shown(value: Json) -> str:
    """As JSON, so that a value cannot pass for another line."""
    return shorten(encode(value).decode(), _LONGEST_VALUE)
