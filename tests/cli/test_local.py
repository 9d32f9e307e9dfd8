"""Tests `init` and `dev`, as a newcomer uses them."""

import json
import re
import signal
import stat
from pathlib import Path

import httpx
import pytest

from handrail.cli import local_model
from handrail.dev.processes import free_port

DEV_FILE = Path(".handrail/dev.json")


@pytest.fixture
def project(invoke, monkeypatch):
    assert invoke("init", "my project").code == 0
    monkeypatch.chdir("my project")


def start_dev(launch):
    ports = ["--port", str(free_port()), "--intervention-port", str(free_port())]
    dev = launch("dev", "--model", "scripted", *ports)
    dev.wait_for_output("Ready.")
    return dev


def test_init_overwrites_nothing(invoke):
    Path("README.md").write_text("mine")
    result = invoke("init", ".")
    assert (result.code, "README.md" in result.err) == (1, True)
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [("README.md", "mine")]


def test_from_init_to_an_answer_across_a_restart(project, invoke, launch):
    assert launch("check", "--offline").wait_for_exit() == 0
    dev = start_dev(launch)
    assert "scripted" in dev.output
    assert stat.S_IMODE(DEV_FILE.stat().st_mode) == 0o600
    assert Path(".handrail/.gitignore").read_text() == "*\n"
    key = json.loads(DEV_FILE.read_text())["api_key"]
    for printed in (dev.output, invoke("console").out):
        link = re.search(r"http\S+ticket=\S+", printed)[0]
        first, again = (httpx.Client(follow_redirects=True, trust_env=False) for _ in range(2))
        with first, again:
            pages = [browser.get(link) for browser in (first, again)]
        assert ["developer · default" in page.text for page in pages] == [True, False]
        assert (key.partition(".")[0] in printed, pages[0].url.query) == (False, b"")
    assert invoke("submit", "printer", "PRN-001 will not connect", "--id=a", "--wait").code == 3

    check, second = launch("check"), launch("dev", "--model", "scripted")
    assert (check.wait_for_exit(), "1 found" in check.output) == (0, True)
    assert (second.wait_for_exit(), "in use" in second.output, DEV_FILE.exists()) == (1, True, True)
    dev.process.send_signal(signal.SIGINT)
    assert (dev.wait_for_exit(), DEV_FILE.exists()) == (0, False)

    dev = start_dev(launch)
    assert json.loads(DEV_FILE.read_text())["api_key"] == key
    assert invoke("approve", "a", "--as", "alice").code == 0
    watched = invoke("watch", "a")
    assert (watched.code, "alice approved" in watched.out) == (0, True)
    assert "PRN-001 was offline. I restarted it" in watched.out

    # The worker of `dev` is suspended, so only the worker started by hand can run this task.
    (own_worker,) = (p for p in dev.descendants() if p.is_running() and "worker" in p.cmdline())
    own_worker.suspend()
    launch("worker")
    assert invoke("submit", "printer", "Is PRN-002 fine?", "--wait").code == 0
    own_worker.resume()
    dev.process.terminate()
    assert (dev.wait_for_exit(), DEV_FILE.exists()) == (0, False)


def test_dev_shows_errors_and_ends_when_a_service_dies(project, invoke, launch):
    tools = Path("helpdesk.py")
    tools.write_text(tools.read_text().replace('.get(printer_id, "unknown")', "[printer_id]"))
    dev = start_dev(launch)
    invoke("submit", "printer", "XY-9 is down", "--wait")
    dev.wait_for_output("KeyError: 'XY-9'")
    assert "started" not in dev.output

    next(p for p in dev.descendants() if p.is_running() and "worker" in p.cmdline()).kill()
    assert (dev.wait_for_exit(), "worker died" in dev.output, DEV_FILE.exists()) == (1, True, False)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "handrail init"),
        ("agents: {}", "does not use ${HANDRAIL_MODEL_URL}"),
        ("modles: {default: {url: '${HANDRAIL_MODEL_URL}'}}", "did you mean 'models'?"),
    ],
)
def test_dev_names_a_mistake_before_it_starts_servers(launch, config, cause):
    if config:
        Path("handrail.yaml").write_text(config)
    dev = launch("dev", "--model", "scripted")
    assert (dev.wait_for_exit() != 0, cause in dev.output) == (True, True)
    assert not Path(".handrail/redis").exists()


@pytest.mark.parametrize(
    ("words", "package"),
    [
        (["test"], "pytest"),
        (["dev", "--model", "local"], "py-rattler"),
        (["demo", "--model", "local"], "py-rattler"),
    ],
    ids=["test", "dev", "demo"],
)
def test_a_package_that_the_image_lacks_is_named(project, launch, on_startup, words, package):
    on_startup("import sys; sys.modules.update(pytest=None, rattler=None, huggingface_hub=None)")
    command = launch(*words, HANDRAIL_CACHE=str(Path("empty-cache").absolute()))
    assert command.wait_for_exit() == 1
    assert f"pip install {package}" in command.output


@pytest.mark.parametrize(
    ("given", "fetched", "chosen"),
    [("scripted", True, "scripted"), (None, True, "local"), (None, False, "scripted")],
)
def test_the_choice_of_model_without_a_terminal(monkeypatch, given, fetched, chosen):
    monkeypatch.setattr(local_model, "is_fetched", lambda: fetched)
    monkeypatch.setattr(local_model, "has_terminal", lambda: False)
    assert local_model.choose(given) == chosen
