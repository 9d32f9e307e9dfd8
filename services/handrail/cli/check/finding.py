from typing import NamedTuple


class Finding(NamedTuple):
    ok: bool
    subject: str
    detail: str
