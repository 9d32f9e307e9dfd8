"""Formats logs as JSON lines, or as plain text on a terminal, with sensitive values masked."""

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

_STANDARD_RECORD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "taskName"}

_mask_factory: ContextVar[Callable[[], Mask] | None] = ContextVar("mask", default=None)


@contextmanager
def masked_for(task: TaskState) -> Iterator[None]:
    """Masks a task's sensitive values in the lines that are logged inside the block."""
    # The mask is built on first use, because most calls log nothing.
    token = _mask_factory.set(cache(lambda: Mask.of(task)))
    try:
        yield
    finally:
        _mask_factory.reset(token)


def _current_mask() -> Mask:
    """Returns the mask from `masked_for`, or else a mask built from the current task's input."""
    if build_mask := _mask_factory.get():
        return build_mask()
    task = spans.current_task()
    mask = Mask(task.sensitive if task else ())
    mask.learn(task.state if task else None)
    return mask


class PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return str(_current_mask().hide(super().format(record)))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        mask = _current_mask()
        extras = {
            key: value for key, value in vars(record).items() if key not in _STANDARD_RECORD_FIELDS
        }
        texts = {"message": record.getMessage()}
        if record.exc_info:
            texts["exception"] = self.formatException(record.exc_info)
        if mask:
            mask.learn(list(texts.values()))
            extras = mask.hide(json.loads(json.dumps(extras, default=str)), payload=True)
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat().replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            **mask.hide(texts),
            **_task_ids(),
            **extras,
        }
        text = json.dumps(line, default=str, ensure_ascii=False, separators=(",", ":"))
        # A lone surrogate cannot be written as UTF-8. Its backslash escape is also valid JSON.
        return text.encode(errors="backslashreplace").decode()


def _task_ids() -> dict[str, str]:
    if (task := spans.current_task()) is None:
        return {}
    ids = {"tenant": task.tenant, "task_id": task.task_id, "trace_id": trace_id(task)}
    return ids | {"span_id": span.id} if (span := spans.current()) else ids


def configure() -> None:
    """Sends all logs to stderr, and silences libraries that would repeat errors or show secrets."""
    handler = logging.StreamHandler()
    plain = PlainFormatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(plain if sys.stderr.isatty() else JsonFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    # `bus` logs each outage once. These libraries would log every attempt to reconnect.
    for library in ("aiormq", "aio_pika"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    logging.getLogger("httpx").setLevel(logging.WARNING)  # At INFO, httpx logs whole URLs.
