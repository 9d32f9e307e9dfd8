"""What a case expects of its task."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, PositiveInt

from handrail.sdk.fields import definition
from handrail.testing.result import Result
from handrail.testing.script import ScriptedCall
from handrail.util.json import Json, as_text, encode


def listed(given: object) -> object:
    """One thing may stand for a list of one."""
    return given if isinstance(given, list) else [given]


def _call(given: Any) -> ScriptedCall:
    if isinstance(given, str):
        return ScriptedCall(given, {})
    match list(given.items()) if isinstance(given, dict) else None:
        case [(tool, dict() | None as arguments)]:
            return ScriptedCall(tool, arguments or {})
    raise ValueError("a call is a tool's name, or `name: {argument: value}`")


Calls = Annotated[Sequence[Annotated[ScriptedCall, PlainValidator(_call)]], BeforeValidator(listed)]
Phrases = Annotated[Sequence[Annotated[str, Field(min_length=1)]], BeforeValidator(listed)]


@definition
class Expect:
    status: Literal["succeeded", "failed", "aborted", "waiting"] = "succeeded"
    error: str | None = None
    """Its reason. Without it, an agent that stops early with a partial answer does not pass."""
    outcome: str | None = None
    output: Json = None
    mentions: Phrases = ()
    avoids: Phrases = ()
    calls: Calls = ()
    """These run in this order. Others may come between."""
    writes: Calls | None = None
    """Exactly these writes and undos are sent."""
    never: Calls = ()
    """These are not even asked for."""
    steps: Sequence[str] | None = None
    max_turns: PositiveInt | None = None

    def faults(self, task: Result) -> Iterator[str]:
        reason = task.error.reason if task.error else None
        if task.partial and not self.error:
            yield f"the agent stopped early: {reason}"
        for name, wanted, got in (
            ("status", self.status, task.status),
            ("error", self.error, reason),
            ("outcome", self.outcome, task.outcome),
            ("output", self.output, task.raw_output),
            ("steps", self.steps, task.steps),
        ):
            if wanted not in (None, got):
                shown = task.masked({name: wanted})[name], task.masked({name: got})[name]
                yield f"{name}: expected {_json(shown[0])}, got {_json(shown[1])}"
        text = as_text(task.raw_output or "").casefold()
        yield from (
            f"the output lacks {_json(p)}" for p in self.mentions if p.casefold() not in text
        )
        yield from (f"the output has {_json(p)}" for p in self.avoids if p.casefold() in text)
        if self.max_turns and task.turns > self.max_turns:
            yield f"it took {task.turns} turns, and may take {self.max_turns}"
        yield from self._call_faults(task)

    def _call_faults(self, task: Result) -> Iterator[str]:
        def shown(*calls: ScriptedCall) -> str:
            hidden = ((c.tool, task.masked({"arguments": c.arguments})["arguments"]) for c in calls)
            return ", ".join(f"{t} {_json(given)}" if given else t for t, given in hidden) or "none"

        remaining = iter(task.calls)
        for wanted in self.calls:
            if not any(call.fits(wanted) for call in remaining):
                ran = any(call.fits(wanted) for call in task.calls)
                yield f"{shown(wanted)} {'ran out of order' if ran else 'did not run'}"
                break
        sent = task.writes
        if self.writes is not None and not (
            len(sent) == len(self.writes) and all(map(ScriptedCall.fits, sent, self.writes))
        ):
            yield f"writes: expected {shown(*self.writes)}, got {shown(*sent)}"
        for call in (call for call in task.asked if any(map(call.fits, self.never))):
            yield f"{shown(call)} was asked for"


def _json(value: Json) -> str:
    return encode(value).decode()
