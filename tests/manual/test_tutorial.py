"""Follows the tutorial against a real `handrail dev`, and compares the Chinese page with it."""

import asyncio
import shlex
import signal
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest

from handrail.dev.processes import free_port
from handrail.dev.python_server import python_server
from support.manual import ROOT, Command, File, Shell, blocks, steps

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
CHINESE = (ROOT / "docs/quickstart.zh.md").read_text()
READERS_MODEL = "http://127.0.0.1:8000"


@asynccontextmanager
async def dev_terminal(line):
    """Runs `handrail dev`, yields what it prints as it starts, and ends it with Ctrl-C."""
    ports = ["--port", str(free_port()), "--intervention-port", str(free_port())]
    dev = await asyncio.create_subprocess_exec(
        *shlex.split(line),
        *ports,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        try:
            welcome = await dev.stdout.readuntil(b"Ctrl-C stops everything.\n")
        except asyncio.IncompleteReadError as ended:
            pytest.fail(f"`{line}` ended:\n{ended.partial.decode()}")
        yield welcome.decode()
    finally:
        if dev.returncode is None:
            dev.send_signal(signal.SIGINT)
        rest, _ = await dev.communicate()
    assert dev.returncode == 0, rest.decode()


@pytest.fixture
def model_url(tmp_path):
    """Stands in for the model server that the reader has in the last step."""
    with python_server("handrail_examples.printer.scripted_model", logs=tmp_path) as url:
        yield url


async def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch, model_url):
    (clone := tmp_path / "clone").mkdir()
    shell = Shell(clone, monkeypatch)
    install, *rest = steps(TUTORIAL)
    assert install.line == "uv tool install ."  # This environment has Handrail already.

    async with AsyncExitStack() as first_terminal:
        for step in rest:
            match step:
                case File(name, text):
                    await asyncio.to_thread(Path(name).write_text, text)
                case Command(line) if line.startswith("handrail dev"):
                    await first_terminal.aclose()
                    dev = dev_terminal(line.replace(READERS_MODEL, model_url))
                    step.check(await first_terminal.enter_async_context(dev))
                case Command(line):
                    shell.check(step, await shell.run(line))
        assert "Earlier refunds: 5." in await shell.run("handrail show refund-3")
    assert (tmp_path / "shop/payments.txt").read_text() == "paid 4200 cents for A-1\n"


def test_the_chinese_page_has_the_same_code_and_commands():
    english = blocks(TUTORIAL)
    assert blocks(CHINESE)[: len(english)] == english
    assert list(steps(CHINESE)) == list(steps(TUTORIAL))


@pytest.mark.parametrize(
    ("shown", "printed", "agrees"),
    [
        ("paid\n", "paid\npaid\n", False),
        ("paid 4200\n", "paid 4201\n", False),
        ("", "Error\n", False),
        ("a\n...\nd\n", "a\nb\nc\nd\n", True),
        ("a\n...\nd\n", "a\nb\nc\n", False),
        ("at 2027-01-04 15:48:34\n", "at 2031-12-01 09:00:00\n", True),
    ],
)
def test_output_must_be_as_shown_except_for_gaps_and_times(shown, printed, agrees):
    assert Command("true", shown).is_shown(printed) == agrees
