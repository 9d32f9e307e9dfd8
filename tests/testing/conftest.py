"""Isolates the tests of the test kit from each other."""

import os
import sys

import pytest
from click.testing import CliRunner

from handrail.cli import main


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Gives each test its own folder, variables and import path.

    `eval --model` sets variables, and loading a project adds its folder to the import path.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    before = dict(os.environ)
    for name in [n for n in before if n.startswith("HANDRAIL_") and n != "HANDRAIL_CACHE"]:
        del os.environ[name]
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def handrail():
    return lambda *words: CliRunner().invoke(main, words, catch_exceptions=False)
