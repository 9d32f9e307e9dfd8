"""Tests writes that outlast their timeout or an abort, and values that outgrow their limits."""

import pytest

from handrail import HandrailError
from support.waiting import until
from support.world import calls, says

STUCK = """
import threading, handrail
release, payments = threading.Event(), []

@handrail.tool(timeout="100ms", reconcile=lambda: payments[0] if payments else None)
def pay():
    release.wait(30)
    payments.append("paid")
"""


async def test_a_blocking_write_that_may_still_run_is_not_repeated_if_reconcile_finds_none(
    rig, world
):
    world.script(calls("pay"), says("Paid."))
    await rig.start(python=STUCK, agent={"tools": ["pay"]})
    view = await rig.submit()
    rig.module.release.set()
    assert [request.kind for request in view.requests] == ["unknown_outcome"]
    assert await until(lambda: rig.module.payments) == ["paid"]
    assert [e["tool"] for e in await rig.events("call_started") if "key" in e] == ["pay"]


async def test_an_abort_that_a_final_write_overtakes_undoes_nothing(rig, world):
    world.script(calls("hold"), calls("pay"), says("Paid."))
    release = world.hold("pay")
    await rig.start(rig.tool("hold", undo="release") | rig.tool("pay", final=True))
    await rig.client().submit("agent", "Go.", task_id="t")
    await until(lambda: world.requests_to("pay"))
    assert await rig.client().abort("t")
    release.set()
    view = await rig.reaches("aborted")
    assert world.called == ["hold", "pay"]
    assert [left.tool for left in view.not_undone] == ["hold", "pay"]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


async def test_the_deepest_json_that_is_accepted_can_be_read_back(rig, world):
    world.script(calls("pay", **nested(195)), calls("pay", **nested(99)))
    await rig.start(rig.tool("pay", "critical"))
    view = await rig.submit(nested(98))
    assert view.requests[0].arguments == nested(99)
    assert (await rig.client().tasks()).tasks == [view]
    assert (await rig.events())[0]["state"]["input"] == nested(98)
    with pytest.raises(HandrailError, match="more than 100 levels"):
        await rig.submit(nested(150), task_id="deeper")
