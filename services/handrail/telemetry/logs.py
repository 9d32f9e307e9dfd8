"""One JSON object per line, or plain text on a terminal."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import cache

from handrail.core.masking import Mask
from handrail.core.model.state import TaskState
from handrail.core.traces import trace_id
from handrail.telemetry import spans

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "taskName"}

_mask: ContextVar[Callable[[], Mask] | None] = ContextVar("mask", default=None)


@contextmanager
def masked_for(task: TaskState) -> Iterator[None]:
    """Mask a task's sensitive values in the lines that are logged inside the block."""
    token = _mask.set(cache(lambda: Mask.of(task)))  # Most calls log nothing, and need no mask.
    try:
        yield
    finally:
        _mask.reset(token)


def _present_mask() -> Mask:
    if known := _mask.get():
        return known()
    task = spans.current_task()
    mask = Mask(task.sensitive if task else ())
    mask.learn(task.state if task else None)
    return mask


class PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return str(_present_mask().hide(super().format(record)))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        mask = _present_mask()
        extras = {key: value for key, value in vars(record).items() if key not in _STANDARD}
        said = {"message": record.getMessage()}
        if record.exc_info:
            said["exception"] = self.formatException(record.exc_info)
        if mask:
            mask.learn(list(said.values()))
            extras = mask.hide(json.loads(json.dumps(extras, default=str)), payload=True)
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat().replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            **mask.hide(said),
            **_ids(),
            **extras,
        }
        text = json.dumps(line, default=str, ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="backslashreplace").decode()  # Also how JSON spells a surrogate.


def _ids() -> dict[str, str]:
    if (task := spans.current_task()) is None:
        return {}
    ids = {"tenant": task.tenant, "task_id": task.task_id, "trace_id": trace_id(task)}
    return ids | {"span_id": span.id} if (span := spans.current()) else ids


def configure() -> None:
    handler = logging.StreamHandler()
    plain = PlainFormatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(plain if sys.stderr.isatty() else JsonFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    # Each outage is reported once by `bus`, not on every attempt to reconnect.
    for library in ("aiormq", "aio_pika"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    logging.getLogger("httpx").setLevel(logging.WARNING)  # Its lines hold whole URLs.
