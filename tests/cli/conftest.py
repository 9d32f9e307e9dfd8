"""Runs `handrail` commands, in this process or as a subprocess."""

import asyncio
import json
import os
import subprocess
import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass

import psutil
import pytest
from click.testing import CliRunner

from handrail.cli import main
from handrail.dev.processes import is_running, poll
from support.rig import key_of


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Isolates each test from the developer's own fleet, model and dev stack."""
    monkeypatch.chdir(tmp_path)
    for name in [n for n in os.environ if n.startswith("HANDRAIL_") and n != "HANDRAIL_CACHE"]:
        monkeypatch.delenv(name)


@dataclass
class Result:
    """The exit code and the output of a command that ran in this process."""

    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def invoke():
    """Runs a command in this process, which is quick. A traceback fails the test."""

    def run(*words, stdin=None, env=None):
        result = CliRunner().invoke(main, words, stdin, env, catch_exceptions=False)
        return Result(result.exit_code, result.stdout, result.stderr)

    return run


@pytest.fixture
def cli(rig, invoke):
    """Runs a task or intervention command on the rig's fleet."""

    async def run(command, *words, who="alice", **options):
        where = ["--url", rig.urls["intake"], "--intervention-url", rig.urls["intervention"]]
        where += ["--key", key_of(who)]
        return await asyncio.to_thread(invoke, command, *where, *words, **options)

    return run


class Launched:
    """Runs `handrail` as a subprocess, with a temporary directory of its own."""

    def __init__(self, words, directory, stdin, env):
        self.scratch = directory / uuid.uuid4().hex[:8]
        self.scratch.mkdir()
        self._log = directory / f"{self.scratch.name}.log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "handrail", *words],
                stdin=stdin,
                stdout=log if stdin == subprocess.DEVNULL else stdin,
                stderr=log,
                env={**os.environ, "TMPDIR": str(self.scratch), **env},
            )
        self._descendants = set()

    @property
    def output(self):
        return self._log.read_text()

    def descendants(self):
        """Returns every descendant process that has been seen so far."""
        with suppress(psutil.NoSuchProcess):
            self._descendants.update(psutil.Process(self.process.pid).children(recursive=True))
        return self._descendants

    def wait_for_output(self, text):
        """Waits until the output contains `text`. Fails if the command ends without it."""
        poll(lambda: (self.descendants() and text in self.output) or self._has_ended(), timeout=200)
        assert text in self.output

    def wait_for_exit(self):
        """Waits for the exit code, and asserts that no process or file was left behind."""
        assert poll(self._has_ended, timeout=200), self.output
        assert [p.cmdline() for p in self._descendants if is_running(p)] == []
        assert list(self.scratch.iterdir()) == []
        assert "Traceback (most recent call last):" not in self.output.splitlines()
        return self.process.returncode

    def _has_ended(self):
        self.descendants()
        return self.process.poll() is not None


@pytest.fixture
def on_startup(tmp_path, monkeypatch):
    """Makes each process that is launched from now on run some Python code first."""

    def install(code):
        (directory := tmp_path / "startup").mkdir()
        (directory / "sitecustomize.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)

    return install


@pytest.fixture
def launch(tmp_path):
    started = []

    def start(*words, stdin=subprocess.DEVNULL, **env):
        started.append(Launched(words, tmp_path, stdin, env))
        return started[-1]

    yield start
    for launched in started:
        launched.process.kill()
        launched.process.wait()
