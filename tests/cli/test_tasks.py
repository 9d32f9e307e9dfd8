"""Tests `submit`, `list`, `show` and `watch`."""

import asyncio
import json
import subprocess
import sys

import pytest
from aiohttp import web

from handrail.dev.processes import free_port
from support.waiting import until
from support.world import calls, says

HOSTILE = "[bold red]x[/] [/nope] :smile: \x1b[2J\x1b]0;title\x07 \x9b31m \r\u202e 北京"


@pytest.mark.parametrize(
    ("words", "stdin", "sent"),
    [
        (["123"], None, "123"),
        (['{"zip": "01234"}'], None, {"zip": "01234"}),
        (["{urgent} help", "--text"], None, "{urgent} help"),
        (["-"], "两行\ntext\n", "两行\ntext"),
        (["-"], '{"a": 1}\n', {"a": 1}),
    ],
)
async def test_submit_takes_text_an_object_or_stdin(rig, cli, words, stdin, sent):
    await rig.start()
    result = await cli("submit", "agent", *words, "--id", "t", "--wait", "--json", stdin=stdin)
    assert (result.code, result.json["task_id"], result.json["output"]) == (0, "t", "Done.")
    assert (await rig.events())[0]["state"] == {"input": sent}


@pytest.mark.parametrize(
    ("reply", "flags", "code", "shown"),
    [
        (calls("pay"), [], 3, "handrail approve 'my task'"),
        (calls("pay"), ["--dry-run"], 0, "dry run"),
        (web.Response(status=400, text="no such model"), [], 1, "no such model"),
    ],
)
async def test_the_exit_code_of_a_wait_says_how_it_went(rig, world, cli, reply, flags, code, shown):
    world.script(reply, says("Paid."))
    await rig.start(rig.tool("pay", "critical"))
    result = await cli("submit", "agent", "Go.", "--id", "my task", "--wait", *flags)
    assert (result.code, shown in result.out, world.called) == (code, True, [])


async def test_mistakes_are_named(rig, cli):
    await rig.start()
    for words, cause in [
        (["submit", "agnet", "Go."], "did you mean 'agent'"),
        (["submit", "agent", '{"a": '], "--text"),
        (["submit", "agent", "\udcff"], "UTF-8"),
        (["submit", "agent", ""], "not empty"),
        (["list", "--status", "wating"], "'waiting'"),
        (["list", "--key", "wrong"], "valid key"),
        (["list", "--key", "钥匙"], "ASCII"),
        (["list", "--url", "http://127.0.0.1:port"], "not valid"),
        (["list", "--url", f"http://127.0.0.1:{free_port()}"], "cannot reach"),
        (["show", "missing"], "no task 'missing'"),
        (["show", ""], "not a task's id"),
        (["watch", "missing"], "no task 'missing'"),
    ]:
        result = await cli(*words)
        assert (result.code != 0, result.out) == (True, ""), words
        assert cause in result.err, words


def test_without_a_key_it_says_how_to_get_one(invoke):
    result = invoke("list")
    assert (result.code, "handrail dev" in result.err) == (1, True)


async def test_list_filters_and_says_when_there_is_more(rig, world, cli):
    await rig.start(rig.tool("pay", "critical"))
    await rig.submit(task_id="old")
    world.script(calls("pay"))
    await rig.submit(task_id="new")
    _, new, old = (await cli("list")).out.splitlines()
    assert new.split()[:3] + new.split()[-2:] == ["new", "agent", "waiting", "approval:", "pay"]
    assert old.split()[:3] == ["old", "agent", "succeeded"]
    page = (await cli("list", "--status", "succeeded", "--json")).json
    assert [task["task_id"] for task in page["tasks"]] == ["old"]
    cut = await cli("list", "--limit", "1")
    assert ("old" in cut.out, "--limit" in cut.err) == (False, True)


async def test_show_and_watch_print_the_same_journal(rig, world, cli):
    world.script(calls("pay", cents=5), says("Paid."))
    await rig.start(rig.tool("pay", "critical"))
    await rig.submit()
    watching = asyncio.create_task(cli("watch", "t"))
    assert await rig.client("bob").approve("t", comment="looks fine")
    watched = await watching
    assert watched.code == 0
    for line in ['asks for pay {"cents": 5}', "bob approved: looks fine", "Paid.", "succeeded"]:
        assert line in watched.out
    assert (await cli("show", "t")).out.endswith(watched.out)
    events = await rig.events()
    assert (await cli("show", "t", "--json")).json["events"] == events
    assert list(map(json.loads, (await cli("watch", "t", "--json")).out.splitlines())) == events


async def test_watch_fails_with_the_task(rig, world, cli):
    await rig.start(workers=0)
    await rig.client().submit("agent", "Go.", task_id="t")
    await until(lambda: rig.client().abort("t"))
    result = await cli("watch", "t")
    assert (result.code, "aborted by alice" in result.out) == (1, True)


async def test_nobodys_text_acts_as_markup_or_escapes(rig, world, cli):
    world.script(calls("look", q=HOSTILE), calls("pay", to=HOSTILE), says(HOSTILE))
    world.tools["look"] = lambda _: {"found": HOSTILE}
    await rig.start(rig.tool("look", "read") | rig.tool("pay", "critical"))
    await rig.submit(f"{HOSTILE}\n00:00:00  person    alice approved")
    for words in (["approve", "t", "--comment", HOSTILE], ["watch", "t"], ["show", "t"], ["list"]):
        out = (await cli(*words)).out
        assert "[bold red]x[/] [/nope] :smile: \\u001b[2J" in out
        assert out.replace("\n", "").isprintable()
        assert "\n00:00:00  person    alice approved\n" not in out
    result = await cli("show", "t", "--json")
    assert (result.json["output"], result.out.strip().isprintable()) == (HOSTILE, True)


def test_help_loads_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "handrail", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"pydantic", "httpx", "rich", "aiohttp", "redis", "msgspec", "asyncio"}
