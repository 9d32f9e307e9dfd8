"""What a journal says of each request that has a card."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from handrail.channels import Closing
from handrail.core.fold import apply, replay
from handrail.core.model import events as ev
from handrail.core.model.state import TaskState


@dataclass
class CardHistory:
    request: ev.Request
    task: TaskState  # As it was when the request was last open.
    reports: list[ev.CardSent] = field(default_factory=list)
    closing: Closing | None = None
    closed_at: int = 0

    @property
    def approved_by(self) -> tuple[str, ...]:
        return self.task.calls[self.request.call].approved_by if self.request.call else ()

    def receipt(self, reminder: bool) -> ev.CardSent | None:
        """The last word on the first card, or on the reminder."""
        return next((r for r in self.reports if r.reminder == reminder and not r.will_retry), None)


def histories(journal: Sequence[ev.AnyEvent], channel: str) -> list[CardHistory]:
    """Newest first."""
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
    match event:
        case ev.RequestDecided(decision="approve"):
            return Closing(how="approve", by=[*history.approved_by, event.by])
        case ev.RequestDecided(decision="retry") if history.request.kind == "unknown_outcome":
            return Closing(how="not_happened", by=[event.by])
        case ev.RequestDecided():
            return Closing(how=event.decision, by=[event.by])
        case ev.RequestExpired():
            return Closing(how="expired")
        # Not "approved" even if the edit was: the card shows the old arguments.
        case ev.Modified() | ev.CallOverridden() | ev.StepOverridden():
            return Closing(how="withdrawn", by=[event.by])
    return Closing(how="withdrawn")
