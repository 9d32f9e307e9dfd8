"""Tests that finished tasks are erased after the retention period, and which ones are kept."""

import asyncio
import gzip
import json

import pytest

from handrail import HandrailError
from handrail.bus import BrokerUnavailable
from handrail.config import ConfigError
from handrail.intervention import retention
from support.waiting import until
from support.world import calls, says

DAY = 86_400_000


@pytest.fixture(autouse=True)
def often(monkeypatch):
    monkeypatch.setattr(retention, "IDLE_SECONDS", 0.05)


async def age(rig, task_id, days):
    await rig.redis.zincrby(rig.key("finished"), -days * DAY, f"acme:{task_id}")


async def are_left(rig, *names):
    async def only_those_are_left():
        return {view.task_id for view in await rig.tasks()} == set(names)

    await until(only_those_are_left)


async def test_only_tasks_that_ended_long_ago_are_erased_and_wholly(rig, world):
    world.model = lambda body: calls("pay") if "Pay" in str(body["messages"]) else says("Done.")
    await rig.start(rig.tool("pay", "critical"), agent={"merge_within": "1h"})
    for task_id, text in {
        "old": "One.",
        "oldtwin": "One.",
        "recent": "Two.",
        "open": "Pay.",
    }.items():
        await rig.submit(text, task_id=task_id)
    await until(rig.outbox_is_empty)
    await age(rig, "old", 31)
    await age(rig, "recent", 29)

    async def erased():
        return not await rig.stored.keys("*:acme:old*")

    await until(erased)
    assert [view.task_id for view in (await rig.client().tasks()).tasks] == ["open", "recent"]
    assert [view.task_id for view in (await rig.client().tasks("succeeded")).tasks] == ["recent"]
    assert (await rig.submit("One.", task_id="again")).task_id == "again"
    for task_id in ("old", "oldtwin"):
        with pytest.raises(HandrailError, match="was erased"):
            await rig.submit("One.", task_id=task_id)


async def test_a_message_that_comes_again_after_retention_does_not_pay_again(rig, world):
    world.script(calls("pay"), says("Done."))
    await rig.start(rig.tool("pay"))
    caller, task = await rig.amqp(), {"agent": "agent", "input": "Go."}
    task_id = (await caller.ask("tasks", task, message_id="m"))["task_id"]
    await until(rig.outbox_is_empty)
    await age(rig, task_id, 31)
    await are_left(rig)

    assert (await caller.ask("tasks", task, message_id="m"))["error"]["reason"] == "conflict"
    assert world.called == ["pay"]


async def test_what_is_unsettled_or_not_undone_is_kept_once_and_logged(
    rig, world, monkeypatch, caplog
):
    monkeypatch.setattr(retention, "BATCH", 1)
    await leave_open_ends(rig, world)
    # The oldest comes first, because retention may run between any two of these.
    for name, days in {"unknown": 33, "stands": 32, "plain": 31}.items():
        await age(rig, name, days)

    await are_left(rig, "stands", "unknown")
    assert [r.task for r in caplog.records if getattr(r, "event", "") == "task_kept"] == [
        "acme:unknown",
        "acme:stands",
    ]
    assert await rig.apps[0].store.admin.list_expired(-10_000 * DAY, 10) == []
    assert "Retention keeps it" in (await rig.client().explain("stands")).reasons[0].detail
    await rig.client().erase("stands")
    for order in ({}, {"force": True}, {"comment": "The bank has no such payment."}):
        with pytest.raises(HandrailError, match="pay is not settled"):
            await rig.client().erase("unknown", **order)
    await rig.client().erase("unknown", force=True, **order)
    assert await rig.tasks() == []
    commands = await rig.apps[0].store.admin.read_audit_log("acme", 0, 9)
    assert [(c.get("unsettled"), c["not_undone"]) for c in commands] == [
        (None, ["pay"]),
        ("pay", ["pay"]),
    ]


async def leave_open_ends(rig, world):
    """Ends one task cleanly, one with a write in effect, and one with an unknown outcome."""
    await rig.start(rig.tool("pay") | rig.tool("ship", "critical"))
    await rig.submit(task_id="plain")
    world.script(calls("pay"), calls("ship"))
    for name in ("stands", "unknown"):
        await rig.submit(task_id=name)
        assert await rig.client().abort(name)
        assert (await rig.reaches("aborted", task_id=name)).not_undone
        world.tools["pay"] = lambda request: request.drop()
    await until(rig.outbox_is_empty)


async def test_an_erased_id_takes_a_few_bytes_and_blocks_no_other_id(rig):
    await rig.start(workers=0)
    admin_store, refs = (
        rig.apps[0].store.admin,
        [f"acme:old-{n}" for n in range(12_000)],
    )
    await rig.redis.zadd(rig.key("finished"), dict.fromkeys(refs, "+inf"))
    for start in range(0, len(refs), 1000):
        fates = await asyncio.gather(
            *(admin_store.erase(ref, 0) for ref in refs[start : start + 1000])
        )
        assert set(fates) == {"erased"}

    sizes = [await rig.redis.memory_usage(key) for key in await rig.stored.keys("erased:*")]
    assert sum(sizes) / len(refs) < 16
    for number in range(0, len(refs), 200):
        with pytest.raises(HandrailError, match="was erased"):
            await rig.enqueue([f"old-{number}"])
        await rig.enqueue([f"new-{number}"])


async def test_nothing_is_erased_until_it_is_in_the_archive(rig, caplog):
    await rig.start(archive="archive")
    journals = {}
    for name in ("one", "two", "newer"):
        await rig.submit(name, task_id=name)
        journals[name] = await rig.events(task_id=name)
    await rig.stored.append_newer_format("newer")
    await until(rig.outbox_is_empty)
    for name in journals:
        await age(rig, name, 31)
    await until(lambda: "the archive failed" in caplog.text)
    assert len(await rig.tasks()) == 3

    (rig.directory / "archive").mkdir()

    async def only_the_unreadable_is_left():
        return [view.task_id for view in await rig.tasks()] == ["newer"]

    await until(only_the_unreadable_is_left)
    archived = {}
    for file in (rig.directory / "archive/acme").iterdir():
        assert file.stat().st_mode & 0o077 == 0
        for task in map(json.loads, gzip.decompress(file.read_bytes()).splitlines()):
            archived[task["task_id"]] = [{"seq": n} | e for n, e in enumerate(task["events"], 1)]
    assert archived == {name: journals[name] for name in ("one", "two")}


@pytest.mark.parametrize("retention", [30, "3m"])
async def test_a_retention_that_was_meant_as_days_or_months_is_refused(rig, retention):
    with pytest.raises(ConfigError, match="retention: must be at least 1h"):
        rig.configure(retention=retention)


async def test_a_task_is_kept_until_the_broker_has_its_result(rig):
    """Until then the broker may also redeliver the submission, which would become a new task."""

    async def unavailable(*_):
        raise BrokerUnavailable

    async def only_one_is_left():
        return len(views := await rig.tasks()) < 2 and [view.task_id for view in views]

    await rig.start()
    await rig.submit(task_id="sent")
    await until(rig.outbox_is_empty)
    for app in rig.apps:
        app.publisher.announce = unavailable
    await rig.submit(task_id="unsent")
    for name in ("unsent", "sent"):
        await age(rig, name, 31)
    assert await until(only_one_is_left, 10) == ["unsent"]


async def test_past_maxmemory_a_task_that_cannot_be_erased_does_not_block_the_rest(
    rig, monkeypatch
):
    async def only_one_is_left():
        return len(await rig.tasks()) == 1

    monkeypatch.setattr(retention, "BATCH", 1)
    await rig.start()
    for name in ("newer", "old"):
        await rig.submit(task_id=name)
    await until(rig.outbox_is_empty)
    await rig.intervention.stop()
    await rig.stored.append_newer_format("newer")
    await age(rig, "newer", 32)
    await age(rig, "old", 31)
    await rig.redis.config_set("maxmemory", 1)
    try:
        await rig.run("intervention")
        await until(only_one_is_left, 10)
    finally:
        await rig.redis.config_set("maxmemory", 0)
