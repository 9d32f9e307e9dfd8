"""Each intervention through each entrance, and approvals by card."""

import asyncio
import uuid
from datetime import UTC, datetime
from functools import partial

import orjson

from features.project import SECRET, staged
from handrail.channels.signed import headers_for
from harness.callers import approval, expect
from harness.witness import order, report, result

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


async def intervene(bench, stage, caller, kind, writes, count):
    """From the message to the end of a task that waited for approval after so many writes."""

    async def settle(parked):
        expect(await caller.intervene(intervention(kind, parked)), {"applied": True})
        view = await stage.caller().rest(parked["task_id"])
        if kind == "abort":
            expect(view["status"], "aborted", view)
        elif kind == "reject":
            expect(REASON in view["output"], True, view)
        else:
            expect(view["output"], report(writes + 1), view)

    tasks = (order("hold", writes, then="pay") for _ in range(count))
    views = await asyncio.gather(*map(stage.park, tasks))
    bench.witness.watch(lambda _: True)
    usage = await stage.measure(views, settle)
    effects = {"approve": 1, "modify": 1, "abort": writes}.get(kind, 0)
    expect(bench.witness.calls.qsize(), count * effects, "These are payments, or undos.")
    return usage


async def interventions(bench):
    async with staged(bench) as (stage, compare), stage.amqp() as amqp:
        for entrance, caller in {"HTTP": stage.caller("intervention"), "AMQP": amqp}.items():
            for kind in ("approve", "reject", "modify", "override", "abort"):
                figure = f"{kind.title()} over {entrance} after {{}} writes, to the task's end"
                cost = partial(intervene, bench, stage, caller, kind)
                await compare.small_and_large(figure, cost, 2, count=200)


async def cards(bench):
    async def click(card):
        press = {"tenant": "default", "card_id": card["card_id"], "account": "alice"}
        body, bot = orjson.dumps(press | {"decision": "approve"}), stage.caller("intervention")
        headers = headers_for(SECRET, uuid.uuid4().hex, body, datetime.now(UTC))
        async with bot.http.post(f"{bot.url}/v1/channels/bot", data=body, headers=headers) as reply:
            expect((await reply.json())["applied"], True)

    async def by_card(reads, count):
        bench.witness.watch(lambda call: call.name == "bot")
        tasks = [order("look", reads, then="carded") for _ in range(count)]
        with stage.usage() as usage:
            await asyncio.gather(*map(stage.park, tasks))
            opened = await bench.witness.take(count)
            await asyncio.gather(*(click(call.body["data"]) for call in opened))
            closed = await bench.witness.take(count)
            views = await asyncio.gather(*(stage.caller().rest(t["task_id"]) for t in tasks))
        expect({call.body["type"] for call in closed}, {"request.closed"})
        expect({view["output"] for view in views}, {report(reads + 1)})
        return usage

    async with staged(bench) as (stage, compare):
        figure = "A task of {} reads, with a card sent, clicked and closed"
        await compare.small_and_large(figure, by_card, 2)
