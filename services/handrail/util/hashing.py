"""Hashes JSON values into stable names."""

import hashlib

import msgspec

_canonical = msgspec.json.Encoder(order="sorted")


def digest(*parts: object) -> str:
    """A 128-bit name for JSON values that ignores the order of keys."""
    return hashlib.sha256(_canonical.encode(parts)).hexdigest()[:32]
