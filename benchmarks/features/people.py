"""Measures each kind of intervention over HTTP and AMQP, and approvals by card."""

import asyncio
import uuid
from datetime import UTC, datetime
from functools import partial

import orjson

from features.project import SECRET, deployed
from handrail.channels.signed import headers_for
from harness.callers import approval, expect
from harness.recorder import final_answer, result, scripted_task

REASON = "Not today."


def intervention(kind, view):
    (request,) = view["requests"]
    arguments, sender = request["arguments"], {"task_id": view["task_id"], "approver_id": "alice"}
    if kind in ("approve", "reject"):
        return approval(view) | {"decision": kind, "comment": REASON}
    details = {
        "modify": {"new_params": arguments | {"size": 1}, "decision": "approve"},
        "override": {"result": result(**arguments)},
        "abort": {},
    }
    return sender | {"intervention_type": kind} | details[kind]


async def intervene(bench, deployment, caller, kind, writes, count):
    """Measures from an intervention to the end of a task that waits after `writes` writes."""

    async def settle(parked):
        expect(await caller.intervene(intervention(kind, parked)), {"applied": True})
        view = await deployment.caller().rest(parked["task_id"])
        if kind == "abort":
            expect(view["status"], "aborted", view)
        elif kind == "reject":
            expect(REASON in view["output"], True, view)
        else:
            expect(view["output"], final_answer(writes + 1), view)

    tasks = (scripted_task("hold", writes, then="pay") for _ in range(count))
    views = await asyncio.gather(*map(deployment.park, tasks))
    bench.recorder.watch(lambda _: True)
    usage = await deployment.measure(views, settle)
    effects = {"approve": 1, "modify": 1, "abort": writes}.get(kind, 0)
    expect(
        bench.recorder.calls.qsize(), count * effects, "This is the number of payments or undos."
    )
    return usage


async def interventions(bench):
    async with deployed(bench) as (deployment, compare), deployment.amqp() as amqp:
        for transport, caller in {"HTTP": deployment.caller("intervention"), "AMQP": amqp}.items():
            for kind in ("approve", "reject", "modify", "override", "abort"):
                figure = f"{kind.title()} over {transport} after {{}} writes, to the task's end"
                cost = partial(intervene, bench, deployment, caller, kind)
                await compare.small_and_large(figure, cost, 2, count=200)


async def cards(bench):
    async def click(card):
        press = {"tenant": "default", "card_id": card["card_id"], "account": "alice"}
        body, bot = orjson.dumps(press | {"decision": "approve"}), deployment.caller("intervention")
        headers = headers_for(SECRET, uuid.uuid4().hex, body, datetime.now(UTC))
        async with bot.http.post(f"{bot.url}/v1/channels/bot", data=body, headers=headers) as reply:
            expect((await reply.json())["applied"], True)

    async def by_card(reads, count):
        bench.recorder.watch(lambda call: call.name == "bot")
        tasks = [scripted_task("look", reads, then="carded") for _ in range(count)]
        with deployment.usage() as usage:
            await asyncio.gather(*map(deployment.park, tasks))
            opened = await bench.recorder.take(count)
            await asyncio.gather(*(click(call.body["data"]) for call in opened))
            closed = await bench.recorder.take(count)
            views = await asyncio.gather(*(deployment.caller().rest(t["task_id"]) for t in tasks))
        expect({call.body["type"] for call in closed}, {"request.closed"})
        expect({view["output"] for view in views}, {final_answer(reads + 1)})
        return usage

    async with deployed(bench) as (deployment, compare):
        figure = "A task of {} reads, with a card sent, clicked and closed"
        await compare.small_and_large(figure, by_card, 2)
