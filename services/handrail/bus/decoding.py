"""Makes pamqp decode every message that the broker accepts.

A field that pamqp cannot decode closes the connection. The broker would then deliver the same
message first on every new connection, which would block the queue for good.

Like pamqp's own decoders, each decoder here returns the number of bytes read, and the value.
"""

import struct
from datetime import UTC, datetime
from importlib.metadata import version

from pamqp import decode
from pamqp.commands import Basic
from pamqp.common import FieldTable

from handrail.api.lenient_input import DRY_RUN
from handrail.util.errors import IncompatibleLibrary

_MAX_SHORT_STRING_LENGTH = 255
_MAX_TIMESTAMP_SECONDS = 2**32 - 1

# For each replaced decoder: a message property that uses it, bytes that pamqp's own decoder
# refuses, and the value that the replacement reads from them.
_PROBES: dict[str, tuple[str, bytes, object]] = {
    "shortstr": ("message_id", b"\x01\xff", "ff"),
    "timestamp": ("timestamp", struct.pack(">Q", 10**18), datetime.fromtimestamp(10**9, UTC)),
    "table": ("headers", b"\x00\x00\x00\x03\x01a?", {}),
}


def _decode_short_string(data: bytes) -> tuple[int, str]:
    """Decodes a short string. Bytes that are not UTF-8, such as a binary UUID, become hex."""
    end = 1 + data[0]
    try:
        return end, data[1:end].decode()
    except UnicodeDecodeError:
        return end, data[1:end].hex()[:_MAX_SHORT_STRING_LENGTH]


def _decode_timestamp(data: bytes) -> tuple[int, datetime]:
    """Decodes a timestamp in seconds, as AMQP specifies, or in milli-, micro- or nanoseconds."""
    (seconds,) = struct.unpack_from(">Q", data)
    while seconds > _MAX_TIMESTAMP_SECONDS:
        seconds /= 1000
    return 8, datetime.fromtimestamp(seconds, UTC)


def _decode_table(data: bytes) -> tuple[int, FieldTable]:
    """Decodes a table of headers, and drops the headers if the table is unreadable.

    Only a header that asks for a dry run is kept, so that the message is refused and not run for
    real.
    """
    try:
        return decode.field_table(data)
    except (ValueError, OverflowError, OSError, RecursionError):
        end = 4 + int.from_bytes(data[:4])
        dry_run = DRY_RUN.search(data[:end].decode("latin-1"))
        return end, {dry_run[0]: True} if dry_run else {}


def tolerate_odd_fields() -> None:
    """Replaces three of pamqp's decoders. Raises IncompatibleLibrary if that has no effect."""
    if not isinstance(getattr(decode, "METHODS", None), dict):
        raise _incompatible("decode.METHODS is gone")
    decode.METHODS.update(
        shortstr=_decode_short_string, timestamp=_decode_timestamp, table=_decode_table
    )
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
