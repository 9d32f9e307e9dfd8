"""Tests that typed text is parsed by its field's schema, and never by how it looks."""

import pytest

from handrail.api.typed_input import Expected

TEXT, WHOLE, NUMBER, FLAG = ({"type": t} for t in ("string", "integer", "number", "boolean"))
SIZES = {"anyOf": [{"$ref": "#/$defs/S"}, {"type": "null"}], "$defs": {"S": {"enum": [1, 2]}}}


@pytest.mark.parametrize(
    ("schema", "typed", "value"),
    [
        *((TEXT, same, same) for same in ("3.10", "007", "true", "null", '"a"', '{"a": 1}', "１")),
        ({"anyOf": [NUMBER, TEXT]}, "3.10", "3.10"),
        (None, "20270102001", "20270102001"),
        (None, '{"id": 7}', {"id": 7}),
        (WHOLE, " －０１２ ", -12),
        (WHOLE, "3.0", 3),
        (WHOLE, str(2**63 - 1), 2**63 - 1),
        (NUMBER, "３．５", 3.5),
        *((FLAG, word, True) for word in ("yes", "Yes", "是", "true")),
        *((FLAG, word, False) for word in ("no", "否", "FALSE")),
        ({"enum": ["yes", "1"]}, "yes", "yes"),
        (SIZES, "2", 2),
    ],
)
def test_text_is_read_as_the_fields_type(schema, typed, value):
    assert repr(Expected(schema).read(typed)) == repr(value)


@pytest.mark.parametrize(
    ("schema", "typed", "why"),
    [
        (WHOLE, "1,000", "not of type 'integer'"),
        (WHOLE, "3.5", "3.5 is not of type 'integer'"),
        (WHOLE, "yes", "'yes' is not of type 'integer'"),
        (NUMBER, "1e999", "not of type 'number'"),
        (WHOLE | {"maximum": 5}, "6", "greater than the maximum"),
        (FLAG, "1", "not of type 'boolean'"),
        ({"type": "object"}, '{"a": ', "not of type 'object'"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_cause(schema, typed, why):
    with pytest.raises(ValueError, match=why):
        Expected(schema).read(typed)


def test_choices_are_found_behind_a_reference():
    assert (Expected(SIZES).kind, Expected(SIZES).choices) == ("choice", ["1", "2"])
