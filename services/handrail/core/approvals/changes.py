"""Writes the lines that tell an approver who has changed what in a task."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from handrail.core.masking import Mask
from handrail.core.model import events as ev
from handrail.core.model.state import Change, TaskState
from handrail.util.json import Json, JsonObject, encode
from handrail.util.text import shorten

_MAX_VALUE_CHARS = 200


def summary(task: TaskState) -> list[str]:
    """Returns a line for each change so far, then for each edit or skip of a step still ahead."""
    # A `modify` of the state also records a rerun, which needs no line of its own.
    edited_steps = {(c.by.name, c.subject) for c in task.changes if c.kind == "state"}
    mask = Mask.of(task)
    lines = (
        f"{change.by.name} {_describe(change, mask)}."
        for change in _merged(task.changes)
        if change.kind != "rerun" or (change.by.name, change.subject) not in edited_steps
    )
    return [*lines, *_describe_pending(task, mask)]


def votes_to_skip(task: TaskState, request: ev.Request) -> list[str]:
    """Returns a line for each vote to skip the call or step that a request is about."""
    return [
        f"{vote.by} has voted to skip this, perhaps because it was done by hand."
        for vote in task.skip_votes
        if vote.target in (request.call, task.visit.step)
    ]


def is_shown_in_full(change: Change) -> bool:
    """Returns True if `summary` shows the change's new values without shortening them."""
    return not any(_format(value).endswith("…") for value in change.after.values())


def _merged(changes: Iterable[Change]) -> Iterable[Change]:
    """Merges each person's changes to the same thing: 5 to 6 and then 6 to 7 become 5 to 7."""
    merged: dict[object, Change] = {}
    last_given: JsonObject = {}
    for change in changes:
        if change.kind == "state":
            # A rewind restores the original state and applies the edits again. So `before` may be
            # older than the last value that a person gave, and the same edit may appear twice.
            previous = {name: last_given[name] for name in change.after if name in last_given}
            last_given |= change.after
            if previous == change.after:
                continue
            change = replace(change, before=change.before | previous)
        key = change.by.name, change.kind, change.subject, *change.after
        first = merged.pop(key, change)
        merged[key] = replace(change, before=first.before)
    return merged.values()


def _describe_pending(task: TaskState, mask: Mask) -> Iterator[str]:
    """Yields a line for each skip or edit that takes effect when the task reaches its step."""
    for step, skip in task.skips.items():
        yield f"{skip.event.by} has asked to skip the later step {step}."
    for step, fields in task.pending_edits.items():
        for name in sorted(fields):
            edit = task.last_edit[name]
            value = mask.hide_as("arguments", {name: edit.params[name]})[name]
            yield f"{edit.by} has asked to set {name} to {_format(value)} at the later step {step}."


def _describe(change: Change, mask: Mask) -> str:
    """Returns the words that follow the person's name, such as "changed cents from 5 to 9"."""
    before = mask.hide_as("arguments", change.before)
    after = mask.hide_as("arguments", change.after)
    subject = change.subject
    values = ", ".join(map(_format, after.values()))
    match change.kind:
        case "state" | "call" if after:
            edits = (f"{n} from {_format(before[n])} to {_format(v)}" for n, v in after.items())
            where = f" in {subject}" if change.kind == "call" else ""
            return f"changed {', '.join(edits)}{where}"
        case "skip":
            updates = ", ".join(f"{name} to {_format(value)}" for name, value in after.items())
            return f"skipped {subject}" + (f" and set {updates}" if updates else "")
        case "lapsed_skip":
            return f"had skipped {subject}, perhaps to do it by hand; that skip no longer counts"
        case "answer":
            return f"answered {subject} with {values}"
        case "result":
            return f"said that {subject} happened, with the result {values}"
        case _:
            return f"had {subject} run again"


def _format(value: Json) -> str:
    """Returns the value as shortened JSON, so that a line break in it cannot forge a new line."""
    return shorten(encode(value).decode(), _MAX_VALUE_CHARS)
