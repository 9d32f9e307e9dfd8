"""Defines the functions with which a test says what the model and the tools do."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from handrail.sdk.routing import as_json
from handrail.util.json import Json, JsonObject


class ScriptError(AssertionError):
    """Reports that a task did not go as its test's script said."""


class ScriptedCall(NamedTuple):
    """Holds a call that the scripted model asks for, or one that a task has made."""

    tool: str
    """The tool's name. A companion is named `tool.undo`, `tool.guard` or `tool.reconcile`."""
    arguments: JsonObject

    def __repr__(self) -> str:
        return repr(tuple(self))

    def matches(self, pattern: "ScriptedCall") -> bool:
        """Returns True if the call has the pattern's tool, and at least the pattern's arguments."""
        return self.tool == pattern.tool and includes(self.arguments, pattern.arguments)


@dataclass(frozen=True)
class Says:
    """Holds a scripted reply that calls no tool."""

    answer: Json
    garbled: bool = False


@dataclass(frozen=True)
class Trouble:
    """Holds a scripted failure of a tool or the model."""

    kind: Literal["fails", "unavailable", "no_reply", "still_running"]
    message: str


@dataclass(frozen=True)
class Stub:
    """Gives `outcome` to the calls whose arguments include `when`."""

    outcome: object
    when: JsonObject = field(default_factory=dict)
    times: int | None = None  # Exactly how often it must be used. None allows any number.


@dataclass(frozen=True)
class Stubs:
    """Lists one tool's stubs. A call gets the first matching stub that has uses left."""

    each: tuple[Stub, ...]


def includes(whole: JsonObject, part: JsonObject) -> bool:
    return all(name in whole and whole[name] == value for name, value in part.items())


def calls(tool: str, /, **arguments: object) -> ScriptedCall:
    """Makes the model call a tool. A list of these is one reply with several calls."""
    return ScriptedCall(tool, as_json(arguments))


def says(answer: object) -> Says:
    """Makes the model give its final answer or its intent: text, or a value of its output type."""
    return Says(as_json(answer))


def garbled(text: str = "") -> Says:
    """Makes the model give a reply that is cut off, and so cannot be used."""
    return Says(text, garbled=True)


def fails(message: str = "it failed") -> Trouble:
    """Makes the tool or model fail with no effect, in a way that is not retried."""
    return Trouble("fails", message)


def unavailable(message: str = "it is unavailable") -> Trouble:
    """Makes the tool or model fail with no effect, in a way that is retried."""
    return Trouble("unavailable", message)


def no_reply(message: str = "no reply came", *, still_running: bool = False) -> Trouble:
    """Makes the tool's reply get lost, so a write may or may not have happened.

    With `still_running` it may yet happen, as when a blocking function outlasts its timeout.
    """
    return Trouble("still_running" if still_running else "no_reply", message)


def in_turn(*outcomes: object) -> Stubs:
    """Gives a tool one outcome for each attempt. There must be exactly that many attempts."""
    return Stubs(tuple(Stub(outcome, times=1) for outcome in outcomes))
