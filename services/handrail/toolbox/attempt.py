"""What every kind of tool is handed for one attempt, and the ways in which that can end."""

import sysconfig
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from handrail.core.values import Json, JsonObject, Millis, parse
from handrail.sdk import Context
from handrail.sdk.placeholders import Filler
from handrail.toolbox.secrets import Redactor
from handrail.transport import NoReply

_BUGS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parents[1]) + "/")


@dataclass(slots=True)
class Attempt:
    tool: str
    role: str
    arguments: JsonObject
    extras: JsonObject  # What a companion is given: `arguments`, and for an undo `result`.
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


class StillRunning(NoReply):
    """Nothing bounds when the effect may land."""


@dataclass(frozen=True)
class Crash:
    """An exception that the tool did not mean, as text, so that it can be redacted."""

    summary: str
    trace: str
    is_bug: bool
    kind: str
    place: str | None

    @classmethod
    def of(cls, error: BaseException) -> "Crash":
        trace = "".join(traceback.format_exception(error))
        kind = type(error).__name__
        return cls(f"{kind}: {error}", trace, isinstance(error, _BUGS), kind, place_of(error))


def place_of(error: BaseException) -> str | None:
    """The last line of the user's own code, if the error passed through any."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    return f"{Path(own[-1].filename).name}, line {own[-1].lineno}" if own else None


@dataclass(frozen=True)
class Unrecordable:
    """In place of a result that is not JSON, or is too large."""

    why: str


def json_or_text(data: bytes) -> Json:
    try:
        return parse(data or b"null")
    except ValueError:
        return data.decode(errors="replace")
