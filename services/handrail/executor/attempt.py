"""Defines what every kind of tool is given for one attempt, and the ways an attempt can end."""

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

# A read that raises one of these is taken to have a bug, and is not retried.
_BUG_TYPES = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
_TIMEOUT_WORDS = ("timeout", "timedout", "deadline", "cancelled")
_MAX_CAUSE_DEPTH = 10
_LIBRARY_PATHS = (
    *map(sysconfig.get_path, ("stdlib", "purelib")),
    str(Path(__file__).parents[1]) + "/",
)


@dataclass(slots=True)
class Attempt:
    """Holds everything that is needed to make one attempt of a call."""

    tool: str
    role: str
    arguments: JsonObject
    extras: JsonObject  # A companion's extra inputs: `arguments`, and for an undo `result`.
    unresolved: JsonObject  # The tool's arguments before defaults and validators were applied.
    # If True, this is a write whose `arguments` were fixed in advance, by validation or approval.
    # The function must then get exactly those.
    is_binding: bool
    ctx: Context
    write: bool
    timeout: Millis
    redactor: Redactor
    # Raises TooLate if the `send_by` time in a write's start record has passed. Call it after any
    # wait, just before sending.
    require_on_time: Callable[[], None]

    @property
    def sends_key(self) -> bool:
        """Returns True if the idempotency key is sent with the call."""
        return self.write or self.role == "reconcile"

    @property
    def filler(self) -> Filler:
        return Filler(self.extras | self.arguments, self.ctx.settings, self.ctx.secrets)


class TooLate(Exception):
    """Says that a write was not sent, because the `send_by` time in its start record had passed."""


@dataclass(frozen=True)
class Crash:
    """Describes an unexpected exception from a tool, as text that can be redacted."""

    summary: str
    trace: str
    is_bug: bool
    kind: str  # The name of the exception's class.
    location: str | None
    timed_out: bool  # If True, whatever the tool was waiting for may still be running.

    @classmethod
    def of(cls, error: BaseException) -> "Crash":
        trace = "".join(traceback.format_exception(error))
        kind, is_bug = type(error).__name__, isinstance(error, _BUG_TYPES)
        try:
            summary = f"{kind}: {error}"
        except Exception:  # The exception's `__str__` is the user's code, and may itself raise.
            summary = kind
        return cls(summary, trace, is_bug, kind, user_code_location(error), _is_timeout(error))


def _is_timeout(error: BaseException | None, depth: int = 0) -> bool:
    """Returns True if the error, or one of its causes, is a timeout.

    HTTP and database clients share no base class for timeouts, so this goes by the class's name.
    """
    if error is None or depth > _MAX_CAUSE_DEPTH:
        return False
    names = (kind.__name__.lower() for kind in type(error).__mro__)
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    inner = (error.__cause__ or error.__context__, *members)
    return any(word in name for name in names for word in _TIMEOUT_WORDS) or any(
        _is_timeout(cause, depth + 1) for cause in inner
    )


def user_code_location(error: BaseException) -> str | None:
    """Returns the innermost file and line of the user's own code in the traceback, if any."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_PATHS)]
    if not user_frames:
        return None
    return f"{Path(user_frames[-1].filename).name}, line {user_frames[-1].lineno}"


@dataclass(frozen=True)
class Unrecordable:
    """Stands in for a result that is not JSON, or is too large."""

    reason: str


def require_finished(result: object, depth: int = 0) -> None:
    """Raises TypeError if a result holds a coroutine, a future or an iterator.

    A write that returns one of these may not have done its work, so it cannot count as a success.
    """
    if inspect.isawaitable(result) or isinstance(result, Iterator | AsyncIterator | Future):
        raise TypeError(
            f"its result holds a {type(result).__name__} that was never run to completion"
        )
    if isinstance(result, dict | list | tuple | set) and depth < MAX_DEPTH:
        for item in result.values() if isinstance(result, dict) else result:
            require_finished(item, depth + 1)


def json_or_text(data: bytes) -> Json:
    try:
        return parse(data or b"null")
    except ValueError:
        return data.decode(errors="replace")
