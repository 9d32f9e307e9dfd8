"""Finds the values that may be sums of money. A flow does not declare which of its fields are."""

import re

from handrail.util.json import Json, leaves

_NUMBER = re.compile(r"(?:\W{0,2}|[A-Z]{3} )[0-9][0-9.,]*(?: ?(?:[A-Z]{3}|[元€]))?")
_IDENTIFIER = re.compile(r"(?:(?:^|_)(?:ids?|no|number|phone|sku)|[a-z](?:Id|ID|No))$")


def is_amount(name: str, value: Json) -> bool:
    """Say whether a value is a number, such as 5 or "$5.00", under a name that is not an id's."""
    is_number = type(value) is float or _NUMBER.fullmatch(str(value))
    return bool(is_number and not _IDENTIFIER.search(name))


def amounts_in(data: Json) -> set[Json]:
    return {value for name, value in leaves(data) if is_amount(name, value)}
