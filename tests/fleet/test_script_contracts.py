"""Checks that the Lua scripts, their contracts and their Python wrappers agree."""

import re
from pathlib import Path

import pytest

from handrail import store
from handrail.store.redis.scripts import SCRIPTS, Script

STORE = Path(store.__file__).parent


def lua(script):
    return (STORE / "lua" / f"{script}.lua").read_text()


def contract(script):
    return re.match(r"(--.*\n)*", lua(script))[0]


@pytest.mark.parametrize("script", sorted(SCRIPTS))
def test_a_script_opens_with_its_arguments_and_replies(script):
    assert "arguments" in contract(script).lower()
    assert "replies" in contract(script).lower()


def test_each_script_has_one_wrapper_and_it_is_in_the_store():
    runs_script = re.compile(r'\.script[(,]\s*"(\w+)"')
    wrappers = [
        (script, file.is_relative_to(STORE))
        for file in STORE.parent.rglob("*.py")
        for script in runs_script.findall(file.read_text())
    ]
    assert sorted(wrappers) == [(script, True) for script in sorted(SCRIPTS)]


@pytest.mark.parametrize("script", ["commit", "accept"])
def test_a_contract_describes_each_named_argument(script):
    described = re.findall(r"^--   (\w+)(?:, (\w+))?  ", contract(script), re.MULTILINE)
    assert {name for names in described for name in names if name} == {*SCRIPTS[script].parameters}


def test_named_arguments_are_sent_in_the_order_in_which_the_script_names_them():
    script = Script("local ref, version,\n  lease = named_arguments()")
    assert script.bind(lease=None, version=0, ref="acme:t") == ["acme:t", 0, ""]
    with pytest.raises(KeyError, match="lease"):
        script.bind(ref="acme:t", version=0, leese=None)
    with pytest.raises(TypeError, match="extra"):
        script.bind(ref="acme:t", version=0, lease=None, extra=1)
