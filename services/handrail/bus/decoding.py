"""Makes pamqp read whatever the broker lets through.

It closes the connection on a field that it cannot decode. The message would then come first on
every new connection, and block its entrance for good.
"""

import struct
from datetime import UTC, datetime
from importlib.metadata import version

from pamqp import decode
from pamqp.commands import Basic
from pamqp.common import FieldTable

from handrail.api.lenient_input import DRY_RUN
from handrail.util.errors import IncompatibleLibrary

_LONGEST_SHORT_TEXT = 255
_LAST_SECOND = 2**32 - 1

# For each replaced decoder: a message property that uses it, bytes that pamqp's own decoder
# refuses, and the value that the replacement reads from them.
_PROBES: dict[str, tuple[str, bytes, object]] = {
    "shortstr": ("message_id", b"\x01\xff", "ff"),
    "timestamp": ("timestamp", struct.pack(">Q", 10**18), datetime.fromtimestamp(10**9, UTC)),
    "table": ("headers", b"\x00\x00\x00\x03\x01a?", {}),
}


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
    """Replaces three of pamqp's decoders. Raises IncompatibleLibrary if that has no effect."""
    if not isinstance(getattr(decode, "METHODS", None), dict):
        raise _incompatible("decode.METHODS is gone")
    decode.METHODS.update(shortstr=_short_text, timestamp=_timestamp, table=_table)
    for decoder, (name, data, expected) in _PROBES.items():
        properties = Basic.Properties()
        try:
            properties.unmarshal(properties.flags[name], data)
        except Exception as error:
            raise _incompatible(f"its {decoder} decoder cannot be replaced") from error
        if getattr(properties, name) != expected:
            raise _incompatible(f"its {decoder} decoder cannot be replaced")


def _incompatible(problem: str) -> IncompatibleLibrary:
    consequence = "so one malformed message could block a queue"
    return IncompatibleLibrary("pamqp", version("pamqp"), f"{problem}, {consequence}")
