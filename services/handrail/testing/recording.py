"""Turns a task's journal into a case that does the same again."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import msgspec

from handrail.core.fold import apply, replay
from handrail.core.model import events as ev
from handrail.core.model.state import Call, TaskState
from handrail.testing.people import moment
from handrail.testing.result import attempts, name_of, steps
from handrail.util.hashing import digest
from handrail.util.json import Json, JsonObject
from handrail.util.time import to_datetime

_RENAMED = {"new_params": "params", "target_step": "step"}
_KEPT = ("new_params", "target_step", "result", "next_step", "undo", "comment")


def case_of(events: Sequence[JsonObject], name: str | None = None) -> JsonObject:
    """Takes events as the API gives them, so what is masked there stays so. Raises ValueError."""
    unnumbered = [{key: value for key, value in e.items() if key != "seq"} for e in events]
    try:
        journal = msgspec.convert(unnumbered, list[ev.AnyEvent])
    except msgspec.ValidationError as error:
        raise ValueError(f"this release cannot read its journal: {error}") from None
    task = replay(journal)
    accepted = task.accepted
    if not (task.finished or task.request):
        raise ValueError("it is still under way; record it once it has ended or needs a person")
    if accepted.forked_from:
        raise ValueError(
            f"it is a fork, which has no start of its own; record {accepted.forked_from}"
        )
    is_agent = accepted.step == accepted.agent and accepted.inputs == ("input",)
    given = {field: accepted.state[field] for field in accepted.inputs}
    moments = list(_moments(journal))
    case = {
        "name": name or accepted.task_id,
        "path": None if task.finished and not task.finished.ending.error else "bad",
        "agent": accepted.agent,
        "input": given["input"] if is_agent else given,
        "context": {fact.source: fact.data for fact in accepted.context},
        "history": [{"input": e.input, "output": e.output} for e in task.history or ()],
        "requester": accepted.requester,
        "tenant": None if accepted.tenant == "default" else accepted.tenant,
        "role": accepted.role,
        "task_id": accepted.task_id,
        "dry_run": accepted.dry_run,
        "now": f"{to_datetime(accepted.at):%FT%TZ}",
        "model": [reply for before, event in moments if (reply := _reply(before, event))],
        "tools": _tools(task, journal),
        "people": [act for before, event in moments if (act := _act(before, event))],
        "expect": _expect(task, journal, is_agent),
    }
    return {key: value for key, value in case.items() if value or key == "input"}


def _moments(journal: Sequence[ev.AnyEvent]) -> Iterator[tuple[TaskState, ev.AnyEvent]]:
    """Each event, with the state that it met."""
    task = replay(journal[:1])
    for event in journal[1:]:
        yield task, event
        task = apply(task, event)


def _reply(task: TaskState, event: ev.AnyEvent) -> JsonObject | None:
    if getattr(event, "turn", None) != task.next_turn or task.stop:  # A person overtook it.
        return None
    match event:
        case ev.ModelReplied(problem=str()):
            return {"garbled": event.text}
        case ev.ModelReplied(calls=()):
            return {"says": event.text}
        case ev.ModelReplied():
            return {"calls": [_call(call.tool, call.arguments) for call in event.calls]}
        case ev.IntentFound():
            return {"says": event.intent}
        case ev.ModelFailed(charged=True):
            return {"unavailable" if event.retryable else "fails": event.error}
    return None


def _tools(task: TaskState, journal: Sequence[ev.AnyEvent]) -> JsonObject:
    # Of an attempt's outcomes the last counts, which may have come late.
    last = {(e.call, e.attempt): e for e in journal if isinstance(e, ev.CallOutcome) and e.attempt}
    alike: dict[tuple[str, str], list[tuple[Call, JsonObject]]] = {}
    for event in last.values():
        if (call := task.calls[event.call]).role != "rule":
            key = name_of(call.tool, call.role), digest(call.arguments)
            alike.setdefault(key, []).append((call, _outcome(event)))
    tools: JsonObject = {}
    for (name, _), seen in alike.items():
        when = {"when": arguments} if (arguments := seen[0][0].arguments) else {}
        *earlier, (final, _) = [(o, len(list(run))) for o, run in groupby(o for _, o in seen)]
        stubs = [*(when | {"times": count} | outcome for outcome, count in earlier), when | final]
        tools.setdefault(name, []).extend(stubs)
    # A stub for fewer arguments also fits a call with more.
    return {n: sorted(each, key=lambda s: -len(s.get("when", ()))) for n, each in tools.items()}


def _outcome(event: ev.CallOutcome) -> JsonObject:
    match event:
        case ev.CallFailed():
            return {"unavailable" if event.retryable else "fails": event.error}
        case ev.CallUnknown():
            return {"still_running" if event.may_land_later else "no_reply": event.error}
    if event.next:
        return {"next": {k: v for k, v in msgspec.structs.asdict(event.next).items() if v}}
    return {"returns": event.result}


def _act(task: TaskState, event: ev.AnyEvent) -> Json:
    """Without the person's name, so that the case outlasts their time as an approver."""
    if isinstance(event, ev.RequestExpired):
        return "silence"
    if not (isinstance(event, ev.Intervened) and event.applied):
        return None
    message, kind = event.message, event.message["intervention_type"]
    act = {_RENAMED.get(key, key): message[key] for key in _KEPT if key in message}
    if kind != "confirm" and message.get("decision"):
        act["approve"] = True
    if not task.request:
        act["during"] = moment(task)
    do = message["decision"] if kind == "confirm" else kind
    return {"do": do} | act if act else do


def _expect(task: TaskState, journal: Sequence[ev.AnyEvent], is_agent: bool) -> JsonObject:
    ending = task.finished.ending if task.finished else None
    expect = {
        "status": ending.status if ending else "waiting",
        "error": ending and ending.error and ending.error.reason,
        "outcome": ending and ending.outcome,
        # A real model never words its answer the same way twice.
        "output": ending.output if ending and not is_agent else None,
        "steps": None if is_agent else steps(journal),
        "writes": [_call(*call) for call in attempts(journal, writes=True)],
    }
    return {key: value for key, value in expect.items() if value is not None}


def _call(tool: str, arguments: JsonObject) -> Json:
    return {tool: arguments} if arguments else tool
