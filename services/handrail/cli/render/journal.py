"""Tells a journal in words, for `show`, `watch` and `demo`."""

from collections.abc import Collection, Iterator

import msgspec

from handrail.cli.render.screen import BAD, GOOD, MODEL, PERSON, QUIET, WORK, Row, Screen
from handrail.cli.render.text import plain, spelled
from handrail.cli.render.views import STATUS_COLOURS, who_decides
from handrail.core.fold import apply, replay
from handrail.core.model import events as ev
from handrail.core.model.state import TaskState
from handrail.util.json import Json, JsonObject
from handrail.util.text import shorten
from handrail.util.time import to_datetime

_DECIDED = {
    "approve": "approved",
    "reject": "rejected",
    "escalate": "escalated",
    "happened": "said that it happened",
    "retry": "asked for a retry",
    "answer": "answered",
}


def unnumbered(entry: JsonObject) -> ev.AnyEvent:
    """An event as the API gave it. Raises ValidationError if a later release wrote it."""
    stored = {name: value for name, value in entry.items() if name != "seq"}
    event: ev.AnyEvent = msgspec.convert(stored, ev.AnyEvent)
    return event


class Narrator:
    """Takes one task's events in order, from the first. Rows labelled as in `omit` are left out."""

    def __init__(self, screen: Screen, omit: Collection[str] = ()) -> None:
        self._screen, self._omit = screen, omit
        self._task: TaskState | None = None
        self.told = 0

    def tell(self, entry: JsonObject) -> None:
        self.told += 1
        try:
            event = unnumbered(entry)
        except msgspec.ValidationError:  # From a newer release.
            self._screen.rows([Row("event", spelled(entry))], to_datetime(entry.get("at", 0)))
            return
        self._task = task = apply(self._task, event) if self._task else replay([event])
        rows = (row for rows_of in _TOPICS for row in rows_of(event, task))
        self._screen.rows(
            (row for row in rows if row.label not in self._omit), to_datetime(event.at)
        )


def _progress(event: ev.AnyEvent, task: TaskState) -> Iterator[Row]:
    match event:
        case ev.TaskAccepted():
            given = {name: event.state[name] for name in event.inputs}
            shown = plain(given["input"] if given.keys() == {"input"} else given)
            yield Row("task", f"{event.agent}{' (dry run)' if event.dry_run else ''}: {shown}")
            for fact in event.context:
                yield Row("context", f"{_brief(fact.data)}  ({fact.source})")
        case ev.ReplyRequested():
            yield Row("task", "was submitted again", style=QUIET)
        case ev.Forked():
            where = f"turn {event.turn + 1}" if event.turn else f"step {task.visit.step}"
            text = f"{event.by} forked it from {event.parent}, at {where}{_because(event.comment)}"
            yield Row("fork", text, PERSON)
            for write in (task.calls[name] for name in task.inherited):
                outcome_in_doubt = "" if write.phase == "done" else ", if it happened"
                yield Row(
                    "stands", f"{write.tool} {spelled(write.arguments)}{outcome_in_doubt}", PERSON
                )
        case ev.ForkMade():
            yield Row("fork", f"{event.by} had its work go on as {event.task_id}", PERSON)
        case ev.StepFinished():
            yield Row("step", f"{event.step} → {event.to}{_because(event.why)}")
            for name, value in event.updates.items():
                yield Row("", f"{name} = {_brief(value)}  ({event.sources[name]})", style=QUIET)
        case ev.Rewound():
            yield Row("step", f"{task.visit.step} runs again")
        case ev.Stopping(ending):
            why = ending.error.detail if ending.error else ending.outcome
            yield Row("stopping", ("with undo" if event.undo else "without undo") + _because(why))
        case ev.TaskFinished(ending):
            colour = STATUS_COLOURS[ending.status]
            last_said = [t.text for t in task.loop.turns[-1:]]
            why = ending.error.detail if ending.error else ending.outcome
            yield Row("end", ending.status + _because(why), colour, colour)
            if ending.output not in (None, *last_said):
                yield Row("output", plain(ending.output), colour)
            for left in event.not_undone:
                yield Row("stands", f"{left.tool} {spelled(left.arguments)}: {left.why}", BAD)


def _model(event: ev.AnyEvent, task: TaskState) -> Iterator[Row]:
    if isinstance(event, ev.ModelReplied) and event.fallback_for:
        yield Row("fallback", f"{event.model} answered in place of {event.fallback_for}", BAD)
    match event:
        case ev.ModelFailed():
            yield Row("model", f"failed: {event.error}", BAD)
        case ev.Recalled(exchanges) if exchanges:
            yield Row(
                "context", f"{len(exchanges)} earlier exchanges of the conversation", style=QUIET
            )
        case ev.IntentFound():
            yield Row("intent", _brief(event.intent), MODEL)
        case ev.Condensed():
            yield Row(
                "context", f"the first {event.briefed} steps were condensed to fit", style=QUIET
            )
        case ev.RepeatNoticed():
            yield Row("model", "is told that this brought nothing new", BAD)
        case ev.AgentStopped(why):
            yield Row("limit", f"{why.detail}; it is asked for its best answer", BAD)
        case ev.ModelReplied(problem=str()):
            yield Row("model", f"gave an unusable reply: {event.problem}", BAD)
        case ev.ModelReplied(calls=()):
            yield Row("answer", event.text, MODEL, "bold")
        case ev.ModelReplied():
            if event.text:
                yield Row("model", event.text, MODEL)
            for call in event.calls:
                text = f"asks for {call.tool} {spelled(call.arguments)}{_because(call.problem)}"
                yield Row("model", text, BAD if call.problem else MODEL)


def _calls(event: ev.AnyEvent, task: TaskState) -> Iterator[Row]:
    if not (call := task.calls.get(getattr(event, "call", ""))):
        return
    name = call.name
    match event:
        case ev.CallPlanned(role="tool" | "undo"):
            yield Row("undo" if call.of else "call", f"{call.tool} {spelled(call.arguments)}", WORK)
        case ev.CallResolved():
            yield Row("call", f"{name} will get {spelled(event.arguments)}", WORK, QUIET)
        case ev.CallSucceeded(result_lost=str()):
            yield Row("result", f"{name}: done, but its result is lost: {event.result_lost}", BAD)
        case ev.CallStarted() if event.key or event.attempt > 1:
            key = f", idempotency key {event.key[:8]}" if event.key else ""
            label = "write" if event.attempt == 1 else "retry"
            yield Row(label, f"{name}, attempt {event.attempt}{key}", WORK)
        case ev.CallSucceeded() if call.role == "guard":
            verb = "allows" if event.result is True else "refuses"
            again = " after the approval" if call.of and task.calls[call.of].approved_by else ""
            yield Row("guard", f"{verb} {call.tool}{again}", WORK, QUIET)
        case ev.CallSucceeded() if call.role != "rule":
            # State updates are told when the step ends, with their source.
            result = "done" if event.next else _brief(event.result)
            age = f"  (cached, {event.stale_for // 1000} s old)" if event.stale_for else ""
            yield Row("result", f"{name}: {result}{age}", WORK, QUIET)
        case ev.CallFailed():
            yield Row("failed", f"{name}: {event.error}", BAD)
        case ev.CallUnknown():
            yield Row("unknown", f"{name} may or may not have happened: {event.error}", BAD)
        case ev.CallReconciled():
            yield Row(
                "settled", f"{name} {'happened' if event.happened else 'did not happen'}", WORK
            )
        case ev.CallAssumed():
            yield Row("unknown", f"going on without knowing whether {name} happened", BAD)
        case ev.CallSimulated():
            approval = ", and would need approval" if event.needs_approval else ""
            yield Row("dry run", f"{name} {spelled(event.arguments)} was not run{approval}", WORK)
        case ev.CallReused():
            yield Row("repeat", f"{name} was not run again; the model gets the first result", WORK)
        case ev.CallAbandoned():
            yield Row("given up", f"{name}: {event.error}", BAD)
        case ev.CallOverridden():
            yield Row("", f"{event.by} skipped {name}{_giving(event.result)}")


def _people(event: ev.AnyEvent, task: TaskState) -> Iterator[Row]:
    match event:
        case ev.RequestOpened(request) if request.kind == "approval":
            who = who_decides(request.approvers, request.required)
            text = f"{request.tool} {spelled(request.arguments)} needs approval by {who}"
            yield Row("waiting", "\n".join(filter(None, [text, request.text])), PERSON, "bold")
        case ev.RequestOpened(request):
            yield Row(
                "waiting", f"{request.kind.replace('_', ' ')}: {request.text}", PERSON, "bold"
            )
        case ev.RequestReminded():
            yield Row("waiting", "the request is about to expire", PERSON)
        case ev.CardSent():
            card = f"the {'reminder' if event.reminder else 'card'} in {event.channel}"
            if event.problem is None:
                yield Row("card", f"{card} was sent", PERSON, QUIET)
            else:
                how = "is delayed" if event.will_retry else "did not reach everyone"
                yield Row("card", f"{card} {how}: {event.problem}", BAD)
        case ev.RequestExpired():
            yield Row("expired", f"nobody answered in time, so: {event.then}", BAD)
        case ev.RequestDecided():
            said = "said that it did not happen" if task.is_denial(event) else None
            text = f"{event.by} {said or _DECIDED[event.decision]}{_giving(event.result)}"
            colour = GOOD if event.decision == "approve" else PERSON
            yield Row("person", text + _because(event.comment), colour)
        case ev.Intervened(message=message):
            kind = message["intervention_type"]
            what = message["decision"] if kind == "confirm" else kind
            sent = f"{what} from {event.by} over {event.channel}"
            if not event.applied:
                yield Row("refused", f"{sent}: {event.detail} ({event.reason})", BAD)
            elif kind != "confirm":  # Its decision is the next event.
                yield Row("person", sent + _because(message.get("comment")), PERSON)
        case ev.Modified():
            target = task.calls[event.call].tool if event.call else event.step
            approval = " and approved it" if event.approves else ""
            yield Row("", f"{event.by} set {spelled(event.params)} on {target}{approval}")
        case ev.SkipProposed():
            yield Row("", f"{event.by} voted to skip it{_giving(event.result)}; others must too")
        case ev.SkipLapsed():
            yield Row("step", f"{event.step} is not skipped after all: {event.why}", PERSON)
        case ev.StepOverridden():
            yield Row("", f"{event.by} skipped {event.step}{_giving(event.result)}")


_TOPICS = (_progress, _model, _calls, _people)


def _brief(value: Json) -> str:
    return shorten(spelled(value))


def _because(why: str | None) -> str:
    return f": {why}" if why else ""


def _giving(result: Json) -> str:
    return "" if result is None else f" with {_brief(result)}"
