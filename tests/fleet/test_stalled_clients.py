"""Tests that a client which stops reading costs little memory, and is disconnected."""

import asyncio
import json
import socket
import tracemalloc

import pytest

from handrail.intake import journal
from handrail.service import streaming
from handrail.store import views
from support.rig import KEYS
from support.waiting import until
from support.world import calls, says

STREAM = "text/event-stream"
CLIENTS, JOURNAL_BYTES = 4, 12_000_000


@pytest.fixture
async def stall(rig):
    """Requests a path, and reads only the first byte of the response."""
    clients, loop = [], asyncio.get_running_loop()

    async def ask(path, accept):
        clients.append(client := socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.setblocking(False)
        await loop.sock_connect(client, ("127.0.0.1", rig.ports["intake"]))
        head = f"Host: x\r\nAuthorization: Bearer {KEYS['alice']}\r\nAccept: {accept}"
        await loop.sock_sendall(client, f"GET {path} HTTP/1.1\r\n{head}\r\n\r\n".encode())
        await loop.sock_recv(client, 1)

    yield ask
    for client in clients:
        client.close()


async def lengthen(rig):
    event = {"type": "model_replied", "turn": "turn", "text": "x" * (JOURNAL_BYTES // 100)}
    entry = json.dumps({"format": 1, "commit": "c", "events": [event]})
    await rig.stored.append(*[entry] * 100)


@pytest.mark.parametrize("accept", [STREAM, "application/json"])
async def test_stalled_readers_of_a_journal_hold_little_and_are_dropped(
    rig, stall, monkeypatch, accept
):
    dropped = []
    monkeypatch.setattr(streaming, "STALLED_AFTER", 1)
    monkeypatch.setattr(streaming, "log_once_a_minute", lambda *line: dropped.append(line))
    await rig.start(workers=0)
    await rig.enqueue("t")
    await lengthen(rig)

    tracemalloc.start()
    try:
        for _ in range(CLIENTS):
            await stall("/v1/tasks/t/events", accept)
        await until(lambda: len(dropped) == CLIENTS)
        assert tracemalloc.get_traced_memory()[1] < CLIENTS * JOURNAL_BYTES / 5
    finally:
        tracemalloc.stop()


async def test_a_stalled_reader_of_any_large_response_is_dropped(rig, stall, monkeypatch):
    dropped = []
    monkeypatch.setattr(streaming, "STALLED_AFTER", 1)
    monkeypatch.setattr(streaming, "log_once_a_minute", lambda *line: dropped.append(line))
    monkeypatch.setattr(views, "PAGE_BYTES", JOURNAL_BYTES)
    await rig.start(workers=0)
    for _ in range(12):
        task = {"agent": "agent", "input": "Go.", "metadata": {"note": "x" * 900_000}}
        assert (await rig.request("POST", "/v1/tasks", json=task)).is_success

    await stall("/v1/tasks", "application/json")
    await until(lambda: dropped)
    monkeypatch.undo()
    assert len(await rig.tasks()) == 12


async def test_a_journal_in_parts_is_whole_and_hides_what_only_a_later_part_calls_secret(
    rig, world, monkeypatch
):
    monkeypatch.setattr(journal, "PART_BYTES", 1)
    world.script(calls("pay", card="secret-card"), says("Done."))
    await rig.start(rig.tool("pay", sensitive=["card"]))
    await rig.submit("Pay with secret-card.")

    events = [event async for event in rig.client().watch("t")]
    assert events == await rig.events()
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert events[0]["state"] == {"input": "Pay with ****."}
    for after in (2, len(events)):
        reply = await rig.request("GET", f"/v1/tasks/t/events?after={after}")
        assert reply.json() == events[after:]


async def test_a_page_of_large_views_is_cut_short_and_the_next_has_the_rest(rig, monkeypatch):
    monkeypatch.setattr(views, "PAGE_BYTES", 15_000)
    await rig.start(workers=0)
    await rig.enqueue("abcde", labels={str(n): "x" * 256 for n in range(16)})

    assert len((await rig.client().tasks()).tasks) == 4
    assert [view.task_id for view in await rig.tasks()] == list("edcba")
