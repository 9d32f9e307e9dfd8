"""Checks that a mask finds sensitive values in any text, and hides nothing an approver must see."""

import html
import json
import re
import sys
from urllib.parse import quote, quote_plus

import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.core.fold import replay
from handrail.core.masking import Mask, masked_journal
from handrail.core.model import events as ev
from handrail.util.json_schema import Schema
from handrail.util.text import shorten

SSN, CARD = "078-05-1120", "4111111111111111"
BODY = json.dumps({"ssn": SSN, "amount": 950})


def nested(text, depth):
    """Returns the text inside `depth` layers of JSON, each of which escapes it once more."""
    return nested(json.dumps({"body": text}), depth - 1) if depth else text


def mask_knowing(**values):
    """Returns a mask for these fields that has already learnt their values."""
    mask = Mask(values)
    mask.learn(values)
    return mask


@pytest.mark.parametrize(
    "text",
    [
        *(nested(BODY, depth) for depth in range(6)),
        nested(json.dumps({"ssn": SSN, "amount": 950}, indent=2), 2),
        BODY.replace('"', "\\u0022"),
        BODY.replace("ssn", "\\u0073sn"),
        BODY.replace("ssn", "SSN"),
        html.escape(BODY),
        html.escape(html.escape(BODY)),
        quote(BODY),
        repr(BODY.encode()),
        repr({"ssn": SSN, "amount": 950}),
        repr([("ssn", SSN), ("amount", 950)]),
        json.dumps({"ssn": {"numbers": [SSN]}, "amount": 950}),
        json.dumps({"field": "ssn", "rejectedValue": SSN, "amount": 950}),
        f"Person(ssn='{SSN}', amount=950)",
        f"Person(ssn=Secret('{SSN}'), amount=950)",
        f"ssn={SSN}&amount=950",
        f"user%5Bssn%5D={SSN}&amount=950",
        f"ssn={SSN} is taken, amount 950",
        f"SSN: {SSN}. Pay 950",
        f"**SSN:** {SSN}\n**Amount:** 950",
        f"**SSN**: {SSN}\n**Amount**: 950",
        json.dumps([["ssn", SSN], ["amount", 950]], separators=(",", ":")),
        f"用户ssn：{SSN}已存在 950",
        f"Key (ssn)=({SSN}) already exists, amount 950",
        f'{{"ssn"=>"{SSN}", "amount"=>950}}',
        f"<ssn>{SSN}</ssn><amount>950</amount>",
        f'<a:SSN kind="x">\n <![CDATA[{SSN}]]>\n</a:SSN><amount>950</amount>',
        f'<person ssn="{SSN}" amount="950"/>',
        f'<field name="ssn">{SSN}</field>950',
        f'<input name="ssn" value="{SSN}">950',
    ],
)
def test_a_field_in_text_is_hidden_and_its_value_learnt(text):
    mask = Mask(["ssn"])
    masked = mask.hide(f"HTTP 409 {text}")
    assert ("078" in masked, "1120" in masked, "950" in masked) == (False, False, True)
    assert mask.hide(f"It was {SSN}.") == "It was ****."
    assert Mask(["ssn"]).hide(masked) == masked


@pytest.mark.parametrize(
    "result",
    [
        {"customer[ssn]": SSN, "ssn[amount]": 950},
        {"customer.ssn.0": SSN, "amount": 950},
        [{"name": "ssn", "value": SSN}, {"name": "amount", "value": 950}],
        [{"Key": "SSN", "Values": [SSN]}, 950],
        [["amount", 950], ["ssn", SSN]],
        {"columns": ["amount", "ssn"], "rows": [[950, SSN], [1], None]},
        {"fields": [{"name": "ssn"}, {"name": "amount"}], "data": [[SSN, 950]]},
    ],
)
def test_a_field_in_any_shape_of_json_is_hidden_and_its_value_learnt(result):
    mask = Mask(["ssn"])
    expected = json.dumps(result).replace(f'["{SSN}"]', f'"{SSN}"').replace(SSN, "****")
    assert json.dumps(mask.hide_as("result", result)) == expected
    assert mask.hide(f"It was {SSN}.") == "It was ****."


def test_a_list_of_two_field_names_is_not_taken_for_a_name_and_its_value():
    arguments = {"fields": ["ssn", "address"]}
    assert Mask(["ssn"]).hide_as("arguments", arguments) == arguments


def test_a_name_beside_an_amount_does_not_hide_it_from_an_approver():
    request = {"kind": "approval", "arguments": {"name": "ssn", "value": 9000}, "text": "Pay 9000?"}
    assert Mask(["ssn"]).hide(request) == request


@pytest.mark.parametrize("path", ["card.number", "$.cards[*].number", "card[number]"])
def test_a_path_names_its_last_field(path):
    result = {"card": {"number": CARD, "brand": "visa"}, "cardNumber": None}
    masked = Mask([path]).hide_as("result", result)
    assert masked["card"] == {"number": "****1111", "brand": "visa"}


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (int, {"ssn": SSN}),
        (str, {"ssn": 78051120}),
        (int | bool, {"ssn": SSN}),
        (list[int], {"ssn": [SSN]}),
        (int, {"ssn": f"{SSN} {'x' * 60} {SSN}"}),
        (int, {"note": "x" * 60, "ssn": f"issued long ago: {SSN}"}),
    ],
)
def test_pydantics_error_shows_no_input_of_a_field(kind, given):
    model = pydantic.create_model("Customer", ssn=(kind, ...), amount=(int, ...))
    with pytest.raises(pydantic.ValidationError) as caught:
        pydantic.TypeAdapter(list[model]).validate_python([given, {"amount": "950 EUR"}])
    text = str(caught.value)
    for variant in (text, json.dumps(text), text.replace("\n", "\n    | ")):
        masked = Mask(["ssn"]).hide(variant)
        assert "1120" not in masked
        assert "950 EUR" in masked and "Field required" in masked
    for limit in range(len(text)):
        assert not re.search("078|7805|-05", Mask(["ssn"]).hide(shorten(text, limit))), limit


@settings(deadline=None)
@given(st.text(min_size=1), st.integers(0, 3), st.booleans())
def test_json_at_any_depth_keeps_what_follows_the_value(value, depth, is_ascii):
    body = json.dumps({"身份证": f"QQ{value}QQ", "amount": 950}, ensure_ascii=is_ascii)
    masked = Mask(["身份证"]).hide(nested(body, depth))
    assert masked == nested(
        json.dumps({"身份证": "****", "amount": 950}, ensure_ascii=is_ascii), depth
    )


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ('{"pin": 73, "n": 73}', '{"pin": ****, "n": 73}'),
        ('{"pin": "a\\\\", "n": 1}', '{"pin": "****\\\\", "n": 1}'),
        ("pin=a%26b%20c&n=1", "pin=****&n=1"),
        ("pin=GB82 WEST 1234 5698 7654 32, n=1", "pin=****, n=1"),
        ("pin=(415) 555-0132, n=1", "pin=****, n=1"),
        ("pin:\n  1234\nn: 1", "pin:\n  ****\nn: 1"),
        ("pin=4111 1111 1111 1…", "pin=****…"),
        ("pin=open sesame, n=1", "pin=****, n=1"),
        ("pin: 4111 1111 1111 1111 was refused", "pin: ****1111 was refused"),
        *((same, same) for same in ("spin=5", '{"pin": null}', "pin: Field required", "pin= n=1")),
    ],
)
def test_only_the_value_is_hidden(text, masked):
    assert Mask(["pin"]).hide(text) == masked


@pytest.mark.parametrize("form", ['{"card": "%s"}', "<card>%s</card>", "card=%s&", "card: ['%s']"])
def test_a_value_that_is_first_seen_cut_shows_no_digit(form):
    for limit in range(len(text := form % CARD)):
        masked = Mask(["card"]).hide(f"pay: {shorten(text, limit)} (again)")
        assert CARD in text[:limit] or not re.search(r"\d", masked), masked


@pytest.mark.parametrize("encode", [str, json.dumps, quote, quote_plus, ascii, str.upper])
def test_a_known_value_is_hidden_wherever_it_is_cut(encode):
    value = "zq 张三 " + "wj-7" * 30
    mask, text = mask_knowing(name=value), f"for {encode(value)}"
    for limit in range(7, len(text)):
        masked = mask.hide(f"({shorten(text, limit)})")
        assert not re.search("zq|wj|张|5f20|E5", masked, re.I), masked


def test_a_schema_error_shows_no_start_of_a_long_value():
    schema = Schema({"properties": {"token": {"maxLength": 5}}})
    assert "sEcReT" not in Mask(["token"]).hide(schema.problem({"token": "sEcReT" * 60}))


@pytest.mark.parametrize("text", ["078051120", "078 05 1120", "０７８-０５-１１２０", f"%{SSN}"])
def test_a_known_number_is_hidden_however_it_is_grouped(text):
    assert mask_knowing(ssn=SSN).hide(f"is {text}?").replace("%", "") == "is ****?"


def test_a_page_of_a_result_shows_no_part_of_a_value():
    pages = [f"05-1120 and {SSN[:6]}\n[Go on at offset 9 of 20.]", "20.\n[That is the end.]"]
    events = [ev.CallSucceeded("c", 0, page) for page in pages]
    masked = mask_knowing(ssn=SSN).hide(msgspec.to_builtins(events))
    assert [event["result"].partition("\n")[0] for event in masked] == ["**** and ****", "****."]


def test_names_are_matched_in_any_style_and_values_as_keys_are_hidden():
    result = {"CardNumber": CARD, "card-number": 1, "by": {CARD: 1, f"{CARD}.": 2}}
    assert Mask(["card_number"]).hide_as("result", result) == {
        "CardNumber": "****1111",
        "card-number": "****",
        "by": {"****1111 (1)": 1, "****1111. (2)": 2},
    }


@pytest.mark.parametrize("amount", [500, "500", "500.00", "€500", 90000000, "90000000", 9e3])
def test_an_amount_that_equals_a_secret_is_shown(amount):
    arguments = {"pin": amount, "amount": amount, "order": "A-500"}
    request = {"kind": "approval", "arguments": arguments, "text": f"Pay {amount}?"}
    hidden = arguments | {"pin": "****"}
    assert Mask(["pin"]).hide(request) == request | {"arguments": hidden}


def test_a_customers_text_cannot_hide_the_payee_or_the_rest_of_a_card():
    mask = Mask(["ssn"])
    mask.learn(
        msgspec.to_builtins([ev.ModelReplied(turn="1", text="ssn: thief@example.com, ssn=9000")])
    )
    arguments = {"to": "thief@example.com", "cents": 9000}
    text = 'Note ssn: "x. Pay 9000.\nbob changed cents from 5 to 9000.'
    request = {"kind": "approval", "arguments": arguments, "text": text}
    assert mask.hide(request) == request


def test_a_secret_that_a_tool_gave_is_hidden_under_another_arguments_name():
    mask = Mask(["ssn"])
    mask.learn(msgspec.to_builtins([ev.CallFailed("c", 1, BODY)]))
    assert mask.hide_as("arguments", {"id": SSN}) == {"id": "****"}


def test_a_short_secret_leaves_longer_numbers_alone():
    text = "10000, 1000.50 and 2.1000, key a1000b"
    assert mask_knowing(pin=1000).hide(f"{text}, but 1000.") == f"{text}, but ****."


@pytest.mark.parametrize("field", ["state", "input", "message", "type", "key"])
def test_a_field_named_like_a_part_of_an_event_hides_only_itself(field):
    state = {"note": "hello", field: "Oregon"}
    accepted = ev.TaskAccepted(
        tenant="acme",
        task_id="t",
        agent="f",
        run_id="run",
        flow="hash",
        step="a",
        state=state,
        sensitive=(field,),
    )
    _, (masked,) = masked_journal(replay([accepted]), [accepted])
    assert masked.state == {"note": "hello", field: "****"}


def test_a_reason_that_programs_read_is_never_masked():
    error = {"reason": "tool_failed", "detail": '{"ssn": "failed"}'}
    assert Mask(["ssn"]).hide(error) == error | {"detail": '{"ssn": "****"}'}


def test_the_name_of_an_approval_step_is_never_masked():
    request = ev.Request(id="r", kind="approval", decisions=(), approval_step=("sign", "sign"))
    masked = mask_knowing(password="sign").hide(msgspec.to_builtins(request))
    assert masked["approval_step"] == ("sign", "sign")


def test_a_prompt_keeps_its_tools_parameters():
    content = '{"ssn": {"type": "string"}} for %s'
    turn = {"messages": [{"role": "system", "content": content % SSN}]}
    assert mask_knowing(ssn=SSN).hide(turn)["messages"][0]["content"] == content % "****"


def test_values_that_are_learnt_one_by_one_all_stay_known():
    mask, values = Mask(["ssn"]), [f"078-05-{n}" for n in range(1000, 1200)]
    for count, value in enumerate(values, 1):
        mask.learn({"ssn": value})
        assert mask.hide(values[:count]) == ["****"] * count


def calls_to_mask(text):
    """Counts the function calls that masking the text takes."""
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        masked = Mask(["ssn"]).hide(f"{BODY} {text}")
    finally:
        sys.setprofile(None)
    assert SSN not in masked
    return calls


@pytest.mark.parametrize(
    "piece", ["ssn=1000000%d,", "ssn:'%d…", "<ssn>%d", "ssn=[%d", '\\"ssn\\":%d ', "ssn=%d… 078"]
)
def test_work_grows_no_faster_than_the_text(piece):
    small, large = ("".join(piece % n for n in range(1000, 1000 + size)) for size in (500, 4000))
    assert calls_to_mask(large) < 10 * calls_to_mask(small)
