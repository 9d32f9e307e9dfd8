"""Defines the `expect` section of a case, and checks a task against it."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, PositiveInt

from handrail.sdk.fields import definition
from handrail.testing.result import Result
from handrail.testing.script import ScriptedCall
from handrail.util.json import Json, as_text, encode


def as_list(given: object) -> object:
    """Wraps a single value in a list, so that a file may leave out the brackets."""
    return given if isinstance(given, list) else [given]


def _parse_call(given: Any) -> ScriptedCall:
    if isinstance(given, str):
        return ScriptedCall(given, {})
    match list(given.items()) if isinstance(given, dict) else None:
        case [(tool, dict() | None as arguments)]:
            return ScriptedCall(tool, arguments or {})
    raise ValueError("a call is a tool's name, or `name: {argument: value}`")


Calls = Annotated[
    Sequence[Annotated[ScriptedCall, PlainValidator(_parse_call)]], BeforeValidator(as_list)
]
Phrases = Annotated[Sequence[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)]


@definition
class Expect:
    status: Literal["succeeded", "failed", "aborted", "waiting"] = "succeeded"
    error: str | None = None
    """The error's reason. An agent that stops with a partial answer passes only if this is set."""
    outcome: str | None = None
    output: Json = None
    mentions: Phrases = ()
    avoids: Phrases = ()
    calls: Calls = ()
    """Calls that must run in this order. Other calls may come between them."""
    writes: Calls | None = None
    """The complete list of the writes and undos that must be sent."""
    never: Calls = ()
    """Calls that must not even be asked for."""
    steps: Sequence[str] | None = None
    max_turns: PositiveInt | None = None

    def check(self, task: Result) -> Iterator[str]:
        """Yields a line for each expectation that the task does not meet."""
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
                expected, actual = (task.masked({name: value})[name] for value in (wanted, got))
                yield f"{name}: expected {_json(expected)}, got {_json(actual)}"
        text = as_text(task.raw_output or "").casefold()
        yield from (
            f"the output lacks {_json(p)}" for p in self.mentions if p.casefold() not in text
        )
        yield from (f"the output has {_json(p)}" for p in self.avoids if p.casefold() in text)
        if self.max_turns and task.turns > self.max_turns:
            yield f"it took {task.turns} turns, and may take {self.max_turns}"
        yield from self._check_calls(task)

    def _check_calls(self, task: Result) -> Iterator[str]:
        def describe(*calls: ScriptedCall) -> str:
            masked = ((c.tool, task.masked({"arguments": c.arguments})["arguments"]) for c in calls)
            return ", ".join(f"{t} {_json(given)}" if given else t for t, given in masked) or "none"

        remaining = iter(task.calls)  # Each search goes on from the previous match.
        for wanted in self.calls:
            if not any(call.matches(wanted) for call in remaining):
                ran = any(call.matches(wanted) for call in task.calls)
                yield f"{describe(wanted)} {'ran out of order' if ran else 'did not run'}"
                break
        sent = task.writes
        if self.writes is not None and not (
            len(sent) == len(self.writes) and all(map(ScriptedCall.matches, sent, self.writes))
        ):
            yield f"writes: expected {describe(*self.writes)}, got {describe(*sent)}"
        for call in (call for call in task.asked if any(map(call.matches, self.never))):
            yield f"{describe(call)} was asked for"


def _json(value: Json) -> str:
    return encode(value).decode()
