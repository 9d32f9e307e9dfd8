"""Checks that a workflow is refused under a pydantic whose core schemas have changed."""

import pydantic
import pytest

from handrail.sdk import State, Workflow, state_schema
from handrail.sdk.pydantic_check import require_compatible_pydantic
from handrail.util.errors import IncompatibleLibrary


@pytest.fixture(autouse=True)
def not_yet_checked():
    require_compatible_pydantic.cache_clear()


def test_the_installed_pydantic_passes_and_is_checked_only_once():
    Workflow("first", State)
    Workflow("second", State)
    assert require_compatible_pydantic.cache_info().misses == 1


# Forgetting a kind of node has the same effect as pydantic renaming it.
@pytest.mark.parametrize(
    ("forgotten", "cause"),
    [
        ("_VALIDATOR_TYPES", "cannot skip validators"),
        ("_RECORD_TYPES", "raised ValidationError"),
        ("_CONSTRAINTS", "raised"),
        ("_FIELD_LIST_TYPES", "raised KeyError"),
    ],
)
def test_a_changed_layout_is_an_error_that_names_the_version(monkeypatch, forgotten, cause):
    monkeypatch.setattr(state_schema, forgotten, set())
    with pytest.raises(IncompatibleLibrary, match=f"pydantic {pydantic.VERSION}: .*{cause}"):
        Workflow("flow", State)
