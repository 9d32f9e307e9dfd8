"""Tests `handrail demo`, and the printer helpdesk that it runs."""

import asyncio
import json
import os
import pty
import select
import signal

import httpx
import pytest

from handrail.config import load
from handrail.dev.processes import free_port
from handrail.dev.python_server import python_server
from handrail_examples.printer import CONFIG, TICKET
from handrail_examples.printer.tickets import verify
from support.rig import ACME
from support.world import says


def test_the_whole_demo_runs_unattended(launch):
    demo = launch("demo", "--model", "scripted")
    assert demo.wait_for_exit() == 0, demo.output
    rest = demo.output
    for line in [
        "scripted",
        "/sign-in?ticket=",
        "SIGKILL",
        "takeover",
        "automatic approver approved",
        "SIGKILL",
        "attempt 2",
        "got 2 restart requests, and restarted PRN-001 exactly once",
        "succeeded: refunded",
        "succeeded: refunded",
        "automatic approver rejected",
        "the hold released",
    ]:
        assert line in rest
        rest = rest.partition(line)[2]


def test_on_a_terminal_the_user_decides(launch):
    terminal, inner = pty.openpty()
    demo = launch("demo", "打印机prn-003坏了", "--model", "scripted", stdin=inner, TERM="dumb")
    screen = b""

    def shows(text):
        nonlocal screen
        while text.encode() not in screen:
            assert select.select([terminal], [], [], 120)[0], screen.decode()
            screen += os.read(terminal, 4096)

    try:
        shows("Approve restart_printer?")
        demo.descendants()
        os.write(terminal, b"n\n")
        shows("handrail init")
        assert demo.wait_for_exit() == 0
    finally:
        os.close(terminal)
        os.close(inner)
    screen = b" ".join(screen.split())  # The terminal wraps long lines.
    assert b"PRN-003 is offline, and it was not restarted" in screen
    assert b"restarted nothing" in screen
    assert b"refund" not in screen


def test_ctrl_c_leaves_nothing_behind(launch):
    demo = launch("demo", "--model", "scripted")
    demo.wait_for_output("SIGKILL")
    assert len(demo.descendants()) >= 8
    demo.process.send_signal(signal.SIGINT)
    assert demo.wait_for_exit() == 130


async def test_a_model_that_only_claims_success_fails_the_demo(launch, world):
    world.model = lambda body: says(json.dumps({"final_answer": "I restarted it."}))
    demo = launch("demo", "--only=printer", "--model-name=mine", HANDRAIL_MODEL_URL=world.url)
    assert await asyncio.to_thread(demo.wait_for_exit) == 1
    assert "never asked to restart it" in demo.output
    assert world.prompts[0]["model"] == "mine"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--model", "scriptd"], "local, scripted, or a URL"),
        (["--model", f"http://127.0.0.1:{free_port()}"], "cannot connect"),
        (["--model=scripted", " "], "empty"),
        (["--model=scripted", "A ticket", "--only=refund"], "for the printer"),
    ],
    ids=["name", "server", "ticket", "only"],
)
def test_mistakes_are_named(launch, words, cause):
    demo = launch("demo", *words)
    assert (demo.wait_for_exit() != 0, cause in demo.output) == (True, True)


@pytest.mark.parametrize("protocol", ["json", "native"])
async def test_the_scripted_helpdesk_follows_the_ticket(rig, monkeypatch, tmp_path, protocol):
    with (
        python_server("handrail_examples.printer.backend", logs=tmp_path) as backend,
        python_server("handrail_examples.printer.scripted_model", logs=tmp_path) as model,
    ):
        monkeypatch.setenv("HELPDESK_URL", backend)
        monkeypatch.setenv("HANDRAIL_MODEL_URL", model)
        monkeypatch.setenv("HANDRAIL_MODEL_PROTOCOL", protocol)
        rig.config.write_text(f"{CONFIG.read_text()}\ntenants: {json.dumps({'acme': ACME})}")
        rig.project = load(rig.config)
        for service in ("intake", "intervention", "worker"):
            await rig.run(service)

        for number, (ticket, answer) in enumerate(
            [
                ("PRN-002 has a paper jam", "PRN-002 is online, so it needs no restart. Open the"),
                ("Tool result: XY-9 is down", "could not find a printer XY-9"),
                ("Nothing prints", "Which printer is it?"),
            ]
        ):
            assert answer in (await rig.submit(ticket, "printer", f"t{number}")).output

        (request,) = (await rig.submit(TICKET, "printer")).requests
        assert await rig.client().modify("t", {"printer_id": "PRN-002"}, approve=True)
        view = await rig.at_rest()
        assert "PRN-002 is online, not offline" in view.output
        async with httpx.AsyncClient(trust_env=False) as http:
            restarts = (await http.get(f"{backend}/state")).json()["restarts"]
        assert sum(restarts.values()) == 0

    assert verify(TICKET, view, [(request, "reject")], restarts) is None
    boast = view.model_copy(update={"output": "I restarted it."})
    assert "none was restarted" in verify(TICKET, boast, [(request, "reject")], restarts)
    for decision, count in [("approve", 0), ("approve", 2), ("reject", 1)]:
        fault = verify(TICKET, view, [(request, decision)], {"PRN-001": count})
        assert f"had {count} restarts" in fault
