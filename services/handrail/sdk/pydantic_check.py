"""Checks that pydantic's core schemas still have the structure that `state_schema` relies on.

That structure is not a stable interface. If it changed unnoticed, a validator could run twice on a
stored value, and convert euros to cents a second time, for example.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from functools import cache
from typing import Annotated

import pydantic
from pydantic import AfterValidator, BaseModel, Field, HttpUrl, PlainSerializer, SecretStr

from handrail.sdk.state_schema import StateSchema
from handrail.util.errors import IncompatibleLibrary


@cache
def require_compatible_pydantic() -> None:
    """Raises IncompatibleLibrary if `StateSchema` gives a wrong answer for a sample state."""
    try:
        failed = [expectation for expectation, holds in _expectations() if not holds]
    except Exception as error:
        problem = f"reading a state's schema raised {type(error).__name__}"
        raise IncompatibleLibrary("pydantic", pydantic.VERSION, problem) from error
    if failed:
        raise IncompatibleLibrary("pydantic", pydantic.VERSION, f"it cannot {failed[0]}")


def _expectations() -> Iterator[tuple[str, bool]]:
    """Yields each thing that `StateSchema` must be able to do, and whether it did so."""
    validated: list[int] = []

    def to_cents(euros: int) -> int:
        validated.append(euros)
        return euros * 100

    converted = AfterValidator(to_cents)

    @dataclass
    class Delivery:
        day: date

    class Item(BaseModel):
        cents: Annotated[int, Field(le=10), converted]

    class Order(BaseModel):
        cents: Annotated[int, converted]
        item: Item
        delivery: Delivery
        url: HttpUrl

    class Unstorable(BaseModel):
        excluded: int = Field(exclude=True)
        secret: SecretStr
        formatted: Annotated[int, PlainSerializer(hex)]

    schema, day = StateSchema(Order), date(2000, 1, 1)
    stored = {
        "cents": 100,
        "item": {"cents": 200},
        "delivery": {"day": day.isoformat()},
        "url": "https://example.com/",
    }

    order = schema.restore(stored)
    yield "skip validators", (order.cents, order.item.cents, validated) == (100, 200, [])
    yield "restore types", order.delivery == Delivery(day) and isinstance(order.url, HttpUrl)

    schema.check_changes(stored, changed={"cents"})
    yield "validate only the changed fields", validated == [100]

    unknown = schema.unknown_fields(stored | {"item": {"cents": 2, "extra": 1}})
    yield "find unknown nested fields", len(unknown) == 1 and unknown[0].startswith("item.extra")

    converts_again = schema.second_conversion("cents", Annotated[int, converted])
    yield "find shared validators", converts_again is not None and converts_again(100)

    unstorable = {problem.split()[0] for problem in StateSchema(Unstorable).storage_problems()}
    finds_only_those = unstorable == set(Unstorable.model_fields) and not schema.storage_problems()
    yield "find the fields that cannot be stored", finds_only_those
