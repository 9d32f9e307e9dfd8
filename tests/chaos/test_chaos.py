"""Runs the short chaos test, and shows that it can fail. The script `run` is the long one."""

import asyncio
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from chaos.faults import FAULTS, freeze, kill
from chaos.fleet import with_sentinel
from chaos.launcher import MUTATIONS
from chaos.project import TENANTS
from chaos.report import report
from chaos.run import Run
from handrail.dev.servers import local_servers

SMALL_FLEET = ["intake-1", "intervention-1", "worker-1", "worker-2"]
PLAIN_TASKS = {"abort_at": None, "fails": False, "conversation": None}

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with local_servers(tmp_path_factory.mktemp("chaos"), users=TENANTS) as running:
        yield running


async def assert_survives(run, kinds, excused=(), **changes):
    """Injects each kind of fault under load, and asserts that no rule but `excused` is broken."""
    async with run.started(), asyncio.TaskGroup() as group:
        injecting = group.create_task(run.inject_all(kinds, 5))
        await run.load(25, lambda _: injecting.done(), most_open=300, **changes)
        await run.final_checks()
    print(report(run))
    assert ([found for found in run.violations if found[0] not in excused], run.leaks) == ([], [])
    assert sorted(run.faults.elements()) == sorted(kinds)


async def test_the_guarantees_hold_through_every_kind_of_fault(servers, tmp_path):
    replicas = [*SMALL_FLEET, "intake-2", "intervention-2", "worker-3", "worker-4"]
    await assert_survives(
        Run(servers, tmp_path, replicas, seed=1, lease=2, patience=600), list(FAULTS)
    )


async def test_a_failover_that_loses_commits_repeats_no_write_if_replicas_are_waited_for(
    servers, tmp_path
):
    with with_sentinel(servers, tmp_path / "group", waits_for=1) as group:
        run, kinds = Run(group, tmp_path, SMALL_FLEET, seed=1), ["failover after a second cut off"]
        # A failover can lose an ending that a caller has read over HTTP. The task then ends again.
        await assert_survives(run, kinds, excused=["one_result"], abort_at=None)


async def freeze_past_the_lease(run, rng):
    for worker in run.fleet.of("worker"):
        await freeze(run, rng, worker, run.lease + 1)


async def kill_amid_a_write(run, rng):
    for record in list(run.open.values()):
        if record.entries and (entry := record.entries[-1]).effect and entry.until is None:
            await kill(run, rng, next(r for r in run.fleet.replicas if r.name == entry.sender))
            break
    await asyncio.sleep(run.lease + 2)


async def inject_nothing(run, rng):
    await asyncio.sleep(0.1)


@pytest.mark.parametrize(
    ("mutation", "provoke", "tasks", "rules"),
    [
        (
            "no_fence",
            freeze_past_the_lease,
            {"steps": ("hold", "book", "ship"), "latency": 0.7},
            {"no_repeated_write"},
        ),
        (
            "no_start_record",
            kill_amid_a_write,
            {"steps": ("book", "ship"), "latency": 0.7},
            {"no_repeated_write", "start_record_before_write"},
        ),
        (
            "no_deduplication",
            inject_nothing,
            {"steps": ("ship", "pay"), "sends_twice": True, "reaction": "approve"},
            {"no_repeated_write", "one_result", "one_verdict"},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_the_invariants_catch_a_mutation(servers, tmp_path, mutation, provoke, tasks, rules):
    def caught():
        return rules <= {rule for rule, _ in run.violations}

    run = Run(servers, tmp_path, SMALL_FLEET, seed=1, lease=1, env={"CHAOS_MUTATION": mutation})
    async with run.started(), asyncio.TaskGroup() as group, asyncio.timeout(240):
        load = group.create_task(run.load(20, lambda _: False, 100, **PLAIN_TASKS | tasks))
        await asyncio.sleep(1)
        while not caught():
            await provoke(run, random.Random(1))
        load.cancel()
    assert caught()


def launch(tmp_path, replica, mutation="", sabotage="pass"):
    """Runs `handrail --help` through the launcher, which first applies a replica's patches."""
    code = f"import handrail.store, handrail.executor, chaos.launcher as l; {sabotage}; l.main()"
    env = {
        "CHAOS_ORDERS": str(tmp_path / "orders"),
        "CHAOS_REPLICA": replica,
        "CHAOS_MUTATION": mutation,
    }
    return subprocess.run(
        [sys.executable, "-c", code, "--help"],
        env=os.environ | env,
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("replica", "mutation"),
    [("intake", ""), ("intervention", ""), *(("worker", mutation) for mutation in MUTATIONS)],
)
def test_every_patch_of_the_launcher_finds_its_target(tmp_path, replica, mutation):
    ended = launch(tmp_path, replica, mutation)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize(
    ("sabotage", "mutation", "error"),
    [
        ("del handrail.executor.ToolExecutor.invoke", "", "has no attribute 'invoke'"),
        (
            "s = handrail.store.redis.scripts; s.SCRIPTS['commit'] = s.Script('')",
            "no_fence",
            "no longer checks",
        ),
    ],
)
def test_a_patch_whose_target_has_gone_stops_the_launcher(tmp_path, sabotage, mutation, error):
    ended = launch(tmp_path, "worker", mutation, sabotage)
    assert (ended.returncode, error in ended.stderr) == (1, True)
