"""What every kind of tool is handed for one attempt, and the ways in which that can end."""

import inspect
import sysconfig
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from handrail.executor.secrets import Redactor
from handrail.sdk import Context
from handrail.sdk.placeholders import Filler
from handrail.util.json import MAX_DEPTH, Json, JsonObject, parse
from handrail.util.time import Millis

_BUGS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
_TIMEOUT_WORDS = ("timeout", "timedout", "deadline", "cancelled")
_DEEPEST_CAUSE = 10
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parents[1]) + "/")


@dataclass(slots=True)
class Attempt:
    tool: str
    role: str
    arguments: JsonObject
    extras: JsonObject  # What a companion is given: `arguments`, and for an undo `result`.
    unresolved: JsonObject  # The tool's arguments before its defaults and validators.
    is_binding: bool  # The function must get exactly `arguments`, which were shown or checked.
    ctx: Context
    write: bool
    timeout: Millis
    redactor: Redactor
    require_on_time: Callable[[], None]  # Called after any wait, just before sending.

    @property
    def keyed(self) -> bool:
        return self.write or self.role == "reconcile"

    @property
    def filler(self) -> Filler:
        return Filler(self.extras | self.arguments, self.ctx.settings, self.ctx.secrets)


class TooLate(Exception):
    """A write's deadline passed before it could be sent."""


@dataclass(frozen=True)
class Crash:
    """An exception that the tool did not mean, as text, so that it can be redacted."""

    summary: str
    trace: str
    is_bug: bool
    kind: str
    place: str | None
    gave_up_waiting: bool  # So what it waited for may still be running.

    @classmethod
    def of(cls, error: BaseException) -> "Crash":
        trace = "".join(traceback.format_exception(error))
        kind, is_bug = type(error).__name__, isinstance(error, _BUGS)
        try:
            summary = f"{kind}: {error}"
        except Exception:  # Its `__str__` is users' code too.
            summary = kind
        return cls(summary, trace, is_bug, kind, place_of(error), _is_timeout(error))


def _is_timeout(error: BaseException | None, depth: int = 0) -> bool:
    """HTTP and database clients share no base class for a timeout, but they all call it that."""
    if error is None or depth > _DEEPEST_CAUSE:
        return False
    names = (kind.__name__.lower() for kind in type(error).__mro__)
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    inner = (error.__cause__ or error.__context__, *members)
    return any(word in name for name in names for word in _TIMEOUT_WORDS) or any(
        _is_timeout(cause, depth + 1) for cause in inner
    )


def place_of(error: BaseException) -> str | None:
    """The last line of the user's own code, if the error passed through any."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    return f"{Path(own[-1].filename).name}, line {own[-1].lineno}" if own else None


@dataclass(frozen=True)
class Unrecordable:
    """In place of a result that is not JSON, or is too large."""

    why: str


def require_all_ran(result: object, depth: int = 0) -> None:
    """Raise TypeError if a result that could not be recorded holds work that has not finished."""
    if inspect.isawaitable(result) or isinstance(result, Iterator | AsyncIterator | Future):
        raise TypeError(f"its result holds a {type(result).__name__} that did not run to its end")
    if isinstance(result, dict | list | tuple | set) and depth < MAX_DEPTH:
        for item in result.values() if isinstance(result, dict) else result:
            require_all_ran(item, depth + 1)


def json_or_text(data: bytes) -> Json:
    try:
        return parse(data or b"null")
    except ValueError:
        return data.decode(errors="replace")
