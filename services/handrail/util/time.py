"""Converts times to and from whole milliseconds, which is how journals and Redis store them."""

from datetime import UTC, datetime, timedelta
from typing import TypeAlias

Instant: TypeAlias = int  # Milliseconds since the epoch, on Redis's clock.
Millis: TypeAlias = int
CLOCK_ERROR: Millis = 250  # How far two replicas' readings of Redis's clock can differ.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def to_millis(span: timedelta) -> Millis:
    return span // timedelta(milliseconds=1)


def to_instant(moment: datetime) -> Instant:
    return to_millis(moment - _EPOCH)


def to_datetime(instant: Instant) -> datetime:
    return _EPOCH + timedelta(milliseconds=instant)
