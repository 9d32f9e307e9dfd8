"""Hashes JSON values into stable names."""

import hashlib

import msgspec

_canonical = msgspec.json.Encoder(order="sorted")


def digest(*parts: object) -> str:
    """Returns a 128-bit hash of JSON values, in hex. The order of keys does not affect it."""
    return hashlib.sha256(_canonical.encode(parts)).hexdigest()[:32]
