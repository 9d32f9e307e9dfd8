"""The manual's page of guarantees against the suite."""

import re
from pathlib import Path

from chaos.launcher import POINTS

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/concepts/guarantees.md").read_text()


def test_every_guarantee_names_tests_that_exist():
    sources = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    defined = set(re.findall(r"^(?:async )?def (test_\w+)", sources, re.MULTILINE))
    sections = [re.findall(r"`(test_\w+)`", section) for section in PAGE.split("\n## ")[1:]]
    assert sections and all(sections)
    assert {name for named in sections for name in named} - defined == set()


def test_the_page_counts_the_crash_points():
    assert f"each of {len(POINTS)} points" in PAGE
