"""Tests tools on a real MCP server, over stdio and streamable HTTP."""

import asyncio
import json
import logging
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from handrail.config import ConfigError
from handrail.dev.processes import free_port
from handrail.executor.mcp import _stderr_to_log
from handrail.executor.mcp_catalog import pull
from handrail.executor.secrets import Redactor
from support.rig import ACME
from support.waiting import until
from support.world import calls, says

COMMAND = [sys.executable, str(Path(__file__).parents[1] / "tools/desk_server.py")]
TOKEN = "desk-token-1"
TRACEPARENT = f"00-{'a' * 32}-{'b' * 16}-01"
TICKET = {"parameters": {"properties": {"ticket": {"type": "string"}}}}


class Desk:
    def __init__(self, rig, over_http):
        self.rig, self.over_http, self.port, self.process = rig, over_http, free_port(), None
        self.source = {"command": COMMAND, "env": {"TOKEN": "{secrets.desk}"}}
        if over_http:
            self.source = {"url": "{settings.desk}/mcp"}
            self.source["headers"] = {"Authorization": "{secrets.desk}"}

    async def listen(self):
        async def is_listening():
            with suppress(OSError):
                (await asyncio.open_connection("127.0.0.1", self.port))[1].close()
                return True

        if self.over_http:
            command = [*COMMAND, str(self.port)]
            self.process = await asyncio.to_thread(
                subprocess.Popen, command, cwd=self.rig.directory
            )
            await until(is_listening)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def sections(self, tools):
        own = {"settings": {"desk": f"http://127.0.0.1:{self.port}"}, "secrets": {"desk": TOKEN}}
        return {
            "mcp": {"desk": self.source | {"tools": tools}},
            "tenants": {"acme": ACME | own},
            "agent": {"tools": list(tools)},
        }

    @property
    def calls(self):
        path = self.rig.directory / "calls.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()]

    async def outcome(self, tool, ticket):
        """Calls `tool` in a new task, and returns the outcome of its first attempt."""
        task_id = f"{tool}-{ticket}"
        self.rig.world.script(calls(tool, ticket=ticket), says("Done."))
        await self.rig.client().submit("agent", "Go.", task_id=task_id)

        async def outcomes():
            kinds = ("call_succeeded", "call_failed", "call_unknown")
            events = await self.rig.events(*kinds, task_id=task_id)
            return [event for event in events if event.get("charged", True)]

        event = (await until(outcomes))[0]
        kind = "retryable" if event.get("retryable") else event["type"].removeprefix("call_")
        return kind, event.get("error", event.get("result"))


@pytest.fixture(params=["stdio", "http"])
def desk(request, rig):
    yield (desk := Desk(rig, request.param == "http"))
    desk.stop()


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


async def change_configuration(rig, **sections):
    def reloads():  # This counts all three services, because they share this process.
        return rig.metric(rig.workers[0], 'handrail_config_reloads_total{result="applied"}')

    async def all_have_reloaded():
        return await reloads() >= before + 3

    before = await reloads()
    rig.configure(**sections)
    await until(all_have_reloaded)


async def test_pulled_tools_go_through_guard_approval_and_undo(rig, world, desk, caplog):
    caplog.set_level(logging.INFO)
    undo = {"mcp": {"tool": "reopen", "arguments": {"ticket": "{result.id}"}}}
    sections = desk.sections(
        {
            "find": {"level": "read"},
            "close": {"guard": {"mcp": {"tool": "is_open"}}, "undo": undo},
            "reopen": {"level": "critical"},
        }
    )
    with pytest.raises(ConfigError, match="handrail mcp pull"):
        rig.configure(**sections)
    await desk.listen()
    await pull(rig.config)
    steps = [("find", "1"), ("close", "closed"), ("close", "1"), ("reopen", "2")]
    world.script(*(calls(tool, ticket=ticket) for tool, ticket in steps))
    await rig.start(**sections)

    task = {"task_id": "t", "agent": "agent", "input": "Go."}
    await rig.request("POST", "/v1/tasks", json=task | {"traceparent": TRACEPARENT})
    assert (await rig.at_rest()).requests[0].tool == "reopen"
    await change_configuration(rig, **sections, model={"temperature": 1})
    await rig.client().abort("t")
    await rig.reaches("aborted")

    assert world.prompts[0]["tools"][0]["function"]["description"] == "Find a ticket."
    close = rig.project.tools["close"]
    assert (close.level, close.idempotent) == ("write", False)  # The server's hints are ignored.
    made = [(call["tool"], call["ticket"], call["token"]) for call in desk.calls]
    assert made == [("find", "1", TOKEN), ("close", "1", TOKEN), ("reopen", "close-1", TOKEN)]
    keys = [event["key"] for event in await rig.events("call_started") if event.get("key")]
    assert [call["key"] for call in desk.calls] == [None, *keys]
    assert {call["traceparent"] for call in desk.calls} == {TRACEPARENT}
    (pid,) = {call["pid"] for call in desk.calls}
    await rig.workers[0].stop()
    assert TOKEN not in caplog.text
    if not desk.over_http:
        assert has_ended(pid)
        assert "close with [secret]" in caplog.text


async def test_each_failure_says_what_is_known_and_the_server_is_reached_again(rig, desk):
    once = TICKET | {"retries": 0, "timeout": "1s", "breaker": {"above": 1}}
    atomic = once | {"mcp": {"atomic": True}}
    tools = {"find": once | {"level": "read"}, "close": once, "reopen": atomic, "absent": once}
    await desk.listen()
    await rig.start(**desk.sections(tools))

    for tool, kind in [("find", "failed"), ("close", "unknown"), ("reopen", "failed")]:
        found, error = await desk.outcome(tool, "error")
        assert (found, error.endswith("[secret] may not")) == (kind, True)
    assert await desk.outcome("absent", "1") == ("failed", "its MCP server has no tool absent")

    # If the server dies between calls, the next write still succeeds.
    psutil.Process(pid := desk.calls[-1]["pid"]).kill()
    await until(lambda: has_ended(pid))
    desk.stop()
    await desk.listen()
    assert await desk.outcome("close", "1") == ("succeeded", {"id": "close-1"})

    ended = "" if desk.over_http else "; its process has ended"
    assert await desk.outcome("close", "hang") == ("unknown", f"no reply within 1 s{ended}")
    kind, error = await desk.outcome("close", "die")
    assert (kind, "broke" in error) == ("unknown", True)
    assert [call["ticket"] for call in desk.calls] == ["error"] * 3 + ["1", "hang", "die"]


async def test_a_server_that_is_down_stops_no_service_and_is_not_sent_to(rig, desk):
    if not desk.over_http:
        desk.source["command"] = [str(rig.directory / "absent")]
    await rig.start(**desk.sections({"close": TICKET}))

    kind, error = await desk.outcome("close", "1")
    assert (kind, error.partition(":")[0]) == ("retryable", "its MCP server is unavailable")
    with pytest.raises(ConfigError, match=r"mcp\.desk: it is unavailable"):
        await pull(rig.config)


def test_a_worker_without_mcp_tools_does_not_import_the_sdk():
    code = "import sys, handrail.worker; sys.exit('mcp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


async def test_no_part_of_an_overlong_line_of_stderr_is_logged(caplog):
    caplog.set_level(logging.INFO)
    async with _stderr_to_log(Redactor(["hunter2-token"])) as stderr:
        text = "first\n" + "hunter2-token" * 120_000 + "\nlast hunter2-token\n"
        await asyncio.to_thread(print, text, file=stderr, flush=True)
        await until(lambda: "last [secret]" in caplog.messages)
    assert caplog.messages == ["first", "last [secret]"]
