"""Defines the result of one check."""

from typing import NamedTuple


class Finding(NamedTuple):
    """One line of the report: what was checked, whether it is in order, and the details."""

    ok: bool
    subject: str
    detail: str
