"""Tests that the services follow a Redis failover, and rely on no write that it could lose."""

import asyncio
import os
import re
import signal
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import pytest

from handrail.cli.check.servers import reach_redis
from handrail.engine.context import ServiceSettings
from handrail.store import StoreUnavailable, UnsafeStore, retry_while_unavailable
from handrail.store.redis.connection import Connection
from support.rig import Rig
from support.sentinel import PASSWORD, redis_group
from support.waiting import until
from support.world import calls, says


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    """Yields a shared primary, Redis replica and sentinel. Tests must undo what they change."""
    with redis_group(tmp_path_factory.mktemp("group"), 1, 1, down_after=60_000) as running:
        yield running


@asynccontextmanager
async def opened(url):
    connection = Connection(url, "test")
    try:
        await connection.open()
        yield connection
    finally:
        await connection.close()


@contextmanager
def frozen(member):
    os.kill(member.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(member.pid, signal.SIGCONT)


async def port_of(connection):
    return int(
        (await retry_while_unavailable(lambda: connection.command("CONFIG", "GET", "port")))[
            b"port"
        ]
    )


async def test_a_fleet_outlives_its_primary_and_a_sentinel(servers, world, tmp_path):
    world.script(calls("pay"), says("Done."))
    release = world.hold("pay")
    with redis_group(tmp_path, replicas=2, sentinels=3) as group:
        async with Rig(group.with_broker(servers), world, tmp_path) as rig:
            await rig.start(rig.tool("pay", timeout="2m"))
            await rig.enqueue(["t"])
            await until(lambda: world.requests)
            former = group.primary
            former.kill()
            group.sentinels[0].kill()
            release.set()
            await until(lambda: group.primary is not former, timeout=120)
            await until(lambda: rig.is_ready(rig.intake))

            assert (await rig.at_rest()).status == "succeeded"
            assert (await rig.submit(task_id="next")).status == "succeeded"
    assert [request.task_id for request in world.requests] == ["t", "next"]


async def test_a_replaced_primary_is_abandoned_although_it_is_never_told(tmp_path):
    heard, gaps = [], []
    with redis_group(tmp_path, 1, 1, down_after=60_000) as group:
        async with opened(group.url) as connection:
            listening = connection.listen("news", heard.append, lambda: gaps.append(True))
            listener = asyncio.create_task(listening)
            await until(lambda: gaps)
            former = group.primary
            former.ask("ACL", "SETUSER", "default", "-slaveof", "-replicaof")
            promoted = await asyncio.to_thread(group.fail_over)

            await until(lambda: len(gaps) == 2)
            group.sentinels[0].kill()  # The client keeps using the sentinel's last answer.
            promoted.ask("PUBLISH", connection.prefix + "news", "moved")
            assert await until(lambda: heard) == [b"moved"]
            assert await port_of(connection) == promoted.port
            assert former.ask("INFO")["role"] == "master"
            listener.cancel()


async def test_a_frozen_primary_is_abandoned_with_commands_in_flight(tmp_path, monkeypatch):
    monkeypatch.setattr("handrail.store.redis.connection.ROUND_TRIP_TIMEOUT", 3600)
    with redis_group(tmp_path, 1, 1, down_after=60_000) as group:
        async with opened(group.url) as connection:
            with frozen(group.primary):
                asking = asyncio.create_task(port_of(connection))
                promoted = await asyncio.to_thread(group.fail_over)
                assert await asyncio.wait_for(asking, 60) == promoted.port


async def test_check_says_when_replicas_are_too_few(group):
    settings = ServiceSettings("amqp://127.0.0.1:1", f"{group.url}?replicas=2", "test", 10_000)
    (finding,) = await reach_redis(None, settings)
    assert not finding.ok
    assert "of 2 replicas confirmed" in finding.detail


async def test_a_write_is_not_sent_until_a_redis_replica_has_its_start_record(
    servers, group, world, tmp_path
):
    answer = world.hold("look")
    world.script(calls("look"), calls("pay"), says("Done."))

    def waits():
        return group.primary.ask("INFO", "commandstats").get("cmdstat_wait", {}).get("calls", 0)

    async with Rig(group.with_broker(servers), world, tmp_path, lease="2s") as rig:
        await rig.start(rig.tool("look", "read", timeout="1m") | rig.tool("pay"))
        await rig.enqueue(["t"])
        await until(lambda: world.requests)
        with frozen(group.replicas[0]):
            before = waits()
            answer.set()
            # A retried commit writes nothing new, but must still wait for the Redis replica.
            await until(lambda: waits() >= before + 3 or "pay" in world.called)
            assert world.called == ["look"]
        assert (await rig.at_rest()).status == "succeeded"
        assert world.called == ["look", "pay"]


async def test_nothing_is_acknowledged_until_a_redis_replica_has_it(
    servers, group, world, tmp_path
):
    world.script(calls("pay"), says("Done."))
    task = {"task_id": "new", "agent": "agent", "input": "Go."}
    abort = {"intervention_type": "abort", "intervention_id": "once"}
    async with Rig(group.with_broker(servers), world, tmp_path) as rig:
        await rig.start(rig.tool("pay", "critical"))
        await rig.submit()

        async def answers():
            url = f"{rig.urls['intervention']}/v1/tasks/t/interventions"
            responses = await asyncio.gather(
                rig.request("POST", "/v1/tasks", json=task),
                rig.http.post(
                    url, json=abort, headers={"Authorization": "Bearer alice-key-0123456789"}
                ),
            )
            return [response.is_success or response.status_code for response in responses]

        with frozen(group.replicas[0]):
            assert [await answers(), await answers()] == [[503, 503]] * 2
        assert await answers() == [True, True]


async def test_a_repeat_on_a_new_connection_still_waits_for_replicas(group):
    with frozen(group.replicas[0]):
        async with opened(group.url) as connection:
            with pytest.raises(StoreUnavailable, match="0 of 1 replicas confirmed"):
                await connection.script("read", "acme:t", 0, replicated=True)
            assert b"used_memory" in await connection.command("INFO", "memory")


async def test_a_server_that_became_a_replica_is_dropped(group):
    primary = group.primary
    async with opened(primary.url) as connection:
        primary.ask("REPLICAOF", "127.0.0.1", group.replicas[0].port)
        try:
            for cause in ("read only", "it is a replica"):
                with pytest.raises(StoreUnavailable, match=cause):
                    await connection.command("SET", "key", 1)
                assert not connection.healthy
        finally:
            primary.ask("REPLICAOF", "NO", "ONE")
        assert await connection.command("SET", "key", 1)
    await asyncio.to_thread(group.wait_until_healthy)


@pytest.mark.parametrize(
    ("setting", "unsafe", "safe"),
    [
        ("maxmemory-policy", "allkeys-lru", "noeviction"),
        ("appendfsync", "everysec", "always"),
        ("no-appendfsync-on-rewrite", "yes", "no"),
    ],
)
async def test_safety_is_checked_on_every_connection(group, setting, unsafe, safe):
    async with opened(group.url) as connection:
        group.primary.ask("CONFIG", "SET", setting, unsafe)
        try:
            group.primary.ask("CLIENT", "KILL", "TYPE", "normal")
            with pytest.raises(StoreUnavailable):
                await connection.command("PING")
            with pytest.raises(StoreUnavailable, match=f"set `{setting} {safe}`"):
                await connection.command("PING")
            assert not connection.healthy
        finally:
            group.primary.ask("CONFIG", "SET", setting, safe)
        assert await connection.command("PING")


async def test_the_manuals_access_rules_are_enough(servers, group, world, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/reference/runbook.md").read_text()
    (rules,) = re.findall(r"^ACL SETUSER .*", manual, re.MULTILINE)
    world.script(calls("pay"), says("Done."))
    limited = group.with_broker(servers)
    limited.redis_url = f"redis://handrail:PASSWORD@127.0.0.1:{group.primary.port}?replicas=1"
    async with Rig(limited, world, tmp_path) as rig:
        group.primary.ask("ACL", "LOG", "RESET")
        group.primary.ask(*rules.replace("handrail:", f"{rig.namespace}:").split())
        await rig.start(rig.tool("pay", "critical"))
        await rig.submit()
        assert await rig.client().approve("t")
        assert (await rig.at_rest()).status == "succeeded"
    denied = {entry["object"] for entry in group.primary.ask("ACL", "LOG")}
    assert denied == set()


async def test_a_server_that_forbids_config_needs_to_be_vouched_for(group):
    group.primary.ask("ACL", "SETUSER", "tenant", "on", ">secret", "~*", "&*", "+@all", "-config")
    url = f"redis://tenant:secret@127.0.0.1:{group.primary.port}"
    with pytest.raises(UnsafeStore, match=r"allow `CONFIG GET`.*durability=trusted"):
        async with opened(url):
            pass
    async with opened(f"{url}?durability=trusted") as connection:
        assert await connection.command("PING")


@pytest.mark.parametrize(
    ("url", "error", "cause"),
    [
        ("{group}-typo", StoreUnavailable, "no sentinel names 'tasks-typo'"),
        ("{group}?sentinel_password=wrong", UnsafeStore, "sentinels refused the credentials"),
        (f"redis://:{PASSWORD}@127.0.0.1:{{sentinel}}", UnsafeStore, "this is a Sentinel"),
    ],
)
async def test_a_wrong_url_is_distinguished_from_an_outage(group, url, error, cause):
    with pytest.raises(error, match=cause):
        async with opened(url.format(group=group.url, sentinel=group.sentinels[0].port)):
            pass
