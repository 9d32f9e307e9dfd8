"""The words in which a test says what the model and the tools do."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from handrail.sdk.routing import as_json
from handrail.util.json import Json, JsonObject


class ScriptError(AssertionError):
    """The task did not go as the test said that it would."""


class ScriptedCall(NamedTuple):
    tool: str
    """A companion is `tool.undo`, `tool.guard` or `tool.reconcile`."""
    arguments: JsonObject

    def __repr__(self) -> str:
        return repr(tuple(self))

    def fits(self, pattern: "ScriptedCall") -> bool:
        """Arguments that the pattern leaves out may be anything."""
        return self.tool == pattern.tool and includes(self.arguments, pattern.arguments)


@dataclass(frozen=True)
class Says:
    answer: Json
    garbled: bool = False


@dataclass(frozen=True)
class Trouble:
    kind: Literal["fails", "unavailable", "no_reply", "still_running"]
    message: str


@dataclass(frozen=True)
class Stub:
    outcome: object
    when: JsonObject = field(default_factory=dict)
    times: int | None = None  # None: any number.


@dataclass(frozen=True)
class Stubs:
    """A call gets the first that fits its arguments and is not used up."""

    each: tuple[Stub, ...]


def includes(whole: JsonObject, part: JsonObject) -> bool:
    return all(name in whole and whole[name] == value for name, value in part.items())


def calls(tool: str, /, **arguments: object) -> ScriptedCall:
    """The model calls a tool. A list of these is one reply with several calls."""
    return ScriptedCall(tool, as_json(arguments))


def says(answer: object) -> Says:
    """The model gives its final answer, or its intent: text, or a value of its output type."""
    return Says(as_json(answer))


def garbled(text: str = "") -> Says:
    """The model's reply is cut off, and of no use."""
    return Says(text, garbled=True)


def fails(message: str = "it failed") -> Trouble:
    """The tool or model does nothing, and trying again will not help."""
    return Trouble("fails", message)


def unavailable(message: str = "it is unavailable") -> Trouble:
    """The tool or model does nothing, and may work later."""
    return Trouble("unavailable", message)


def no_reply(message: str = "no reply came", *, still_running: bool = False) -> Trouble:
    """The reply is lost, so a write may or may not have happened.

    With `still_running` it may yet happen, as when a blocking function outlasts its timeout.
    """
    return Trouble("still_running" if still_running else "no_reply", message)


def in_turn(*outcomes: object) -> Stubs:
    """One outcome for each attempt. All of them must be used, and no more."""
    return Stubs(tuple(Stub(outcome, times=1) for outcome in outcomes))
