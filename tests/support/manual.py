"""Follows a page of the manual as a reader would: saves its files, and runs its commands.

A code block whose info string has `title="NAME"` is a file. In a `console` block, a line that
starts with `$ ` is a command, and the lines below it are its whole output. A line of `...` stands
for any number of lines. Times, ports and generated ids may differ from those on the page.
"""

import asyncio
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]

_BLOCK = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# A command ends at the first line break that is not inside single quotes.
_COMMAND = re.compile(r"^\$ ((?:[^'\n]|'[^']*')*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_VARYING = {
    r"\d{4}-\d\d-\d\d": "<date>",
    r"\d\d:\d\d:\d\d": "<time>",
    r"(?<=127\.0\.0\.1:)\d+": "<port>",
    r"(?<=ticket=)\S+": "<ticket>",
    r"(?<=passed in )[\d.]+s": "<duration>",
    r"\b[0-9a-f]{20,32}\b|(?<=idempotency key )[0-9a-f]{8}": "<id>",
    r" +(?=\[100%\])": " ",
}
_REQUEST_ID = re.compile(r"\b[0-9a-f]{20}\b")


@dataclass(frozen=True)
class File:
    name: str
    text: str


@dataclass(frozen=True)
class Command:
    line: str
    output: str

    def is_shown(self, actual):
        """Returns True if `actual` is the output that the page shows."""
        lines = _normalised(self.output).splitlines()
        pattern = "".join(r"(?:.*\n)*" if s == "..." else re.escape(s) + "\n" for s in lines)
        return bool(re.fullmatch(pattern, _normalised(actual)))

    def check(self, actual):
        assert self.is_shown(actual), (
            f"$ {self.line}\nThe page shows:\n{self.output}\nThe command printed:\n{actual}"
        )


def _normalised(output):
    for pattern, name in _VARYING.items():
        output = re.sub(pattern, name, output)
    return "".join(f"{line.rstrip()}\n" for line in output.strip().splitlines())


def blocks(text):
    """Returns the info string and the content of each code block."""
    return _BLOCK.findall(text)


def steps(text):
    """Yields the page's files and commands, in order."""
    for info, block in blocks(text):
        if title := re.search(r'title="(.+)"', info):
            yield File(title[1], block)
        elif info == "console":
            assert _COMMAND.sub("", block) == "", f"cannot read the commands in:\n{block}"
            yield from (Command(*found) for found in _COMMAND.findall(block))


class Shell:
    """Runs commands in Bash. A `cd` or an `export` holds for later commands, and for the test."""

    def __init__(self, directory, monkeypatch):
        self._monkeypatch = monkeypatch
        self._state = directory / ".shell-state"
        self._request_ids = {}
        monkeypatch.chdir(directory)
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in list(os.environ):
            if name.startswith(("HANDRAIL_", "PYTEST_")) and name != "HANDRAIL_CACHE":
                monkeypatch.delenv(name)
        # A reader's `handrail test` has none of the plugins that this suite uses.
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    async def run(self, line):
        """Returns what the command printed, on both of its streams."""
        script = f"{self._with_real_ids(line)}\nenv -0 > '{self._state}'"
        process = await asyncio.create_subprocess_exec(
            *("bash", "-c", script),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output, _ = await process.communicate()
        env = dict(entry.split("=", 1) for entry in self._state.read_text().split("\0")[:-1])
        self._monkeypatch.chdir(env["PWD"])
        for name, value in env.items():
            if name != "SHLVL" and os.environ.get(name) != value:
                self._monkeypatch.setenv(name, value)
        return output.decode()

    async def words(self, line):
        """Returns a simple command's words, as Bash expands them."""
        return (await self.run(f"printf '%s\\0' {line}")).split("\0")[:-1]

    def check(self, command, actual):
        """Checks the output. Later commands get the real id where they quote a request's id."""
        command.check(actual)
        shown, real = _REQUEST_ID.findall(command.output), _REQUEST_ID.findall(actual)
        self._request_ids.update(zip(shown, real, strict=False))

    def _with_real_ids(self, line):
        return _REQUEST_ID.sub(lambda found: self._request_ids[found[0]], line)
