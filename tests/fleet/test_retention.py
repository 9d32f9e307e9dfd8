import pytest

from handrail.config import ConfigError
from support.waiting import until
from support.world import calls, says

DAY = 86_400_000


async def age(rig, task_id, days):
    await rig.redis.zincrby(rig.key("finished"), -days * DAY, f"acme:{task_id}")


async def test_only_tasks_that_ended_long_ago_are_erased_and_wholly(rig, world):
    world.model = lambda body: calls("pay") if "Pay" in str(body["messages"]) else says("Done.")
    await rig.start(rig.tool("pay", "critical"), agent={"merge_within": "1h"})
    for task_id, text in {
        "old": "One.",
        "oldtwin": "One.",
        "recent": "Two.",
        "open": "Pay.",
    }.items():
        await rig.submit(text, task_id=task_id)
    await age(rig, "old", 31)
    await age(rig, "recent", 29)

    await rig.run("worker")

    async def erased():
        return not await rig.redis.keys(rig.key("*:acme:old*"))

    await until(erased)
    assert [view.task_id for view in (await rig.client().tasks()).tasks] == ["open", "recent"]
    assert [view.task_id for view in (await rig.client().tasks("succeeded")).tasks] == ["recent"]
    assert (await rig.submit("One.", task_id="again")).task_id == "again"


@pytest.mark.parametrize("retention", [30, "3m"])
async def test_a_retention_that_was_meant_as_days_or_months_is_refused(rig, retention):
    with pytest.raises(ConfigError, match="retention: must be at least 1h"):
        rig.configure(retention=retention)
