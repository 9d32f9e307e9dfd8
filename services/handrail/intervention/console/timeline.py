"""Tells a journal in the reader's language, one entry to an event."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from handrail.core.fold import apply, replay
from handrail.core.model import events as ev
from handrail.core.model.state import TaskState
from handrail.intervention.console.i18n import Translator, duration, number
from handrail.util.json import Json, JsonObject


@dataclass(frozen=True)
class Entry:
    tone: Literal["flow", "model", "tool", "person", "undo", "good", "bad"]
    title: str
    text: str | None = None  # Why, or what was said.
    named: JsonObject = field(default_factory=dict)
    facts: Sequence[str | None] = ()


def tell(
    events: Sequence[ev.AnyEvent], start: int, _: Translator
) -> Iterator[tuple[int, ev.AnyEvent, Entry]]:
    """From the event at `start`. The events are masked already."""
    task = replay(events[:1])
    for index, event in enumerate(events):
        task = apply(task, event) if index else task
        if index >= start:
            told = (topic(event, task, _) for topic in (_progress, _model, _calls, _people))
            if entry := next(filter(None, told), None):
                yield index, event, entry


def _progress(event: ev.AnyEvent, task: TaskState, _: Translator) -> Entry | None:
    match event:
        case ev.TaskAccepted():
            given = {name: event.state[name] for name in event.inputs}
            given |= {fact.source: fact.data for fact in event.context}
            return Entry("flow", _("Task accepted"), named=given, facts=[event.requester])
        case ev.ReplyRequested():
            return Entry("flow", _("Submitted again"))
        case ev.StepFinished():
            sources = list(dict.fromkeys(event.sources.values()))
            return Entry("flow", f"{event.step} → {event.to}", event.why, event.updates, sources)
        case ev.Forked():
            title = _("{who} forked this from {task}", who=event.by, task=event.parent)
            return Entry("person", title, event.comment)
        case ev.ForkMade():
            title = _("{who} forked this into {task}", who=event.by, task=event.task_id)
            return Entry("person", title)
        case ev.Rewound():
            return Entry("undo", _("{step} runs again", step=task.visit.step))
        case ev.Stopping(ending):
            why = ending.error.detail if ending.error else ending.outcome
            return Entry("undo", _("Stopping, with undo") if event.undo else _("Stopping"), why)
        case ev.TaskFinished(ending):
            why = ending.error.detail if ending.error else ending.outcome
            title = _("Ended: {status}", status=_(ending.status))
            return Entry("good" if ending.status == "succeeded" else "bad", title, why)
    return None


def _model(event: ev.AnyEvent, task: TaskState, _: Translator) -> Entry | None:
    match event:
        case ev.ModelFailed():
            return Entry("bad", _("The model failed"), event.error)
        case ev.Recalled(exchanges) if exchanges:
            return Entry("model", _("Earlier exchanges recalled: {n}", n=len(exchanges)))
        case ev.IntentFound():
            return Entry("model", _("The request, as understood"), named=_named(event.intent))
        case ev.Condensed():
            return Entry("model", _("Steps condensed to fit: {n}", n=event.briefed), event.summary)
        case ev.RepeatNoticed():
            return Entry("bad", _("The model is told that this brought nothing new"))
        case ev.AgentStopped(why):
            return Entry("bad", _("A limit was reached"), why.detail)
        case ev.ModelReplied():
            return _reply(event, _)
    return None


def _reply(event: ev.ModelReplied, _: Translator) -> Entry:
    read, written = event.prompt_tokens, event.completion_tokens
    tokens = _("{read} + {written} tokens", read=read, written=written) if read + written else None
    cost = _("cost {cost}", cost=number(event.cost)) if event.cost else None
    stand_in = event.fallback_for and _("in place of {model}", model=event.fallback_for)
    facts = [event.model, stand_in, tokens, duration(event.took), cost]
    if event.problem:
        return Entry("bad", _("The model's reply was of no use"), event.problem, facts=facts)
    if not event.calls:
        return Entry("model", _("The model answers"), event.text, facts=facts)
    problems = [call.problem for call in event.calls if call.problem]
    several = {f"{n}. {call.tool}": call.arguments for n, call in enumerate(event.calls, 1)}
    return Entry(
        "bad" if problems else "model",
        _("The model asks for {tool}", tool=", ".join(call.tool for call in event.calls)),
        "\n".join(filter(None, [event.text, *problems])),
        several if len(several) > 1 else event.calls[0].arguments,
        facts,
    )


def _calls(event: ev.AnyEvent, task: TaskState, _: Translator) -> Entry | None:
    if not (call := task.calls.get(getattr(event, "call", None) or "")):
        return None
    name = _("{role} of {tool}", role=_(call.role), tool=call.tool) if call.of else call.tool
    is_timed = call.started and call.started.attempt == getattr(event, "attempt", None)
    took = duration(event.at - call.started.at) if call.started and is_timed else None
    match event:
        case ev.CallPlanned(role="tool"):
            return Entry("tool", _("Next: {tool}", tool=name), named=call.arguments)
        case ev.CallResolved():
            return Entry("tool", _("{tool} will get", tool=name), named=event.arguments)
        case ev.CallSucceeded(result_lost=str()):
            title = _("{tool} was done, but its result is lost", tool=name)
            return Entry("bad", title, event.result_lost, facts=[took])
        case ev.CallStarted() if event.attempt > 1:
            return Entry("tool", _("{tool}, attempt {n}", tool=name, n=event.attempt))
        case ev.CallSucceeded() if call.role == "undo":
            title = _("{tool} was undone", tool=call.tool)
            return Entry("undo", title, named=call.arguments, facts=[took])
        case ev.CallSucceeded() if call.role != "rule":
            # State updates are told when the step ends, with their source.
            result = {} if event.next else _named(event.result)
            age = event.stale_for and _("cached, {age} old", age=duration(event.stale_for))
            key = call.started.key if call.started else None
            key = key and _("key {key}", key=key[:8])
            title = _("{tool} returned", tool=name)
            return Entry("tool", title, named=result, facts=[took, age or None, key])
        case ev.CallFailed():
            return Entry("bad", _("{tool} failed", tool=name), event.error, facts=[took])
        case ev.CallUnknown():
            title = _("{tool} may or may not have happened", tool=name)
            return Entry("bad", title, event.error, facts=[took])
        case ev.CallReconciled(happened=True):
            return Entry("tool", _("Its records show that {tool} happened", tool=name))
        case ev.CallReconciled():
            return Entry("tool", _("Its records show that {tool} did not happen", tool=name))
        case ev.CallAssumed():
            return Entry("bad", _("Going on without knowing whether {tool} happened", tool=name))
        case ev.CallSimulated():
            return Entry("tool", _("Dry run: {tool} was not run", tool=name), None, event.arguments)
        case ev.CallReused():
            return Entry("tool", _("{tool} was not repeated; its earlier result stands", tool=name))
        case ev.CallAbandoned():
            return Entry("bad", _("{tool} was given up", tool=name), event.error)
        case ev.CallOverridden():
            return _skipped(event, name, _)
    return None


def _people(event: ev.AnyEvent, task: TaskState, _: Translator) -> Entry | None:
    match event:
        case ev.RequestOpened(request):
            title = f"{_.cards.headings[request.kind]}: {request.tool or task.visit.step}"
            return Entry("person", title, request.text, facts=request.approvers)
        case ev.RequestReminded():
            return Entry("person", _("The request is about to expire"))
        case ev.CardSent(problem=None):
            return Entry("person", _("A card was sent in {channel}", channel=event.channel))
        case ev.CardSent():
            title = _("A card in {channel} has not reached everyone", channel=event.channel)
            return Entry("bad", title, event.problem)
        case ev.RequestExpired():
            return Entry("bad", _("Nobody answered in time"), facts=[event.then])
        case ev.RequestDecided() if task.is_denial(event):
            title = _("{who} said that it did not happen", who=event.by)
            return Entry("person", title, event.comment)
        case ev.RequestDecided():
            title = _.cards.closed_by.format(how=_.cards.closings[event.decision], who=event.by)
            is_yes = event.decision == "approve"
            return Entry("good" if is_yes else "person", title, event.comment, _named(event.result))
        case ev.Intervened(message=message):
            kind = message["intervention_type"]
            what = message["decision"] if kind == "confirm" else kind
            if not event.applied:
                title = _("Refused: {what} from {who}", what=_(what), who=event.by)
                return Entry("bad", title, event.detail, facts=[event.channel, event.reason])
            if kind != "confirm":  # Its decision is the next event.
                title = _("{who} intervened: {what}", who=event.by, what=_(what))
                return Entry("person", title, message.get("comment"), facts=[event.channel])
        case ev.Modified():
            target = task.calls[event.call].tool if event.call else event.step
            title = _("{who} changed {target}", who=event.by, target=target)
            approved = _.cards.closings["approve"] if event.approves else None
            return Entry("person", title, named=event.params, facts=[approved])
        case ev.SkipProposed():
            title = _("{who} voted for a skip, which needs more votes", who=event.by)
            return Entry("person", title, named=_named(event.result))
        case ev.SkipLapsed():
            return Entry("person", _("{step} is not skipped after all", step=event.step), event.why)
        case ev.StepOverridden():
            return _skipped(event, event.step, _)
    return None


def _skipped(event: ev.CallOverridden | ev.StepOverridden, target: str, _: Translator) -> Entry:
    title = _("{who} skipped {target}", who=event.by, target=target)
    return Entry("person", title, named=_named(event.result))


def _named(value: Json) -> JsonObject:
    return value if isinstance(value, dict) else {} if value is None else {"": value}
