"""Reads from a journal what has happened to each request that has a card."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from handrail.channels import Closing
from handrail.core.fold import apply, replay
from handrail.core.model import events as ev
from handrail.core.model.state import TaskState


@dataclass
class CardHistory:
    """One request, the attempts to send its card, and how the request was closed."""

    request: ev.Request
    task: TaskState  # The task's last state in which the request was open.
    reports: list[ev.CardSent] = field(default_factory=list)
    closing: Closing | None = None
    closed_at: int = 0

    @property
    def approved_by(self) -> tuple[str, ...]:
        return self.task.calls[self.request.call].approved_by if self.request.call else ()

    def receipt(self, reminder: bool) -> ev.CardSent | None:
        """Returns the `CardSent` event of the last attempt to send the first card or the reminder.

        Returns None if there has been no attempt, or if another will follow.
        """
        return next((r for r in self.reports if r.reminder == reminder and not r.will_retry), None)


def histories(journal: Sequence[ev.AnyEvent], channel: str) -> list[CardHistory]:
    """Returns the history of each request that goes through `channel`, newest first."""
    found: dict[str, CardHistory] = {}
    task = replay(journal[:1])
    for event in journal[1:]:
        before, task = task.request, apply(task, event)
        if isinstance(event, ev.CardSent) and event.request_id in found:
            found[event.request_id].reports.append(event)
        if before and before is not task.request and (ended := found.get(before.id)):
            ended.closing, ended.closed_at = _closing(event, ended), event.at
        if task.request and task.request.via == channel:
            found.setdefault(task.request.id, CardHistory(task.request, task)).task = task
    return list(reversed(found.values()))


def _closing(event: ev.AnyEvent, history: CardHistory) -> Closing:
    """Returns what the card should say, given the event that closed its request."""
    match event:
        case ev.RequestDecided(decision="approve"):
            return Closing(how="approve", by=[*history.approved_by, event.by])
        case ev.RequestDecided(decision="retry") if history.request.kind == "unknown_outcome":
            return Closing(how="not_happened", by=[event.by])
        case ev.RequestDecided():
            return Closing(how=event.decision, by=[event.by])
        case ev.RequestExpired():
            return Closing(how="expired")
        # The card shows the old arguments, so it must not say "approved", even if the person
        # approved the new ones.
        case ev.Modified() | ev.CallOverridden() | ev.StepOverridden():
            return Closing(how="withdrawn", by=[event.by])
    return Closing(how="withdrawn")
