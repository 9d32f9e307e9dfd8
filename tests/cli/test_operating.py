"""Tests the operators' commands, such as bulk actions, pauses, forks and erasure."""

import asyncio
import json
import os
import pty

import pytest
from aiohttp import web

from handrail.api import admin
from support.rig import KEYS
from support.waiting import until
from support.world import calls, says


async def test_a_bulk_abort_shows_what_it_would_do_and_is_safe_to_repeat(rig, world, cli):
    world.script(calls("hold"), calls("pay"))
    await rig.start(rig.tool("hold", undo="release") | rig.tool("pay", "critical"))
    for name in "ab":
        assert (await cli("submit", "agent", name, "--label", "shop=7", "--wait")).code == 3
    await rig.submit()
    wanted = ("--label", "shop=7", "--since", "1h", "--agent", "agent")
    assert len((await cli("list", *wanted, "--needs-person", "--json")).json["tasks"]) == 2

    asked = await cli("abort", *wanted, "--json", stdin="y\n")
    assert (asked.code, asked.json["confirmed"]) == (1, False)
    assert asked.err.count("would abort  stops; undoes hold") == 2
    assert len(await rig.tasks("waiting")) == 3

    done = await cli("abort", *wanted, "--yes", "--json", who="bob")
    for outcome in done.json["outcomes"]:
        view = await rig.reaches("aborted", task_id=outcome["id"])
        assert view.error.detail == "aborted by bob"
    again = await cli("abort", *wanted, "--yes")
    assert (again.code, again.out.count("finished"), len(world.requests_to("release"))) == (0, 2, 2)
    mixed = await cli("abort", "t", "nobody", "--yes")
    assert (mixed.code, "1 of 2 refused" in mixed.err) == (1, True)
    await rig.reaches("aborted")


@pytest.mark.parametrize(("answer", "aborted"), [(b"y\n", ["t"]), (b"\n", [])])
async def test_on_a_terminal_it_asks_and_touches_only_what_it_showed(rig, launch, answer, aborted):
    await rig.start(workers=0)
    await rig.enqueue("t")
    keyboard, terminal = pty.openpty()
    where = ["--url", rig.urls["intervention"], "--key", KEYS["alice"]]
    command = launch("abort", "--status", "queued", *where, stdin=terminal)
    await until(lambda: "Abort 1 of 1?" in command.output, timeout=120)
    await rig.enqueue(["later"])
    os.write(keyboard, answer)
    assert await asyncio.to_thread(command.wait_for_exit) == (0 if aborted else 1)
    assert [view.task_id for view in await rig.tasks("aborted")] == aborted
    os.close(keyboard)
    os.close(terminal)


async def test_a_bulk_command_goes_past_one_batch(rig, cli):
    await rig.start(workers=0)
    await rig.enqueue(range(admin.BATCH + 1))
    assert (await cli("abort", "--status", "queued", "--yes")).code == 0
    assert len(await rig.tasks("aborted")) == admin.BATCH + 1


async def test_from_a_failure_to_its_erasure(rig, world, cli):
    world.script(calls("pay"), web.Response(status=400))
    await rig.start(rig.tool("pay"))
    await rig.submit()
    assert "handrail retry t" in (await cli("explain", "t")).out
    assert "bad prompt" in (await cli("pause", "agent", "--comment", "bad prompt")).out
    world.script(calls("pay"), calls("pay"), says("Paid."))
    fork = (await cli("retry", "t", "--yes", "--json")).json["outcomes"][0]["fork"]
    assert (await cli("pauses", "--json")).json["pauses"][0]["by"] == "alice"
    assert (await cli("resume", "agent")).out == "Nothing is paused.\n"
    await rig.at_rest(fork)
    assert "alice forked this from t, at turn 2" in (await cli("show", fork)).out
    assert "(agent, dry run)" in (await cli("fork", fork, "--dry-run")).out
    lines = (await cli("export", "--status", "failed")).out.splitlines()
    assert json.loads(lines[-1])["event"]["task_id"] == fork
    assert (await cli("erase", "t")).code == 1
    assert f"{fork} holds much the same data" in (await cli("erase", "t", "--yes")).out


async def test_rejected_messages_are_shown_as_text(rig, cli):
    await rig.start(workers=0)
    await (await rig.amqp()).ask("tasks", b"\x1b[2J")
    assert "\\u001b[2J" in (await cli("rejected")).out
    name = (await cli("rejected", "--json")).json["messages"][0]["id"]
    assert ((await cli("resend", name)).code, (await cli("discard", name)).code) == (1, 0)
    assert (await cli("rejected")).err == "There are no rejected messages.\n"


async def test_show_says_when_a_fallback_answered(rig, world, cli):
    world.model = lambda body: says("Hi.") if body["model"] == "b" else web.Response(status=500)
    model = {"kind": "openai", "url": f"{world.url}/v1"}
    spare = {"default": model | {"name": "a", "fallback": "spare"}, "spare": model | {"name": "b"}}
    await rig.start(models=spare)
    await rig.submit()
    assert "spare answered in place of default" in (await cli("show", "t")).out


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (["abort"], "either by their ids or by a filter"),
        (["retry", "t", "--status", "failed"], "either by their ids or by a filter"),
        (["abort", "--agent", "", "--status", "queued"], "must not be empty"),
        (["submit", "agent", "Go.", "--id", ""], "must not be empty"),
        (["pause"], "either an AGENT or --all"),
        (["list", "--label", "shop"], "KEY=VALUE"),
        (["export", "--since", "yesterday"], "neither an age"),
    ],
)
def test_an_unclear_command_line_is_refused(invoke, line, complaint):
    result = invoke(*line, "--key", "k", "--url", "http://127.0.0.1:1")
    assert (result.code, complaint in result.err) == (2, True)
