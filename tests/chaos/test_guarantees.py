"""Checks that the tests and crash points that the manual's guarantees page cites exist."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest

from chaos.launcher import POINTS

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/concepts/guarantees.md").read_text()
SECTIONS = {text.partition("\n")[0]: text for text in PAGE.split("\n## ")[1:]}


@pytest.fixture(scope="module")
def suite():
    """Maps each test to its source, with its module's marks and the helpers that it calls."""
    found = {}
    for file in (ROOT / "tests").rglob("test_*.py"):
        body = ast.parse(file.read_text()).body
        marks = [ast.unparse(n) for n in body if isinstance(n, ast.Assign)]
        marks = "".join(line for line in marks if line.startswith("pytestmark"))
        kinds = ast.FunctionDef | ast.AsyncFunctionDef
        functions = {node.name: ast.unparse(node) for node in body if isinstance(node, kinds)}
        for name, source in functions.items():
            called = (text for other, text in functions.items() if f" {other}(" in source)
            found[name] = marks + "".join(called)
    return found


@pytest.mark.parametrize("guarantee", SECTIONS)
def test_a_guarantee_names_tests_that_always_run_and_can_fail(guarantee, suite):
    names = re.findall(r"`(test_\w+)`", SECTIONS[guarantee])
    assert names
    for name in names:
        assert re.search(r"\bassert\b|pytest\.raises", suite[name]), name
        assert not re.search(r"pytest\.(mark\.)?(skip|xfail|importorskip)", suite[name]), name


@pytest.mark.parametrize("name", POINTS)
def test_a_crash_point_is_at_a_function_that_exists(name):
    assert callable(pkgutil.resolve_name(POINTS[name].target))


def test_the_page_counts_the_crash_points():
    assert f"each of {len(POINTS)} points" in PAGE
