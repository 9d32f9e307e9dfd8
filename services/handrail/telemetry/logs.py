"""One JSON object per line, or plain text on a terminal."""

import json
import logging
import sys
from datetime import UTC, datetime

from handrail.core.traces import trace_id
from handrail.telemetry import spans

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "taskName"}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat().replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_ids(),
            **{key: value for key, value in vars(record).items() if key not in _STANDARD},
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        text = json.dumps(line, default=str, ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="backslashreplace").decode()  # Also how JSON spells a surrogate.


def _ids() -> dict[str, str]:
    if (task := spans.current_task()) is None:
        return {}
    ids = {"tenant": task.tenant, "task_id": task.task_id, "trace_id": trace_id(task)}
    return ids | {"span_id": span.id} if (span := spans.current()) else ids


def configure() -> None:
    handler = logging.StreamHandler()
    plain = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(plain if sys.stderr.isatty() else JsonFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    # Each outage is reported once by `bus`, not on every attempt to reconnect.
    for library in ("aiormq", "aio_pika"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    logging.getLogger("httpx").setLevel(logging.WARNING)  # Its lines hold whole URLs.
