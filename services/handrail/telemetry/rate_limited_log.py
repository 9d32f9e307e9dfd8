"""Logs a lasting problem without flooding the log."""

import time
from functools import lru_cache
from logging import Logger


def log_once_a_minute(log: Logger, level: int, event: str, message: str) -> None:
    _log(log, level, event, message, int(time.monotonic() // 60))


@lru_cache(1024)
def _log(log: Logger, level: int, event: str, message: str, minute: int) -> None:
    """Logs the message. The cache skips a repeat of the call within the same minute."""
    log.log(level, message, extra={"event": event})
