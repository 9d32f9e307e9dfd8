"""Turns a task's journal into a case that replays the task."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import msgspec

from handrail.core.fold import apply, replay
from handrail.core.model import events as ev
from handrail.core.model.state import Call, TaskState
from handrail.testing.people import progress_marker
from handrail.testing.result import attempts, call_name, steps
from handrail.util.hashing import digest
from handrail.util.json import Json, JsonObject
from handrail.util.time import to_datetime

# Maps each field of an intervention that is recorded to its name in a file of cases.
_ACT_FIELDS = {
    "new_params": "params",
    "target_step": "step",
    "result": "result",
    "next_step": "next_step",
    "undo": "undo",
    "comment": "comment",
}


def case_of(events: Sequence[JsonObject], name: str | None = None) -> JsonObject:
    """Returns the case for a task. Raises ValueError if the task cannot be recorded.

    `events` are as the API gives them, so masked values stay masked in the case.
    """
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
            f"it is a fork, which has no input of its own; record {accepted.forked_from}"
        )
    is_agent = accepted.step == accepted.agent and accepted.inputs == ("input",)
    inputs = {field: accepted.state[field] for field in accepted.inputs}
    transitions = list(_with_prior_state(journal))
    case = {
        "name": name or accepted.task_id,
        "path": None if task.finished and not task.finished.ending.error else "bad",
        "agent": accepted.agent,
        "input": inputs["input"] if is_agent else inputs,
        "context": {fact.source: fact.data for fact in accepted.context},
        "history": [{"input": e.input, "output": e.output} for e in task.history or ()],
        "requester": accepted.requester,
        "tenant": None if accepted.tenant == "default" else accepted.tenant,
        "role": accepted.role,
        "task_id": accepted.task_id,
        "dry_run": accepted.dry_run,
        "now": f"{to_datetime(accepted.at):%FT%TZ}",
        "model": [reply for before, event in transitions if (reply := _reply(before, event))],
        "tools": _tools(task, journal),
        "people": [act for before, event in transitions if (act := _act(before, event))],
        "expect": _expect(task, journal, is_agent),
    }
    return {key: value for key, value in case.items() if value or key == "input"}


def _with_prior_state(journal: Sequence[ev.AnyEvent]) -> Iterator[tuple[TaskState, ev.AnyEvent]]:
    """Yields each event after the first, with the task's state just before the event."""
    task = replay(journal[:1])
    for event in journal[1:]:
        yield task, event
        task = apply(task, event)


def _reply(task: TaskState, event: ev.AnyEvent) -> JsonObject | None:
    """Returns the entry under `model` for an event, or None if it is not a reply that was used."""
    # A reply had no effect if an intervention moved the task on, or stopped it, before it came.
    if getattr(event, "turn", None) != task.next_turn or task.stop:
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
    """Returns the stubs that give each call the outcomes that it had, in order."""
    # An attempt has a second outcome if its worker reported late. The last outcome counts.
    last = {(e.call, e.attempt): e for e in journal if isinstance(e, ev.CallOutcome) and e.attempt}
    by_arguments: dict[tuple[str, str], list[tuple[Call, JsonObject]]] = {}
    for event in last.values():
        if (call := task.calls[event.call]).role != "rule":
            key = call_name(call.tool, call.role), digest(call.arguments)
            by_arguments.setdefault(key, []).append((call, _outcome(event)))
    tools: JsonObject = {}
    for (name, _), results in by_arguments.items():
        first_call, _ = results[0]
        when = {"when": first_call.arguments} if first_call.arguments else {}
        # Each run of equal outcomes becomes one stub. The last stub has no limit on its uses.
        runs = groupby(outcome for _, outcome in results)
        *earlier, (final, _) = [(outcome, len(list(run))) for outcome, run in runs]
        stubs = tools.setdefault(name, [])
        stubs += (when | {"times": count} | outcome for outcome, count in earlier)
        stubs.append(when | final)
    # Stubs with more arguments in `when` come first. A call gets the first stub that matches, and a
    # stub with fewer arguments would also match the calls that are meant for the others.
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
    """Returns the entry under `people` for an event, or None if the event needs none.

    The person's name is left out, so that the case still passes after the approvers change.
    """
    if isinstance(event, ev.RequestExpired):
        return "silence"
    if not (isinstance(event, ev.Intervened) and event.applied):
        return None
    message, kind = event.message, event.message["intervention_type"]
    act = {name: message[field] for field, name in _ACT_FIELDS.items() if field in message}
    if kind != "confirm" and message.get("decision"):
        act["approve"] = True
    if not task.request:
        act["during"] = progress_marker(task)
    do = message["decision"] if kind == "confirm" else kind
    return {"do": do} | act if act else do


def _expect(task: TaskState, journal: Sequence[ev.AnyEvent], is_agent: bool) -> JsonObject:
    ending = task.finished.ending if task.finished else None
    expect = {
        "status": ending.status if ending else "waiting",
        "error": ending and ending.error and ending.error.reason,
        "outcome": ending and ending.outcome,
        # An agent's output is not checked, because a real model words it differently each time.
        "output": ending.output if ending and not is_agent else None,
        "steps": None if is_agent else steps(journal),
        "writes": [_call(*call) for call in attempts(journal, writes=True)],
    }
    return {key: value for key, value in expect.items() if value is not None}


def _call(tool: str, arguments: JsonObject) -> Json:
    return {tool: arguments} if arguments else tool
