"""Creates a release's samples: the Redis keys of a real fleet, with a task in every state.

The script kills the worker while calls are in flight, and then dumps the keys. Run it for each
release, and keep the files of earlier releases:

    cd tests && uv run python -m upgrades.make_samples upgrades/samples/VERSION.json
"""

import asyncio
import json
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp import web

from support.rig import Rig
from support.servers import real_servers
from support.waiting import until
from support.world import World
from upgrades import shop, snapshots
from upgrades.shop import SAMPLES

# HANGS and STATUSES are keyed by task id and tool. A result webhook has no task id.
HANGS = {
    ("reading", "single"),
    ("writing", "ship"),
    ("writing-idempotent", "upsert"),
    ("undoing", "release"),
}
STATUSES = {
    ("unknown-outcome", "quick"): 500,
    ("settling", "ship"): 500,
    ("retry", "ship"): 429,
    ("failure", "release"): 400,
    ("tripped", "flaky"): 503,
    ("", "hook"): 503,
}
RETRY_IN_AN_HOUR = {"Retry-After": "3600"}


def script_world(world):
    """Makes the model and the tools hang or fail, so that each task stops in its sample's state.

    Returns two collections that fill as tasks run: the writes that took effect, and the hung tasks.
    """
    effects, hanging = [], set()

    async def hang(name):
        hanging.add(name)
        await asyncio.Event().wait()

    async def model(body):
        name, action, stalls = shop.next_action(body)
        if stalls and name == "asking-model":
            await hang(name)
        if stalls or action == "refuse":
            return (
                web.Response(status=500, headers=RETRY_IN_AN_HOUR)
                if stalls
                else web.Response(status=400)
            )
        return shop.reply(action)

    async def tool(request):
        task_and_tool = request.task_id or "", request.tool
        status = STATUSES.get(task_and_tool, 200)
        if request.key and status in (200, 500):
            effects.append([*task_and_tool, request.key])
        if task_and_tool in HANGS:
            await hang(request.task_id)
        return web.json_response(
            {}, status=status, headers=RETRY_IN_AN_HOUR if status == 429 else None
        )

    world.model = model
    names = (
        "hold",
        "release",
        "ship",
        "quick",
        "rated",
        "costly",
        "upsert",
        "single",
        "flaky",
        "hook",
    )
    world.tools = dict.fromkeys(names, tool)
    return effects, hanging


async def make(rig):
    """Brings every sample into its state, and returns the content of the samples file."""
    effects, hanging = script_world(rig.world)
    shop.configure(rig)
    await rig.run("intake")
    await rig.run("intervention")
    # The application submits, because an operator may not approve a task of their own.
    submitter, client = rig.client("app"), rig.client("alice")
    options = {
        "start": {"start_at": datetime.now(UTC) + timedelta(hours=1)},
        "webhook": {"webhook": f"{rig.world.url}/tools/hook"},
        "conversation": {"conversation_id": "c"},
        "lane": {"conversation_id": "c"},
        "queued": {"priority": 3, "labels": {"shop": "north"}, "context": {"crm": {"tier": 1}}},
    }

    async def submit(name):
        sample = SAMPLES[name]
        given = sample.input if isinstance(sample.input, dict) else f"{name} {sample.input}"
        await submitter.submit(sample.agent, given, task_id=name, **options.get(name, {}))

    async def is_ready(name):
        view, sample = await client.get(name), SAMPLES[name]
        in_flight = sample.status in ("running", "undoing")
        return shop.matches(sample, view) and (name in hanging or not in_flight)

    # This task is accepted with the tool `new`, which the worker then lacks.
    await submit("code")
    shop.configure(rig, without=["new"])
    worker = await rig.spawn("worker")
    await client.pause("paused")
    for name in list(SAMPLES)[1:-2]:
        await submit(name)
        if name in ("aborted", "half-approved", "approved"):
            await rig.at_rest(name)
        if name == "approved":
            await until(lambda: is_ready("code"))
            worker.process.kill()
        if name in ("aborted", "half-approved", "approved"):
            verdict = await (client.abort if name == "aborted" else client.approve)(name)
            assert verdict.applied, (name, verdict)
        await until(lambda name=name: is_ready(name))
    await submit("queued")
    await submit("letter")
    for app in rig.apps:
        # Leave the abort's message in the outbox, as if the replica had died before sending it.
        app.outbox.send_in_background = lambda messages: None
    assert await client.abort("letter")
    return {
        "world": rig.world.url,
        "tasks": list(SAMPLES),
        "effects": effects,
    } | await snapshots.take(rig)


async def main(servers, directory):
    async with World() as world, Rig(servers, world, directory, lease="10m") as rig:
        return await make(rig)


if __name__ == "__main__":
    (target,) = map(Path, sys.argv[1:])
    if target.exists():
        sys.exit(f"{target} exists, and a release's samples never change")
    with TemporaryDirectory() as scratch, real_servers(Path(scratch) / "servers") as running:
        snapshot = asyncio.run(main(running, Path(scratch)))
    target.write_text(json.dumps(snapshot, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
