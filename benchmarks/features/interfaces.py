"""Measures each way of submitting a task and of following it."""

import asyncio
import sys
from functools import partial
from pathlib import Path

import orjson

import handrail
from features.project import deployed
from handrail.dev.processes import Process
from harness import printer
from harness.callers import expect
from harness.recorder import final_answer, release, scripted_task
from harness.table import print_figure
from harness.usage import Usage
from harness.workload import ANSWER


async def entrances(bench):
    async def through(send, size, count, concurrency=100):
        async def run(n):
            task = printer.task(n, context=[{"source": "crm", "data": "x" * size}])
            expect(await send(task), ANSWER)

        return await deployment.measure(range(count), run, concurrency, with_caller=True)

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
        await deployment.caller().submit(task | {"webhook": f"{bench.recorder.url}/tools/result"})
        return (await bench.recorder.take(1))[0].body["data"]["output"]

    async with deployed(bench) as (deployment, compare), deployment.amqp() as amqp:
        access = deployment.caller().url, deployment.fleet.key("default")
        bench.recorder.watch(lambda call: call.name == "result")
        async with handrail.AsyncClient(*access) as async_client:
            with handrail.Client(*access) as client:
                for way, send in {
                    "HTTP": partial(plainly, deployment.caller()),
                    "AMQP": partial(plainly, amqp),
                    "`AsyncClient`": by_async_client,
                    "`Client`, in threads": by_client,
                    "HTTP and a result webhook": by_webhook,
                }.items():
                    figure = f"The yardstick and its caller by {way}, {{:,}} bytes of context"
                    await compare.small_and_large(figure, partial(through, send), 5000)
        await command_line(bench, deployment)


async def command_line(bench, deployment):
    env = {
        "HANDRAIL_URL": deployment.caller().url,
        "HANDRAIL_API_KEY": deployment.fleet.key("default"),
    }
    await deployment.succeed(
        scripted_task("look", steps := bench.size(200)) | {"task_id": "long"}, final_answer(steps)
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
        print_figure(
            f"`handrail` {about}", f"{usage.seconds:.2f} s", "under 1 s", usage.seconds < 1
        )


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
    expect(final_answer(3).startswith(draft), True, draft)
    return draft


async def streams(bench):
    """Measures event streams. Tasks are held in their first call until every watcher connects."""
    recorder, watchers = bench.recorder, bench.size(1000)
    async with deployed(bench) as (deployment, compare):
        await deployment.launch(f"worker --concurrency {watchers}")
        for count in (1, watchers):
            recorder.watch(lambda call: call.body["n"] == 1, holds=True)
            tasks, opened = (
                [scripted_task("look", 3) for _ in range(count)],
                asyncio.Barrier(watchers + 1),
            )
            await asyncio.gather(*map(deployment.caller().submit, tasks))
            held, before = await recorder.take(count), deployment.megabytes("intake")
            with deployment.usage() as usage:
                names = (tasks[n % count]["task_id"] for n in range(watchers))
                watching = asyncio.gather(*(watch(deployment.caller(), n, opened) for n in names))
                await opened.wait()
                memory = deployment.megabytes("intake") - before
                release(held)
                expect(any(await watching), True, "No watcher was sent a token.")
            figure = f"{watchers:,} SSE watchers of {count:,} streamed tasks"
            compare.judge(f"{figure}, for each", usage.per(watchers))
            print_figure(
                f"{figure}: intake's memory", f"{memory:+.0f} MB", "under 100 MB", memory < 100
            )


async def journals(bench):
    async def read(part, steps, count):
        async def get(_):
            found = await deployment.caller().get(f"/v1/tasks/{task['task_id']}/{part}")
            if part == "prompts":
                expect([turn["exact"] for turn in found], [True] * (steps + 1))
            else:
                expect(found[-1]["type"], "task_finished")

        await deployment.succeed(task := scripted_task("look", steps), final_answer(steps))
        return await deployment.measure(range(count), get, concurrency=1)

    async with deployed(bench) as (deployment, compare):
        await compare.small_and_large("The events of {} steps", partial(read, "events"), 10)
        # Each prompt repeats the one before, so the response itself grows faster than the steps.
        await compare.once("The prompts of 10 steps", partial(read, "prompts"), 10)
