"""Tests that a workflow's input is validated once, stored whole, and given to rules as stored."""

import dataclasses
from contextlib import nullcontext
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import pydantic as p
import pytest
from typing_extensions import TypedDict

from handrail import End, State, Workflow, tool
from handrail.api.messages import Refusal
from handrail.config.flows import workflow_flow
from handrail.config.program import Program
from handrail.core.model.state import StateValues


def hundredfold(value):
    return value * 100


Cents = Annotated[int, p.AfterValidator(hundredfold)]


class Money(p.BaseModel):
    cents: Cents
    currency: str = p.Field("USD", alias="ccy")


class Tree(p.BaseModel):
    cents: Cents
    parts: list["Tree"] = []


class Legacy(p.BaseModel):
    cents: int

    @p.model_validator(mode="before")
    @classmethod
    def _from_dollars(cls, given):
        return {"cents": given.pop("dollars") * 100} | given


class Late(p.BaseModel):
    cents: int

    def model_post_init(self, _):
        self.cents *= 100


@dataclasses.dataclass
class Line:
    cents: Cents


class Row(TypedDict):
    cents: Cents


class Card(p.BaseModel):
    kind: Literal["card"]
    cents: Cents


class Cash(p.BaseModel):
    kind: Literal["cash"]


class Colour(Enum):
    RED = "red"


class Open(p.BaseModel, extra="allow"):
    money: Money


class Lenient(p.BaseModel, extra="ignore"):
    cents: int


class Hidden(p.BaseModel):
    iban: p.SecretStr


class Summarised(p.BaseModel):
    cents: int

    @p.model_serializer
    def _as_text(self):
        return "some money"


Payment = Annotated[Card | Cash, p.Field(discriminator="kind")]


def program_of(state):
    workflow = Workflow("w", state)
    workflow.step("end", End("done"))
    return Program(workflow_flow(workflow, {}), workflow, None)


def holding(annotation):
    return p.create_model("Holding", __base__=State, value=annotation)


def seen(state, given, **later):
    program = program_of(state)
    values = StateValues(program.first_state(given), dict.fromkeys(program.inputs, "input"))
    return program.workflow.typed_state(values.updated(later, dict.fromkeys(later, "person:ann")))


@pytest.mark.parametrize(
    ("annotation", "given"),
    [
        (Cents, 5),
        (Annotated[int, p.BeforeValidator(hundredfold)], 5),
        (Annotated[Decimal, p.PlainValidator(lambda v: Decimal(v) * 100)], "5"),
        (Annotated[int, p.WrapValidator(lambda v, inner: inner(v) * 100)], 5),
        (Annotated[int, p.Field(le=10), p.AfterValidator(hundredfold)], 5),
        (Annotated[Cents, p.Field(le=500), p.AfterValidator(hundredfold)], 5),
        (dict[str, list[Cents | None]], {"a": [5, None]}),
        (Money, {"cents": 5, "ccy": "JPY"}),
        (tuple[Money, Money], [{"cents": 5}, {"cents": 6, "currency": "JPY"}]),
        (Tree, {"cents": 1, "parts": [{"cents": 2}]}),
        (Legacy, {"dollars": 5}),
        (Late, {"cents": 5}),
        (Line, {"cents": 5}),
        (Row, {"cents": 5}),
        (Payment, {"kind": "card", "cents": 5}),
        (Lenient | Money, {"cents": 5, "currency": "JPY"}),
        (p.RootModel[list[Cents]], [5]),
        (Open, {"money": {"cents": 5}, "note": "kept"}),
        (Lenient, {"cents": 5, "note": "dropped"}),
        (tuple[date, Colour, Path, p.HttpUrl], ["2027-01-02", "red", "a/b", "https://a.example"]),
        (tuple[p.Base64Str, p.Json[int], set[int]], ["aGk=", "5", [1]]),
    ],
)
def test_a_rule_sees_input_as_one_validation_left_it(annotation, given):
    state = holding(annotation)
    once = state.model_validate_json(p.TypeAdapter(dict).dump_json({"value": given}), by_name=True)
    value = seen(state, {"value": given}).value
    assert (value, type(value)) == (once.value, type(once.value))


@pytest.mark.parametrize(
    ("field", "parameter", "given", "is_refused"),
    [
        (Cents, Cents, 5, True),
        (Money, Money | None, {"cents": 5}, True),
        (Late, Late, {"cents": 5}, True),
        (Cents, int, 5, False),
        (int, Cents, 5, False),
        (*[Annotated[str, p.AfterValidator(str.upper)]] * 2, "usd", False),
    ],
)
def test_input_that_a_tool_would_convert_again_is_refused(field, parameter, given, is_refused):
    @tool()
    def pay(value: parameter) -> None: ...

    workflow = Workflow("w", holding(field))
    workflow.step("pay", pay)
    program = Program(workflow_flow(workflow, {"pay": pay.compile()}), workflow, None)
    refusal = pytest.raises(Refusal, match=r"input\.value: the state and the tool pay would each")
    with refusal if is_refused else nullcontext():
        assert program.first_state({"value": given})["value"]


def test_looking_for_unknown_fields_does_not_run_a_fields_validators_again():
    calls = []

    class Priced(p.BaseModel):
        currency: Annotated[str, p.AfterValidator(str.upper)]
        cents: int

        @p.field_validator("cents", mode="before")
        @classmethod
        def _in_minor_units(cls, amount, info):
            calls.append(amount)
            return amount * {"USD": 100}[info.data["currency"]]

    state = seen(holding(Priced), {"value": {"currency": "usd", "cents": 5}})
    assert (state.value.cents, calls) == (500, [5])


class Claim(State):
    paid: int
    limit: int = 1000
    cents: int
    receipt: str = ""

    @p.field_validator("paid")
    @classmethod
    def _to_cents(cls, dollars):
        assert dollars < 100, "too many dollars"
        return dollars * 100

    @p.field_validator("cents")
    @classmethod
    def _within_limit(cls, cents, info):
        assert cents <= info.data.get("limit", cents), "over the limit"
        return cents

    @p.field_validator("receipt")
    @classmethod
    def _has_no_space(cls, text):
        assert " " not in text, "has a space"
        return text.upper()

    @p.model_validator(mode="after")
    def _was_paid(self):
        assert self.cents <= self.paid, "more than was paid"
        return self


def test_a_later_value_is_seen_as_it_is_stored():
    state = seen(Claim, {"paid": 5, "cents": 50}, receipt="r1", cents=500)
    assert dict(state) == {"paid": 500, "limit": 1000, "cents": 500, "receipt": "r1"}


@pytest.mark.parametrize(
    ("later", "fault"),
    [
        ({"receipt": "r 1"}, "has a space"),
        ({"cents": 501}, "more than was paid"),
        ({"paid": 49}, "more than was paid"),
        ({"limit": 49}, "over the limit"),
    ],
)
def test_a_later_value_is_checked(later, fault):
    with pytest.raises(p.ValidationError, match=fault):
        seen(Claim, {"paid": 5, "cents": 50}, **later)


@pytest.mark.parametrize(
    ("annotation", "given", "path", "nearest"),
    [
        (Money, {"cents": 5, "Currency": "JPY"}, "Currency", "currency"),
        (Money | None, {"Cents": 5}, "Cents", "cents"),
        (list[Money], [{"cents": 5, "curency": "JPY"}], "0.curency", "currency"),
        (Tree, {"cents": 1, "parts": [{"cents": 2, "part": []}]}, "parts.0.part", "parts"),
        (Open, {"money": {"cents": 5, "cent": 1}, "note": "x"}, "money.cent", "cents"),
        (Legacy, {"dollars": 5, "cent": 1}, "cent", "cents"),
        (Line, {"cents": 5, "cent": 1}, "cent", "cents"),
        (Row, {"cents": 5, "cent": 1}, "cent", "cents"),
        (Payment, {"kind": "card", "cents": 5, "cent": 1}, "card.cent", "cents"),
    ],
)
def test_an_unknown_nested_field_is_refused(annotation, given, path, nearest):
    with pytest.raises(Refusal) as refused:
        program_of(holding(annotation)).first_state({"value": given})
    assert refused.value.detail == f"input.value.{path}: unknown field; did you mean {nearest!r}?"


def test_an_unknown_field_in_a_union_is_refused_in_plain_words():
    with pytest.raises(Refusal) as refused:
        program_of(holding(Money | Cash)).first_state({"value": {"cents": 5, "curency": "JPY"}})
    assert refused.value.detail.startswith("input.value.Money.curency: unknown field")


@pytest.mark.parametrize(
    ("annotation", "fault"),
    [
        (p.SecretStr, "value would be stored as asterisks"),
        (list[p.SecretBytes] | None, "value would be stored as asterisks"),
        (p.Secret[int], "value would be stored as asterisks"),
        (Hidden, "iban would be stored as asterisks"),
        (Annotated[str, p.Field(exclude=True)], "value is excluded"),
        (Annotated[str, p.Field(exclude_if=bool)], "value is excluded"),
        (Annotated[float, p.PlainSerializer(lambda v: round(v))], "value has a serializer"),
        (Summarised, "has a serializer"),
    ],
)
def test_a_field_that_would_not_be_stored_whole_is_an_error_at_load(annotation, fault):
    with pytest.raises(ValueError, match=fault):
        program_of(holding(annotation))
