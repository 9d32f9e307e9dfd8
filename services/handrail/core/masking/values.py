"""Says what a masked value looks like, and which values are amounts that must stay visible."""

import re

from handrail.util.json import Json

STARS = "****"
MASKED = re.compile(r"\*{4}[0-9 -]{0,4}")  # Matches a masked value, such as `****1111`.

_CURRENCY = r"(?:[A-Z]{0,3}[$€£¥￥₹]|[A-Z]{3}\b|[元円%])?"
# More than eight digits make an amount only with separators or decimals. Otherwise they are more
# likely to be a card, phone or account number.
_AMOUNT = re.compile(
    rf"{_CURRENCY} ?-?(?:0|[1-9]\d{{0,7}}|\d{{1,3}}(?:[.,]\d{{3}}){{1,4}}|\d{{1,12}}(?=[.,]\d))"
    rf"(?:[.,]\d{{1,8}})? ?{_CURRENCY}"
)
_MAX_AMOUNT = 10**12
_LONG_NUMBER = re.compile(r"\+?(?:[0-9][ -]?){10,40}")


def is_string_or_number(value: Json) -> bool:
    return type(value) in (str, int, float)


def is_amount(value: Json) -> bool:
    """Returns True if the value may be a sum of money, such as 500 or "€5.00"."""
    if isinstance(value, str):
        return bool(_AMOUNT.fullmatch(value))
    return is_string_or_number(value) and abs(value) < _MAX_AMOUNT


def starred(value: Json) -> str:
    """Returns the stars that stand for a value.

    A number of ten or more digits keeps its last four, so that a person can tell two cards apart.
    """
    if isinstance(value, str) and MASKED.fullmatch(value):
        return value
    is_long_number = is_string_or_number(value) and _LONG_NUMBER.fullmatch(str(value))
    return STARS + (str(value)[-4:] if is_long_number else "")
