"""Tests that an operator's mistake causes no wrong payment, and no second one without a warning."""

from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web

from handrail import HandrailError
from support.waiting import until
from support.world import calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")

APPROVE = {"intervention_type": "confirm", "decision": "approve"}
CARD = "4111111111111111"
PAYMENT = {"cents": 900, "card": CARD, "to": [{"pin": 12}, {"pin": 34}], "memo": f"From {CARD}"}
SHOWN = {"card": "****1111", "to": [{"pin": "****"}] * 2, "memo": "From ****1111"}
ORDER = """
    from handrail import End, State, Workflow
    class Order(State):
        cents: int
        card: str
    order = Workflow("order", Order, modifiable=["cents", "card"])
    order.step("pay", "pay")
    order.step("done", End("paid"))
"""
UNDO = """
    import handrail
    refunded = []
    def refund(result: dict):
        refunded.append(result)
    @handrail.tool(level="write", timeout="1s", undo=refund)
    def pay() -> dict:
        raise OSError("no reply")
"""


async def asks(rig, kind, task_id="t"):
    async def its_request():
        return [r for r in (await rig.client().get(task_id)).requests if r.kind == kind]

    return (await until(its_request))[0]


async def test_a_masked_value_is_kept_or_refused_and_never_sent(rig, world):
    world.script(calls("pay", **PAYMENT), says("Done."))
    await rig.start(rig.tool("pay", "critical", sensitive=["card", "pin"]))
    client = rig.client()
    assert (await rig.submit()).requests[0].arguments == PAYMENT | SHOWN
    for place, params in {
        "card": {"card": "****2222"},
        "memo": {"memo": "Paid from ****1111"},
        "to.0.pin": {"to": [{"pin": "****"}]},
    }.items():
        verdict = await client.modify("t", params, approve=True)
        assert (verdict.reason, verdict.detail.partition(":")[0]) == ("invalid", place)
    assert "result.card" in (await client.override("t", {"card": "****1111"})).detail
    assert await client.modify("t", SHOWN | {"cents": 46}, approve=True)
    await rig.reaches("succeeded")
    assert [request.body for request in world.requests] == [PAYMENT | {"cents": 46}]


async def test_a_workflows_masked_field_is_kept_too(rig, world):
    fields = {"type": "object", "properties": {"cents": {}, "card": {}}}
    await rig.start(
        rig.tool("pay", "critical", sensitive=["card"], parameters=fields), python=ORDER
    )
    await rig.submit({"cents": 900, "card": CARD}, "order")
    assert await rig.client().modify("t", {"cents": 46, "card": "****1111"}, approve=True)
    await rig.reaches("succeeded")
    assert [request.body for request in world.requests] == [{"cents": 46, "card": CARD}]


async def test_an_approver_hears_of_a_payment_that_was_edited_and_made(rig, world):
    world.script(*[calls("pay", cents=900, pin=73)] * 2, says("Done."))
    await rig.start(rig.tool("pay", "critical", sensitive=["pin"]))
    assert (await rig.submit()).requests[0].text is None
    assert await rig.client().modify("t", {"cents": 90}, approve=True)
    text = (await asks(rig, "approval")).text.replace(" ", "")
    assert '{"cents":90,"pin":"****"}wasdone' in text


async def test_a_write_that_a_person_said_did_not_happen_is_not_repeated_unasked(rig, world):
    world.script(calls("pay"), says("Done."))
    world.tools["pay"] = lambda _: web.Response(status=500)
    await rig.start(rig.tool("pay", undo="refund", timeout="100ms"))
    client = rig.client()
    assert "say that it did not" in (await rig.submit()).requests[0].text
    (outcome,) = (await client.abort_all("t", confirm=True)).outcomes
    assert outcome.detail == "stops once it is known whether pay happened; undoes pay"
    with pytest.raises(HandrailError, match="it is stopping"):
        await client.erase("t")
    assert await rig.client("bob").confirm("t", "retry")
    await rig.reaches("aborted")

    (outcome,) = (await client.retry("t", confirm=True)).outcomes
    assert "a person is asked" in outcome.detail
    (request,) = (await rig.at_rest(outcome.fork)).requests
    assert (request.kind, world.called) == ("approval", ["pay"])
    assert "bob said it did not happen" in request.text


async def test_a_result_that_an_undo_lacks_is_given_later_and_no_other_is_ignored(rig, world):
    world.script(calls("pay"), says("Done."))
    await rig.start(python=UNDO, agent={"tools": ["pay"]})
    client, receipt = rig.client(), {"receipt": 7}
    await rig.submit()
    assert (await client.confirm("t", "retry", result=receipt)).reason == "invalid"
    assert await client.abort("t")
    assert await client.confirm("t", "happened")
    assert "retry with that result" in (await asks(rig, "failure")).text
    assert "override" in (await client.explain("t")).reasons[0].remedy
    assert (await client.override("t", receipt)).reason == "invalid"
    assert await client.confirm("t", "retry", result=receipt)
    assert ((await rig.reaches("aborted")).not_undone, rig.module.refunded) == ([], [receipt])


async def test_a_key_from_the_environment_reaches_nobody(rig, world, monkeypatch):
    variables = {
        "SHOP_API_KEY": "sk-live/8f3a91",
        "DB_PASSWORD": "postgres",
        "SSH_KEY": "/etc/id_1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    python = f"""
        import os, handrail
        @handrail.tool(level="read")
        def look(fail: bool) -> dict:
            said = " ".join(os.environ[name] for name in {list(variables)})
            if fail:
                raise handrail.ToolError(said)
            return {{"said": said}}
    """
    world.script(calls("look", fail=True), calls("look", fail=False), says("Done."))
    await rig.start(python=python, agent={"tools": ["look"]})
    await rig.submit()
    assert str(world.prompts[-1]).count("[secret] postgres /etc/id_1") == 2
    assert "8f3a91" not in str(await rig.events())


@pytest.mark.parametrize("clock_ahead", [None, 0, 3])
async def test_an_approval_published_twice_does_not_approve_the_next_call(rig, world, clock_ahead):
    world.script(calls("pay", cents=1), calls("pay", cents=99999), says("Done."))
    await rig.start(rig.tool("pay", "critical"))
    await rig.submit()
    bot = await rig.amqp()
    body = {"task_id": "t", "approver_id": "alice", **APPROVE}
    stamp = None if clock_ahead is None else datetime.now(UTC) + timedelta(seconds=clock_ahead)
    assert await bot.ask("interventions", body, timestamp=stamp) == {"applied": True}
    await until(lambda: world.requests)
    second = await asks(rig, "approval")

    assert (await bot.ask("interventions", body, timestamp=stamp))["reason"] == "ambiguous_request"

    assert len(world.requests) == 1
    assert (await bot.ask("interventions", body | {"request_id": second.request_id}))["applied"]
    await rig.reaches("succeeded")


@pytest.mark.parametrize(
    ("extra", "applied"),
    [
        ({"target_step": "pay"}, True),
        ({"target_step": "hold"}, False),
        ({"newParameters": {"cents": 1}}, False),
        ({"arguments": {"cents": 1}}, False),
        ({"source": {"bot": "wecom"}}, False),
        ({"metadata": {"bot": "wecom"}}, True),
    ],
)
async def test_an_approval_of_something_else_approves_nothing(rig, world, extra, applied):
    world.script(calls("pay", cents=100), says("Done."))
    await rig.start(rig.tool("pay", "critical"))
    await rig.submit()
    body = {"task_id": "t", "approver_id": "alice", **APPROVE, **extra}
    assert (await (await rig.amqp()).ask("interventions", body))["applied"] == applied
    assert (await rig.at_rest()).status == ("succeeded" if applied else "waiting")
