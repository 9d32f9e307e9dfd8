"""Puts journal events into words, for the command line, the console and the test kit.

mypy fails here if a type in `AnyEvent` has no case. Each phrase that is made with `_` also needs
a line in the console's `zh.toml`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias, assert_never

from handrail.core.fold import apply, replay
from handrail.core.model import events as ev
from handrail.core.model.state import Call, TaskState
from handrail.util.json import Json
from handrail.util.text import shorten
from handrail.util.time import Millis

# The command line, the console and the test kit each display a `Description` in their own way. They
# use its kind to label the line or to leave it out, and its tone to colour it. The kind `next` is a
# call that has not started yet. `read` and `write` are first attempts.
_KINDS_BY_TONE = {
    "flow": ("task", "step"),
    "model": ("model", "answer"),
    "tool": ("next", "read", "write", "retry", "result", "call"),
    "undo": ("undo",),
    "person": ("waiting", "person"),
    "good": ("approved", "success"),
    "bad": ("problem",),
}
_CallEvent: TypeAlias = (
    ev.CallPlanned
    | ev.CallResolved
    | ev.CallStarted
    | ev.CallOutcome
    | ev.CallReconciled
    | ev.CallAssumed
    | ev.CallSimulated
    | ev.CallReused
    | ev.CallAbandoned
    | ev.CallOverridden
)


class Phrase:
    """Holds an English template, which is also the key of its translation, and its parameters.

    Text from users, tools and models belongs in the parameters, and never in the template.
    """

    def __init__(self, template: str, /, **parameters: object) -> None:
        self.template, self.parameters = template, parameters

    def render(self, translations: Mapping[str, str]) -> str:
        """Returns the filled-in translation, or the English if there is no translation."""
        template = translations.get(self.template, self.template)
        parameters = {
            name: value.render(translations) if isinstance(value, Phrase) else value
            for name, value in self.parameters.items()
        }
        return template.format_map(parameters) if parameters else template

    def __str__(self) -> str:
        return self.render({})


_ = Phrase  # As in gettext. The test of the translations finds phrases by this name.


@dataclass(frozen=True)
class Description:
    """Says what an event means. Nothing in it is escaped, so code that displays it must do that."""

    kind: str
    title: Phrase
    text: str | None = None  # A reason, an error, or what somebody said.
    values: Json = None  # Arguments or input. A terminal shows them whole.
    result: Json = None  # Data that may be large, so it is always shortened for display.
    sources: Mapping[str, str] = field(default_factory=dict)  # Who set each field of `result`.
    notes: Sequence[Phrase | str] = ()  # Short remarks that qualify the title.
    statistics: Sequence[Phrase | str] = ()  # Times, tokens and the like, shown if there is room.
    details: Sequence["Description"] = ()  # Further lines, which have no details of their own.

    @property
    def tone(self) -> str:
        return next(tone for tone, kinds in _KINDS_BY_TONE.items() if self.kind in kinds)

    def as_line(self, to_json: Callable[[Json], str]) -> str:
        """Returns `title values result (notes): text` in English."""
        parts = [
            str(self.title),
            "" if self.values is None else to_json(self.values),
            "" if self.result is None else shorten(to_json(self.result)),
            f"({', '.join(map(str, self.notes))})" if self.notes else "",
        ]
        return " ".join(filter(None, parts)) + (f": {self.text}" if self.text else "")


def describe_journal(events: Sequence[ev.AnyEvent]) -> Iterator[Description | None]:
    """Yields the result of `describe` for each event of a journal, from the first."""
    task = replay(events[:1])
    for index, event in enumerate(events):
        task = apply(task, event) if index else task
        yield describe(event, task)


def describe(event: ev.AnyEvent, task: TaskState) -> Description | None:
    """Returns the description of an event, or None if the event is deliberately not shown.

    `task` is the state after the event. Nothing is masked here, so pass masked events.
    """
    if isinstance(event, _CallEvent):
        call = task.calls.get(event.call)
        return _call_event(event, call, task) if call else None
    match event:
        case ev.TaskAccepted():
            return _accepted(event)
        case ev.ReplyRequested():
            return Description("task", _("Submitted again"))
        case ev.StepFinished():
            title = _("{step} → {to}", step=event.step, to=event.to)
            updates = event.updates or None
            return Description("step", title, event.why, result=updates, sources=event.sources)
        case ev.Rewound():
            return Description("undo", _("{step} runs again", step=task.visit.step))
        case ev.Forked():
            return _forked(event, task)
        case ev.ForkMade():
            title = _("{who} forked this into {task}", who=event.by, task=event.task_id)
            return Description("person", title)
        case ev.Stopping(undo=True):
            return Description("undo", _("Stopping, with undo"), _reason(event.ending))
        case ev.Stopping():
            return Description("task", _("Stopping, without undo"), _reason(event.ending))
        case ev.TaskFinished():
            return _finished(event, task)

        case ev.ModelReplied():
            return _model_reply(event)
        case ev.ModelFailed():
            return Description("problem", _("The model failed"), event.error)
        case ev.Recalled():
            title = _("Earlier exchanges recalled: {n}", n=len(event.exchanges))
            return Description("model", title) if event.exchanges else None
        case ev.IntentFound():
            return Description("model", _("The input, as understood"), result=event.intent)
        case ev.Condensed():
            title = _("The first {n} turns were condensed to fit", n=event.briefed)
            return Description("model", title, event.summary)
        case ev.RepeatNoticed():
            return Description("problem", _("The model is told that this brought nothing new"))
        case ev.AgentStopped():
            title = _("A limit was reached, so the model is asked for its best answer")
            return Description("problem", title, event.why.detail)

        case ev.RequestOpened():
            return _request(event.request, event.request.tool or task.visit.step)
        case ev.RequestReminded():
            return Description("waiting", _("The request is about to expire"))
        case ev.CardSent():
            return _card(event)
        case ev.RequestExpired():
            title = _("Nobody answered in time, so: {action}", action=_(event.then))
            return Description("problem", title)
        case ev.RequestDecided():
            return _decision(event, task)
        case ev.Intervened():
            return _intervention(event)
        case ev.Modified():
            target = task.calls[event.call].tool if event.call else event.step
            title = _("{who} changed {target}", who=event.by, target=target)
            notes = [_("and approved it")] if event.approves else []
            return Description("person", title, values=event.params, notes=notes)
        case ev.SkipProposed():
            title = _("{who} voted for a skip, which needs more votes", who=event.by)
            return Description("person", title, result=event.result)
        case ev.SkipLapsed():
            title = _("{step} is not skipped after all", step=event.step)
            return Description("person", title, event.why)
        case ev.StepOverridden():
            title = _("{who} skipped {target}", who=event.by, target=event.step)
            return Description("person", title, result=event.result)
        case _:
            assert_never(event)


def who_decides(approvers: Sequence[str], required: int) -> Phrase | str:
    """Names who may approve, such as `alice or bob`, or `2 of alice, bob, carol`."""
    if required > 1:
        names = ", ".join(approvers) or _("the operators")
        return _("{n} of {names}", n=required, names=names)
    if len(approvers) > 1:
        return _("{others} or {last}", others=", ".join(approvers[:-1]), last=approvers[-1])
    return approvers[0] if approvers else _("any operator")


def _accepted(event: ev.TaskAccepted) -> Description:
    inputs = {name: event.state[name] for name in event.inputs}
    notes: list[Phrase | str] = [event.agent]
    if event.dry_run:
        notes.append(_("dry run"))
    if event.requester:
        notes.append(_("for {who}", who=event.requester))
    context = [
        Description("task", _("Context from {source}", source=fact.source), result=fact.data)
        for fact in event.context
    ]
    text, values = _text_or_values(inputs["input"] if inputs.keys() == {"input"} else inputs)
    return Description("task", _("Task accepted"), text, values, notes=notes, details=context)


def _forked(event: ev.Forked, task: TaskState) -> Description:
    at = _("step {step}", step=task.visit.step)
    if event.turn:
        at = _("turn {n}", n=event.turn + 1)
    title = _("{who} forked this from {task}, at {at}", who=event.by, task=event.parent, at=at)
    inherited = []
    for write in (task.calls[call_id] for call_id in task.inherited):
        effect = _("{tool} is still in effect", tool=write.tool)
        notes = [] if write.phase == "done" else [_("if it happened")]
        inherited.append(Description("person", effect, values=write.arguments, notes=notes))
    return Description("person", title, event.comment, details=inherited)


def _finished(event: ev.TaskFinished, task: TaskState) -> Description:
    ending, details = event.ending, []
    kind = "success" if ending.status == "succeeded" else "problem"
    already_shown = [turn.text for turn in task.loop.turns[-1:]]
    if ending.output not in (None, *already_shown):
        details.append(Description(kind, _("Output"), *_text_or_values(ending.output)))
    for effect in event.not_undone:
        title = _("{tool} was not undone", tool=effect.tool)
        details.append(Description("problem", title, effect.why, effect.arguments))
    title = _("Ended: {status}", status=_(ending.status))
    return Description(kind, title, _reason(ending), details=details)


def _model_reply(event: ev.ModelReplied) -> Description:
    lines, text = [], event.text or None
    if event.problem:
        title = _("The model's reply was unusable")
        lines.append(Description("problem", title, event.problem, result=text))
    elif not event.calls:
        lines.append(Description("answer", _("The model answers"), text))
    for call in event.calls:
        title = _("The model asks for {tool}", tool=call.tool)
        lines.append(Description("model", title, None if lines else text, call.arguments))
        if call.problem:
            title = _("{tool} cannot run", tool=call.tool)
            lines.append(Description("problem", title, call.problem))
    if event.fallback_for:
        title = _("{model} answered in place of {own}", model=event.model, own=event.fallback_for)
        lines.append(Description("problem", title))
    read, written = event.prompt_tokens, event.completion_tokens
    statistics: list[Phrase | str] = [event.model, duration(event.took)]
    if read or written:
        statistics.append(_("{read} + {written} tokens", read=read, written=written))
    if event.cost:
        statistics.append(_("cost {cost}", cost=number(event.cost)))
    return replace(lines[0], statistics=statistics, details=lines[1:])


def _call_event(event: _CallEvent, call: Call, task: TaskState) -> Description | None:
    companion = _("{role} of {tool}", role=_(call.role), tool=call.tool)
    tool = companion if call.of else call.tool
    match event:
        case ev.CallPlanned():
            if event.role not in ("tool", "undo"):
                return None  # Rules, guards and the like are shown by their outcomes.
            title = _("Next: {tool}", tool=tool)
            return Description("undo" if call.of else "next", title, values=call.arguments)
        case ev.CallResolved():
            return Description("next", _("{tool} will get", tool=tool), values=event.arguments)
        case ev.CallStarted():
            if call.role == "rule" and event.attempt == 1:
                return None
            first_attempt = "write" if event.key else "read"
            kind = "retry" if event.attempt > 1 else first_attempt
            title = _("{tool}, attempt {n}", tool=tool, n=event.attempt)
            return Description(kind, title, values=call.effective, notes=_idempotency_key(call))
        case ev.CallSucceeded():
            return _call_succeeded(event, call, tool, task)
        case ev.CallFailed():
            title = _("{tool} failed", tool=tool)
            return Description("problem", title, event.error, statistics=_time_taken(event, call))
        case ev.CallUnknown():
            title = _("{tool} may or may not have happened", tool=tool)
            return Description("problem", title, event.error, statistics=_time_taken(event, call))
        case ev.CallReconciled(happened=True):
            return Description("call", _("Reconcile found that {tool} happened", tool=tool))
        case ev.CallReconciled():
            return Description("call", _("Reconcile found that {tool} did not happen", tool=tool))
        case ev.CallAssumed():
            title = _("Going on without knowing whether {tool} happened", tool=tool)
            return Description("problem", title)
        case ev.CallSimulated():
            title = _("Dry run: {tool} was not run", tool=tool)
            notes = [_("it would need approval")] if event.needs_approval else []
            return Description("call", title, values=event.arguments, notes=notes)
        case ev.CallReused():
            title = _("{tool} was not run again; the model gets the first result", tool=tool)
            return Description("call", title)
        case ev.CallAbandoned():
            return Description("problem", _("{tool} was given up", tool=tool), event.error)
        case ev.CallOverridden():
            title = _("{who} skipped {target}", who=event.by, target=tool)
            return Description("person", title, result=event.result)
        case _:
            assert_never(event)


def _call_succeeded(
    event: ev.CallSucceeded, call: Call, tool: Phrase | str, task: TaskState
) -> Description | None:
    # A result that updates the state is shown when the step ends, together with its source.
    result = None if event.next else event.result
    statistics: list[Phrase | str] = [*_time_taken(event, call), *_idempotency_key(call)]
    kind, title = "result", _("{tool} returned", tool=tool)
    notes = [_("cached, {age} old", age=duration(event.stale_for))] if event.stale_for else []
    if event.result_lost:
        kind, title = "problem", _("{tool} was done, but its result is lost", tool=tool)
    elif call.role == "rule" and event.next:
        return None
    elif call.role == "tool" and result is None:
        title = _("{tool} succeeded", tool=tool)
    elif call.role == "undo":
        kind, title = "undo", _("{tool} was undone", tool=call.tool)
    elif call.role == "guard":
        kind, title = "call", _("The guard refuses {tool}", tool=call.tool)
        if result is True:
            title, result = _("The guard allows {tool}", tool=call.tool), None
        if call.of and task.calls[call.of].approved_by:
            notes.append(_("after the approval"))
    return Description(
        kind, title, event.result_lost, result=result, notes=notes, statistics=statistics
    )


def _request(request: ev.Request, subject: str) -> Description:
    if request.kind == "approval":
        who = who_decides(request.approvers, request.required)
        title = _("{tool} needs approval by {who}", tool=subject, who=who)
        return Description("waiting", title, request.text, request.arguments)
    title = {
        "question": _("Question from {subject}", subject=subject),
        "unknown_outcome": _("Unknown outcome of {subject}", subject=subject),
        "failure": _("Failure of {subject}", subject=subject),
    }[request.kind]
    return Description("waiting", title, request.text, notes=request.approvers)


def _card(event: ev.CardSent) -> Description:
    notes = [_("reminder")] if event.reminder else []
    title = _("A card was sent in {channel}", channel=event.channel)
    if event.problem is None:
        return Description("person", title, notes=notes)
    notes += [_("will be retried")] if event.will_retry else []
    title = _("A card in {channel} has not reached everyone", channel=event.channel)
    return Description("problem", title, event.problem, notes=notes)


def _decision(event: ev.RequestDecided, task: TaskState) -> Description:
    title = {
        "approve": _("{who} approved", who=event.by),
        "reject": _("{who} rejected", who=event.by),
        "escalate": _("{who} escalated", who=event.by),
        "happened": _("{who} said that it happened", who=event.by),
        "retry": _("{who} asked for a retry", who=event.by),
        "answer": _("{who} answered", who=event.by),
    }[event.decision]
    if task.is_denial(event):
        title = _("{who} said that it did not happen", who=event.by)
    kind = "approved" if event.decision == "approve" else "person"
    return Description(kind, title, event.comment, result=event.result)


def _intervention(event: ev.Intervened) -> Description | None:
    message = event.message
    is_confirm = message["intervention_type"] == "confirm"
    action = _(message["decision" if is_confirm else "intervention_type"])
    channel = _("over {channel}", channel=event.channel)
    if not event.applied:
        title = _("Refused: {what} from {who}", what=action, who=event.by)
        sent = {key: message[key] for key in ("new_params", "result", "comment") if key in message}
        notes = (channel, event.reason or "")
        return Description("problem", title, event.detail, result=sent or None, notes=notes)
    if is_confirm:
        return None  # The next event is the decision itself.
    title = _("{who} intervened: {what}", who=event.by, what=action)
    return Description("person", title, message.get("comment"), notes=[channel])


def _reason(ending: ev.Ending) -> str | None:
    return ending.error.detail if ending.error else ending.outcome


def _text_or_values(data: Json) -> tuple[str | None, Json]:
    return (data, None) if isinstance(data, str) else (None, data)


def _idempotency_key(call: Call) -> list[Phrase]:
    key = call.started.key if call.started else None
    return [_("idempotency key {key}", key=key[:8])] if key else []


def _time_taken(event: ev.CallOutcome, call: Call) -> list[str]:
    """Returns the attempt's duration if it is the latest, the only one whose start is known."""
    if call.started and call.started.attempt == event.attempt:
        return [duration(event.at - call.started.at)]
    return []


def duration(millis: Millis) -> str:
    """Formats a duration in its largest unit, such as `1.5 min`."""
    for unit, size in (("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000)):
        if millis >= size:
            return f"{round(millis / size, 1):g} {unit}"
    return f"{millis} ms"


def number(value: float) -> str:
    """Formats a number with up to four decimals, or with none from 1,000 upwards."""
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4f}".rstrip("0").rstrip(".")
