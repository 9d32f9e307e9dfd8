"""The ways to send a task and to follow it."""

import asyncio
import sys
from functools import partial
from pathlib import Path

import orjson

import handrail
from features.project import staged
from handrail.dev.processes import Process
from harness import printer
from harness.callers import expect
from harness.table import judged
from harness.usage import Usage
from harness.witness import order, release, report
from harness.workload import ANSWER


async def entrances(bench):
    async def through(send, size, count, width=100):
        async def run(n):
            task = printer.task(n, context=[{"source": "crm", "data": "x" * size}])
            expect(await send(task), ANSWER)

        return await stage.measure(range(count), run, width, with_caller=True)

    async def plainly(caller, task):
        return (await caller.run(task))["output"]

    def submit(client, task):
        context = {fact["source"]: fact["data"] for fact in task["context"]}
        return client.submit(task["agent"], task["input"], context=context, wait=60)

    async def by_async_client(task):
        return (await submit(async_client, task)).output

    async def by_client(task):
        return (await asyncio.to_thread(submit, client, task)).output

    async def by_webhook(task):
        await stage.caller().submit(task | {"webhook": f"{bench.witness.url}/tools/result"})
        return (await bench.witness.take(1))[0].body["data"]["output"]

    async with staged(bench) as (stage, compare), stage.amqp() as amqp:
        access = stage.caller().url, stage.fleet.key("default")
        bench.witness.watch(lambda call: call.name == "result")
        async with handrail.AsyncClient(*access) as async_client:
            with handrail.Client(*access) as client:
                for way, send in {
                    "HTTP": partial(plainly, stage.caller()),
                    "AMQP": partial(plainly, amqp),
                    "`AsyncClient`": by_async_client,
                    "`Client`, in threads": by_client,
                    "HTTP and a result webhook": by_webhook,
                }.items():
                    figure = f"The yardstick and its caller by {way}, {{:,}} bytes of context"
                    await compare.small_and_large(figure, partial(through, send), 5000)
        await command_line(bench, stage)


async def command_line(bench, stage):
    env = {"HANDRAIL_URL": stage.caller().url, "HANDRAIL_API_KEY": stage.fleet.key("default")}
    await stage.succeed(
        order("look", steps := bench.size(200)) | {"task_id": "long"}, report(steps)
    )
    for about, words, sign in (
        ("submit --wait", ["submit", "printer", "It is down.", "--wait"], ANSWER),
        ("list", ["list"], "long"),
        (f"show, {steps} steps", ["show", "long"], f"All {steps} calls"),
    ):
        command, log = [Path(sys.executable).with_name("handrail"), *words], bench.directory / "cli"
        with Usage({}) as usage:
            (program := Process(command, log=log, env=env)).finish()
        expect(sign in "\n".join(program.new_lines()), True, program.tail())
        judged(f"`handrail` {about}", f"{usage.seconds:.2f} s", "under 1 s", usage.seconds < 1)


async def watch(caller, task_id, opened):
    """Checks that no event is missed, and returns the last draft of the answer."""
    headers, numbers, draft = caller.headers | {"Accept": "text/event-stream"}, [], ""
    async with caller.http.get(f"{caller.url}/v1/tasks/{task_id}/events", headers=headers) as reply:
        await opened.wait()
        async for line in reply.content:
            if not line.startswith(b"data:"):
                continue
            if (event := orjson.loads(line[5:]))["type"] == "token":
                draft = draft[: event["offset"]] + event["text"]
            else:
                numbers.append(event["seq"])
    expect(event["type"], "task_finished")
    expect(numbers, list(range(1, len(numbers) + 1)))
    expect(report(3).startswith(draft), True, draft)
    return draft


async def streams(bench):
    """Tasks are held in their first call until every watcher has connected."""
    witness, watchers = bench.witness, bench.size(1000)
    async with staged(bench) as (stage, compare):
        await stage.launch(f"worker --concurrency {watchers}")
        for count in (1, watchers):
            witness.watch(lambda call: call.body["n"] == 1, holds=True)
            tasks, opened = [order("look", 3) for _ in range(count)], asyncio.Barrier(watchers + 1)
            await asyncio.gather(*map(stage.caller().submit, tasks))
            held, before = await witness.take(count), stage.megabytes("intake")
            with stage.usage() as usage:
                names = (tasks[n % count]["task_id"] for n in range(watchers))
                watching = asyncio.gather(*(watch(stage.caller(), n, opened) for n in names))
                await opened.wait()
                memory = stage.megabytes("intake") - before
                release(held)
                expect(any(await watching), True, "No watcher was sent a token.")
            figure = f"{watchers:,} SSE watchers of {count:,} streamed tasks"
            compare.judge(f"{figure}, for each", usage.per(watchers))
            judged(f"{figure}: intake's memory", f"{memory:+.0f} MB", "under 100 MB", memory < 100)


async def journals(bench):
    async def read(part, steps, count):
        async def get(_):
            found = await stage.caller().get(f"/v1/tasks/{task['task_id']}/{part}")
            if part == "prompts":
                expect([turn["exact"] for turn in found], [True] * (steps + 1))
            else:
                expect(found[-1]["type"], "task_finished")

        await stage.succeed(task := order("look", steps), report(steps))
        return await stage.measure(range(count), get, width=1)

    async with staged(bench) as (stage, compare):
        await compare.small_and_large("The events of {} steps", partial(read, "events"), 10)
        # Each prompt repeats the last, so the answer itself grows faster than the steps.
        await compare.once("The prompts of 10 steps", partial(read, "prompts"), 10)
