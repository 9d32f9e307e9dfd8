"""The short run, and proof that its judge can fail. `tests/chaos/run` is the long one."""

import asyncio
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from chaos.faults import FAULTS, freeze, kill
from chaos.report import report
from chaos.run import Run
from chaos.stack import with_sentinel
from chaos.stories import TENANTS
from handrail.dev.servers import local_servers

SMALL = ["intake-1", "intervention-1", "worker-1", "worker-2"]
PLAIN = {"abort_at": None, "fails": False, "conversation": None}

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with local_servers(tmp_path_factory.mktemp("chaos"), users=TENANTS) as running:
        yield running


async def weather(run, kinds, excused=(), **changes):
    async with run.started(), asyncio.TaskGroup() as group:
        striking = group.create_task(run.strike_in_turn(kinds, 5))
        await run.load(25, lambda _: striking.done(), most_open=300, **changes)
        await run.conclude()
    print(report(run))
    assert ([found for found in run.violations if found[0] not in excused], run.leaks) == ([], [])
    assert sorted(run.faults.elements()) == sorted(kinds)


async def test_the_guarantees_hold_through_every_kind_of_fault(servers, tmp_path):
    replicas = [*SMALL, "intake-2", "intervention-2", "worker-3", "worker-4"]
    await weather(Run(servers, tmp_path, replicas, seed=1, lease=2, patience=600), list(FAULTS))


async def test_a_failover_that_loses_commits_repeats_no_write_if_replicas_are_waited_for(
    servers, tmp_path
):
    with with_sentinel(servers, tmp_path / "group", waits_for=1) as group:
        run, kinds = Run(group, tmp_path, SMALL, seed=1), ["failover after a second cut off"]
        # An ending that was read over HTTP can be lost, and is then reached a second time.
        await weather(run, kinds, excused=["one_result"], abort_at=None)


async def pause_past_the_lease(run, dice):
    for worker in run.stack.of("worker"):
        await freeze(run, dice, worker, run.lease + 1)


async def kill_amid_a_write(run, dice):
    for record in list(run.open.values()):
        if record.visits and (visit := record.visits[-1]).effect and visit.until is None:
            await kill(run, dice, next(r for r in run.stack.replicas if r.name == visit.sender))
            break
    await asyncio.sleep(run.lease + 2)


async def leave_alone(run, dice):
    await asyncio.sleep(0.1)


@pytest.mark.parametrize(
    ("mutation", "provoke", "tasks", "rules"),
    [
        (
            "no_fence",
            pause_past_the_lease,
            {"steps": ("hold", "book", "ship"), "latency": 0.7},
            {"no_repeated_write"},
        ),
        (
            "no_intent_record",
            kill_amid_a_write,
            {"steps": ("book", "ship"), "latency": 0.7},
            {"no_repeated_write", "intent_before_write"},
        ),
        (
            "no_deduplication",
            leave_alone,
            {"steps": ("ship", "pay"), "resends": True, "reaction": "approve"},
            {"no_repeated_write", "one_result", "one_verdict"},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_the_judge_catches_a_mutation(servers, tmp_path, mutation, provoke, tasks, rules):
    def caught():
        return rules <= {rule for rule, _ in run.violations}

    run = Run(servers, tmp_path, SMALL, seed=1, lease=1, env={"CHAOS_MUTATION": mutation})
    async with run.started(), asyncio.TaskGroup() as group, asyncio.timeout(240):
        load = group.create_task(run.load(20, lambda _: False, 100, **PLAIN | tasks))
        await asyncio.sleep(1)
        while not caught():
            await provoke(run, random.Random(1))
        load.cancel()
    assert caught()


@pytest.mark.parametrize(
    ("sabotage", "mutation", "error"),
    [
        ("del handrail.executor.ToolExecutor.invoke", "", "has no attribute 'invoke'"),
        (
            "handrail.store.redis.connection._SCRIPTS['commit'] = b''",
            "no_fence",
            "no longer checks",
        ),
    ],
)
def test_a_patch_whose_target_has_gone_stops_the_launcher(tmp_path, sabotage, mutation, error):
    code = f"import handrail.store, handrail.executor, chaos.launcher as l; {sabotage}; l.main()"
    env = {
        "CHAOS_ORDERS": str(tmp_path / "o"),
        "CHAOS_REPLICA": "worker",
        "CHAOS_MUTATION": mutation,
    }
    ended = subprocess.run(
        [sys.executable, "-c", code, "--help"],
        env=os.environ | env,
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
    )
    assert (ended.returncode, error in ended.stderr) == (1, True)
