"""Makes pamqp read whatever the broker lets through.

It closes the connection on a field that it cannot decode. The message would then come first on
every new connection, and block its entrance for good.
"""

import struct
from datetime import UTC, datetime

from pamqp import decode
from pamqp.common import FieldTable

from handrail.api.lenient_input import DRY_RUN

_LONGEST_SHORT_TEXT = 255
_LAST_SECOND = 2**32 - 1


def _short_text(data: bytes) -> tuple[int, str]:
    """A binary id, such as the 16 bytes of a UUID, becomes its hex."""
    end = 1 + data[0]
    try:
        return end, data[1:end].decode()
    except UnicodeDecodeError:
        return end, data[1:end].hex()[:_LONGEST_SHORT_TEXT]


def _timestamp(data: bytes) -> tuple[int, datetime]:
    """AMQP asks for seconds, and senders also give milli-, micro- and nanoseconds."""
    (seconds,) = struct.unpack_from(">Q", data)
    while seconds > _LAST_SECOND:
        seconds /= 1000
    return 8, datetime.fromtimestamp(seconds, UTC)


def _table(data: bytes) -> tuple[int, FieldTable]:
    """Unreadable headers are skipped, except one about a dry run, which must be refused."""
    try:
        return decode.field_table(data)
    except (ValueError, OverflowError, OSError, RecursionError):
        end = 4 + int.from_bytes(data[:4])
        asked = DRY_RUN.search(data[:end].decode("latin-1"))
        return end, {asked[0]: True} if asked else {}


def tolerate_odd_fields() -> None:
    decode.METHODS.update(shortstr=_short_text, timestamp=_timestamp, table=_table)
