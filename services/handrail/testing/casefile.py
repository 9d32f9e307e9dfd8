"""The shape of a file of cases, and how its words become a script."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, BeforeValidator, Field, PositiveInt

from handrail.config.documents import Number, read_yaml, validated
from handrail.sdk import Example, Next
from handrail.sdk.agents import Instructions
from handrail.sdk.fields import Name, definition
from handrail.testing.expect import Calls, Expect, listed
from handrail.testing.model import Reply
from handrail.testing.people import ScriptedIntervention
from handrail.testing.script import Says, Stub, Trouble
from handrail.util.json import Json, JsonObject

CURRENT = "current"  # The prompt that the configuration has.

_ABSENT: Any = object()  # For keys whose value may be null.
_TROUBLES = ("fails", "unavailable", "no_reply", "still_running")
_WORDING = ("name", "input", "says", "mentions", "avoids", "task_id", "requester", "comment", "by")


def _the_one(entry: Any, *others: str) -> str:
    """Which of its alternatives an entry chose."""
    choices = [each.name for each in fields(entry) if each.name not in others]
    chosen = [name for name in choices if getattr(entry, name) is not _ABSENT]
    if len(chosen) != 1:
        raise ValueError(f"needs exactly one of {', '.join(choices)}")
    return chosen[0]


@definition
class ModelEntry:
    says: Json = _ABSENT
    calls: Annotated[Calls, Field(min_length=1)] = _ABSENT
    garbled: str = _ABSENT
    fails: str = _ABSENT
    unavailable: str = _ABSENT

    def __post_init__(self) -> None:
        _the_one(self)

    @property
    def reply(self) -> Reply:
        kind: Any = _the_one(self)
        if kind in _TROUBLES:
            return Trouble(kind, getattr(self, kind))
        return self.calls if kind == "calls" else Says(getattr(self, kind), kind == "garbled")


@definition
class Route:
    step: str | None = None
    updates: JsonObject = field(default_factory=dict)
    why: str | None = None


@definition
class StubEntry:
    when: JsonObject = field(default_factory=dict)
    times: PositiveInt | None = None
    returns: Json = _ABSENT
    next: Route = _ABSENT
    fails: str = _ABSENT
    unavailable: str = _ABSENT
    no_reply: str = _ABSENT
    still_running: str = _ABSENT

    def __post_init__(self) -> None:
        _the_one(self, "when", "times")

    @property
    def stub(self) -> Stub:
        kind: Any = _the_one(self, "when", "times")
        outcome = getattr(self, kind)
        if kind == "next":
            outcome = Next(outcome.step, why=outcome.why, updates=outcome.updates)
        return Stub(Trouble(kind, outcome) if kind in _TROUBLES else outcome, self.when, self.times)


def _act(given: object) -> object:
    return {"do": given} if isinstance(given, str) else given


def _without_blanks(given: object) -> object:
    if isinstance(given, dict) and (blank := [key for key in given if given[key] is None]):
        raise ValueError(
            f"{blank[0]} is blank, and would check nothing; for an empty list write []"
        )
    return given


Tools = Mapping[str, Annotated[Sequence[StubEntry], BeforeValidator(listed)]]
Names = Annotated[Sequence[str], BeforeValidator(listed)]


@definition
class ExchangeEntry:
    input: Json
    output: Json


@definition
class CaseEntry:
    name: Annotated[str, Field(min_length=1)]
    input: Json
    path: Literal["good", "bad"] = "good"
    agent: str | None = None
    context: JsonObject = field(default_factory=dict)
    history: Sequence[ExchangeEntry] = ()
    requester: str | None = None
    tenant: str | None = None
    role: str | None = None
    task_id: str | None = None
    dry_run: bool = False
    now: AwareDatetime | None = None
    model: Sequence[ModelEntry] = ()
    tools: Tools = field(default_factory=dict)
    real: Names = ()
    people: Annotated[
        Sequence[Annotated[ScriptedIntervention, BeforeValidator(_act)]], BeforeValidator(listed)
    ] = ()
    expect: Annotated[Expect, BeforeValidator(_without_blanks)] = field(default_factory=Expect)


@definition
class PromptEntry:
    """What is left out stays as configured."""

    agent: str | None = None
    instructions: Instructions | None = None
    examples: Sequence[Example] | None = None
    reminder: str | None = None
    model: str | None = None


@definition
class CaseFile:
    cases: Annotated[Sequence[CaseEntry], Field(min_length=1)]
    agent: str | None = None
    tools: Tools = field(default_factory=dict)
    real: Names = ()
    prompts: Mapping[Name, PromptEntry] = field(default_factory=dict)

    def __post_init__(self) -> None:
        name, count = Counter(case.name for case in self.cases).most_common(1)[0]
        if count > 1:
            raise ValueError(f"cases: {count} are called {name!r}")
        if CURRENT in self.prompts:
            raise ValueError(f"prompts: {CURRENT} is the name of the configured one")


def read(path: Path) -> CaseFile:
    """Raises ConfigError."""
    document = read_yaml(path, "a file of cases has a list under `cases:`")
    return validated(path, CaseFile, _plain(document, ()))


def _plain(node: Any, path: tuple[str, ...]) -> Any:
    """No variable is filled in, since a recorded text may hold anything."""
    if isinstance(node, dict):
        items = {str(key): _plain(value, (*path, str(key))) for key, value in node.items()}
        is_section = not path or (path[0] == "cases" and len(path) == 1)
        return {k: v for k, v in items.items() if v is not None or not is_section}
    if isinstance(node, list):
        return [_plain(item, path) for item in node]
    if not isinstance(node, Number):
        return node
    is_wording = path[:1] == ("cases",) and path[-1] in _WORDING and _is_ours(path[1:-1])
    return node.text if is_wording or re.match(r"0[0-9]", node.text) else node.value


def _is_ours(within: tuple[str, ...]) -> bool:
    """A key of the file's own, and not one in users' data."""
    return within in ((), ("model",), ("expect",), ("people",))
