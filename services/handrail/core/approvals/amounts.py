"""Guesses which values are sums of money, because a flow does not declare that."""

import re

from handrail.util.json import Json, leaves

_NUMBER = re.compile(r"(?:\W{0,2}|[A-Z]{3} )[0-9][0-9.,]*(?: ?(?:[A-Z]{3}|[元€]))?")
_ID_NAME = re.compile(r"(?:(?:^|_)(?:ids?|no|number|phone|sku)|[a-z](?:Id|ID|No))$")


def is_amount(name: str, value: Json) -> bool:
    """Returns True for a number such as 5 or "$5.00", except under a name such as `order_id`."""
    is_number = type(value) is float or _NUMBER.fullmatch(str(value))
    return bool(is_number and not _ID_NAME.search(name))


def amounts_in(data: Json) -> set[Json]:
    """Returns the amounts at any depth of the data."""
    return {value for name, value in leaves(data) if is_amount(name, value)}
