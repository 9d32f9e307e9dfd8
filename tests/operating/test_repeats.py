"""Tests what happens when a model asks again for a write that it has already made."""

import pytest

from support.world import both, calls, says

PAY = calls("pay", cents=5)


@pytest.mark.parametrize("turns", [(PAY, PAY), (both(PAY, PAY),), (PAY, calls("look"), PAY)])
async def test_the_model_gets_the_first_result(rig, world, turns):
    world.script(*turns, says("Paid."))
    world.tools["pay"] = lambda _: {"receipt": 77}
    await rig.start(rig.tool("pay") | rig.tool("look", "read"))
    assert ((await rig.submit()).status, len(world.requests_to("pay"))) == ("succeeded", 1)
    told = world.prompts[-1]["messages"][-1]["content"]
    assert ('{"receipt":77}' in told, "not run again" in told) == (True, True)


async def test_a_repeatable_tool_runs_again(rig, world):
    world.script(PAY, PAY, says("Paid twice."))
    await rig.start(rig.tool("pay", repeatable=True))
    await rig.submit()
    assert len({request.key for request in world.requests_to("pay")}) == 2


@pytest.mark.parametrize(("decision", "writes"), [("approve", 3), ("reject", 2)])
async def test_after_another_write_a_person_is_asked(rig, world, decision, writes):
    world.script(*(calls("light", on=on) for on in (True, False, True)), says("Done."))
    await rig.start(rig.tool("light"))
    (request,) = (await rig.submit()).requests
    twin, other = request.text.splitlines()
    assert (twin, len(world.called)) == ("This task has already made exactly this call.", 2)
    assert other == 'In this task, light {"on":false} was done and was not undone.'
    assert await rig.client().confirm("t", decision)
    assert ((await rig.at_rest()).status, len(world.called)) == ("succeeded", writes)
