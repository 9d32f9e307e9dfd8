"""A journal in a few lines, for whoever must see why a test failed."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from handrail.core.fold import apply, replay
from handrail.core.model import events as ev
from handrail.core.model.state import TaskState
from handrail.util.json import Json, encode
from handrail.util.text import shorten


def tell(journal: Sequence[ev.AnyEvent]) -> str:
    task, lines = replay(journal[:1]), []
    for before, event in zip([journal[0], *journal], journal, strict=False):
        task = task if event is journal[0] else apply(task, event)
        if skipped := round((event.at - before.at) / 1000):
            lines.append(("clock", f"{timedelta(seconds=skipped)} later"))
        lines += _lines(event, task)
    return "\n".join(f"{label:7} {_one_line(text)}" for label, text in lines)


def _lines(event: ev.AnyEvent, task: TaskState) -> Iterator[tuple[str, str]]:
    call = task.calls.get(getattr(event, "call", None) or "")
    name = call.name if call else ""
    match event:
        case ev.TaskAccepted():
            given = {field: event.state[field] for field in event.inputs}
            yield "task", f"{event.agent} {_json(given.get('input', given))}"
        case ev.ModelReplied(calls=()):
            unusable = f", which is of no use: {event.problem}" if event.problem else ""
            yield "model", f"says {_json(event.text)}{unusable}"
        case ev.ModelReplied():
            for each in event.calls:
                yield "model", _joined(f"calls {each.tool} {_json(each.arguments)}", each.problem)
        case ev.ModelFailed():
            yield "model", f"failed: {event.error}"
        case ev.IntentFound():
            yield "model", f"understands {_json(event.intent)}"
        case ev.AgentStopped():
            yield "limit", event.why.detail
        case ev.CallStarted() if call and call.role != "rule":
            yield "write" if event.key else "read", f"{name} {_json(call.effective)}"
        case ev.CallSucceeded(result_lost=str()):
            yield "", f"{name} is done, but its result is lost: {event.result_lost}"
        case ev.CallSucceeded() if not event.next:
            yield "", f"returned {_json(event.result)}"
        case ev.CallFailed():
            yield "", f"{name} failed: {event.error}"
        case ev.CallUnknown():
            yield "", f"{name} may or may not have happened: {event.error}"
        case ev.CallReconciled():
            yield "", f"{name} {'happened' if event.happened else 'did not happen'}"
        case ev.CallAbandoned():
            yield "", f"{name} is given up: {event.error}"
        case ev.CallSimulated():
            yield "dry run", f"{name} {_json(event.arguments)}"
        case ev.CallReused():
            yield "", f"{name} has already run with these arguments, and is not run again"
        case ev.RequestOpened(request):
            about = f" of {request.tool}" if request.tool else ""
            yield "waiting", _joined(f"{request.kind}{about}", request.text)
        case ev.RequestExpired():
            yield "", f"nobody answered in time, so: {event.then}"
        case ev.Intervened(message=message):
            kind, details = message["intervention_type"], ("new_params", "result", "comment")
            did = message["decision"] if kind == "confirm" else kind
            words = (event.by, did, *(_json(message[key]) for key in details if key in message))
            yield (
                "person",
                _joined(
                    " ".join(words), event.detail if event.applied else f"refused, {event.detail}"
                ),
            )
        case ev.SkipLapsed():
            yield "", f"{event.step} is not skipped after all: {event.why}"
        case ev.StepFinished():
            sets = f", sets {_json(event.updates)}" if event.updates else ""
            yield "step", _joined(f"{event.step} -> {event.to}{sets}", event.why)
        case ev.TaskFinished(ending):
            yield (
                "end",
                _joined(ending.status, ending.error.detail if ending.error else ending.outcome),
            )
            for left in event.not_undone:
                yield "", f"{left.tool} was not undone: {left.why}"


def _json(value: Json) -> str:
    return shorten(encode(value).decode())


def _joined(what: str, why: str | None) -> str:
    return f"{what}: {why}" if why else what


def _one_line(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
