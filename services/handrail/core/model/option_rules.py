"""Defines the rules that say what a change to one of a tool's options means for safety.

Each option carries its rule in its annotation. To add an option:

1. Add a field to `sdk.Tool`. That makes it a YAML setting and a keyword of `@tool`.
2. If the engine needs its value, add a field of the same name to `flow.Tool`, annotated with a
   rule: `final: Annotated[bool, TRUE_IS_STRICTER] = False`. `Tool.compile` copies it by name.
   Otherwise put the rule on the field of `sdk.Tool`.

`core.tightening` reads the rules to update a running task, and `config.strictness` reads them to
judge an admin's change. An option without a rule raises TypeError on import.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_type_hints

from handrail.util.time import Millis

T = TypeVar("T")
Strings = tuple[str, ...]


def keep_snapshot(snapshot: T, current: T) -> T:
    return snapshot


def take_current(snapshot: T, current: T) -> T:
    return current


@dataclass(frozen=True, kw_only=True)
class OptionRule:
    """Says how two values of one option are combined, and how they are compared."""

    merge: Callable[[Any, Any], Any] = keep_snapshot
    """Takes the snapshot's value and the current value, and returns the one for a running task."""
    is_safe_change: Callable[[Any, Any], bool] = lambda old, new: False
    """Takes the old and the new value, and returns True if the new one is at least as strict."""
    affects_safety: Literal["always", "in_writes", "never"] = "always"
    """For which tools the option affects safety. For other tools, an admin may set any value."""


def ordered(*loosest_to_strictest: object) -> OptionRule:
    """Returns the rule under which the stricter of two values wins."""
    rank = loosest_to_strictest.index
    return OptionRule(
        merge=lambda snapshot, current: max(snapshot, current, key=rank),
        is_safe_change=lambda old, new: rank(new) >= rank(old),
    )


def union(snapshot: Strings, current: Strings) -> Strings:
    return tuple({*snapshot, *current})


def only_adds(old: Collection[object], new: Collection[object]) -> bool:
    return set(old) <= set(new)


def only_narrows_patterns(old: Mapping[str, Strings], new: Mapping[str, Strings]) -> bool:
    """Returns True if each restricted argument is still restricted, and has no new pattern."""
    return all(name in new and set(new[name]) <= set(old[name]) for name in old)


def is_longer_or_unset(old: Millis | None, new: Millis | None) -> bool:
    return new is None or (old is not None and new >= old)


def _intersection(snapshot: Strings | None, current: Strings | None) -> Strings | None:
    if snapshot is None:
        return current
    if current is None:
        return snapshot
    return tuple(name for name in snapshot if name in current)


def _only_removes(old: Strings | None, new: Strings | None) -> bool:
    return new is not None and (old is None or set(new) <= set(old))


TRUE_IS_STRICTER = ordered(False, True)
FALSE_IS_STRICTER = ordered(True, False)
# For an option that lists what is allowed, where None allows everything.
FEWER_IS_STRICTER = OptionRule(merge=_intersection, is_safe_change=_only_removes)
# No value is stricter than another: a task keeps its snapshot's, and any change may be less safe.
UNORDERED = OptionRule()
# A task keeps its snapshot's value, and an admin may change the option freely.
HARMLESS = OptionRule(affects_safety="never")


def rules_of(cls: type, required: Iterable[str]) -> dict[str, OptionRule]:
    """Returns the rules in a class's annotations, by field name.

    Raises TypeError if one of the `required` fields has no rule.
    """
    rules = {
        name: annotation
        for name, hint in get_type_hints(cls, include_extras=True).items()
        for annotation in getattr(hint, "__metadata__", ())
        if isinstance(annotation, OptionRule)
    }
    for name in required:
        if name not in rules:
            raise TypeError(
                f"{cls.__module__}.{cls.__name__}.{name} has no OptionRule in its annotation; "
                f"{__name__} says how to add one"
            )
    return rules
