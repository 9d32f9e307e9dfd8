"""Defines the format of a file of cases, and converts its entries to replies and stubs."""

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
from handrail.testing.expect import Calls, Expect, as_list
from handrail.testing.model import Reply
from handrail.testing.people import ScriptedIntervention
from handrail.testing.script import Says, Stub, Trouble
from handrail.util.json import Json, JsonObject

CURRENT = "current"  # The name of the prompt version that is in the configuration.

_ABSENT: Any = object()  # Marks a key that was left out, since null is a valid value.
_FAILURE_KINDS = ("fails", "unavailable", "no_reply", "still_running")
# A number under one of these keys is read as text, so that `says: 3.10` keeps its zero.
_TEXT_KEYS = (
    "name",
    "input",
    "says",
    "mentions",
    "avoids",
    "task_id",
    "requester",
    "comment",
    "by",
)


def _chosen_field(entry: Any, *others: str) -> str:
    """Returns the one field, apart from `others`, that is set. Raises ValueError otherwise."""
    choices = [each.name for each in fields(entry) if each.name not in others]
    chosen = [name for name in choices if getattr(entry, name) is not _ABSENT]
    if len(chosen) != 1:
        raise ValueError(f"needs exactly one of {', '.join(choices)}")
    return chosen[0]


@definition
class ModelEntry:
    """Holds one reply under `model`."""

    says: Json = _ABSENT
    calls: Annotated[Calls, Field(min_length=1)] = _ABSENT
    garbled: str = _ABSENT
    fails: str = _ABSENT
    unavailable: str = _ABSENT

    def __post_init__(self) -> None:
        _chosen_field(self)

    @property
    def reply(self) -> Reply:
        kind: Any = _chosen_field(self)
        if kind in _FAILURE_KINDS:
            return Trouble(kind, getattr(self, kind))
        return self.calls if kind == "calls" else Says(getattr(self, kind), kind == "garbled")


@definition
class Route:
    """Holds the `Next` that a stub returns."""

    step: str | None = None
    updates: JsonObject = field(default_factory=dict)
    why: str | None = None


@definition
class StubEntry:
    """Holds one stub under `tools`."""

    when: JsonObject = field(default_factory=dict)
    times: PositiveInt | None = None
    returns: Json = _ABSENT
    next: Route = _ABSENT
    fails: str = _ABSENT
    unavailable: str = _ABSENT
    no_reply: str = _ABSENT
    still_running: str = _ABSENT

    def __post_init__(self) -> None:
        _chosen_field(self, "when", "times")

    @property
    def stub(self) -> Stub:
        kind: Any = _chosen_field(self, "when", "times")
        outcome = getattr(self, kind)
        if kind == "next":
            outcome = Next(outcome.step, why=outcome.why, updates=outcome.updates)
        return Stub(
            Trouble(kind, outcome) if kind in _FAILURE_KINDS else outcome, self.when, self.times
        )


def _expand_act(given: object) -> object:
    """Expands the short form of an entry under `people`: `approve` means `{do: approve}`."""
    return {"do": given} if isinstance(given, str) else given


def _reject_blanks(given: object) -> object:
    if isinstance(given, dict) and (blank := [key for key in given if given[key] is None]):
        raise ValueError(
            f"{blank[0]} is blank, and would check nothing; for an empty list write []"
        )
    return given


Tools = Mapping[str, Annotated[Sequence[StubEntry], BeforeValidator(as_list)]]
Names = Annotated[Sequence[str], BeforeValidator(as_list)]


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
        Sequence[Annotated[ScriptedIntervention, BeforeValidator(_expand_act)]],
        BeforeValidator(as_list),
    ] = ()
    expect: Annotated[Expect, BeforeValidator(_reject_blanks)] = field(default_factory=Expect)


@definition
class PromptEntry:
    """Holds one version of an agent's prompt. A field that is left out stays as configured."""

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
    """Reads and validates a file of cases. Raises ConfigError."""
    document = read_yaml(path, "a file of cases has a list under `cases:`")
    return validated(path, CaseFile, _to_json(document, ()))


def _to_json(node: Any, path: tuple[str, ...]) -> Any:
    """Returns parsed YAML as plain JSON values.

    A key with no value is dropped if it is at the top level of the file or of a case. A number
    stays text if it has a leading zero, or stands where the format expects text. `${NAME}` is not
    expanded, because recorded text may hold anything.
    """
    if isinstance(node, dict):
        items = {str(key): _to_json(value, (*path, str(key))) for key, value in node.items()}
        is_section = not path or (path[0] == "cases" and len(path) == 1)
        return {k: v for k, v in items.items() if v is not None or not is_section}
    if isinstance(node, list):
        return [_to_json(item, path) for item in node]
    if not isinstance(node, Number):
        return node
    is_text = path[:1] == ("cases",) and path[-1] in _TEXT_KEYS and _has_format_keys(path[1:-1])
    return node.text if is_text or re.match(r"0[0-9]", node.text) else node.value


def _has_format_keys(within: tuple[str, ...]) -> bool:
    """Returns True if the keys at this path in a case belong to the format, not to user data."""
    return within in ((), ("model",), ("expect",), ("people",))
