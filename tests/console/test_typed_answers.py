"""Tests that typed answers take their field's type, and that a request's text is shown whole."""

import pytest
from aiohttp import web
from playwright.async_api import expect

from support.questionnaire import QUESTIONNAIRE
from support.waiting import until
from support.world import calls, says


@pytest.fixture
async def in_doubt(rig, world):
    world.tools["pay"] = lambda _: web.Response(status=502)
    await rig.start(rig.tool("pay", timeout="0.3s", undo="refund"), python=QUESTIONNAIRE)
    return await rig.submit({"n": 1}, "flow")


async def test_each_value_takes_the_type_of_its_field(rig, in_doubt, open_console):
    page = await open_console("/request?task=t")
    field, notice = page.locator("[name=result]"), page.locator("main output")

    async def send(button="Answer"):
        await page.get_by_role("button", name=button, exact=True).click()
        await expect(notice).to_contain_text("Recorded")
        await rig.at_rest()
        await page.goto("/request?task=t")

    await field.fill("20270102001")
    await send("Happened")
    for typed in ("3.10", "是"):
        await field.fill(typed)
        await send()
    await field.fill("a dozen")
    await page.get_by_role("button", name="Answer").click()
    await expect(notice).to_contain_text("Type a number")
    await expect(field).to_have_value("a dozen")
    await field.fill("１２")
    await send()
    await expect(field.locator("option")).to_have_text(["", "slow", "fast"])
    await field.select_option("fast")
    await send()

    typed = {"receipt": "20270102001", "version": "3.10", "rush": True, "size": 12, "speed": "fast"}
    assert (await rig.reaches("succeeded")).output == typed


async def test_a_result_typed_for_a_retried_undo_takes_the_type_of_its_writes_field(
    rig, world, in_doubt, visit
):
    world.tools["refund"] = lambda r: {} if r.body["result"] else web.Response(status=400)
    visitor = await visit()
    assert (await visitor.decide(in_doubt, "happened")).is_success
    for answer in ("1", "no"):  # The undo then fails at a step whose own field is a number.
        assert (await visitor.decide(await rig.at_rest(), "answer", result=answer)).is_success
    await rig.at_rest()
    await rig.client().abort("t")

    async def undo_has_failed():
        view = await rig.client().get("t")
        return [request.kind for request in view.requests] == ["failure"] and view

    assert (await visitor.decide(await until(undo_has_failed), "retry", result="0070")).is_success
    await rig.reaches("aborted")
    assert world.requests_to("refund")[-1].body["result"] == "0070"


@pytest.mark.parametrize("typed", ["3.10", "[1]"])
async def test_an_agents_question_takes_text(rig, world, visit, typed):
    world.script(calls("ask_user", question="Which?"), says("Done."))
    await rig.start(agent={"tools": ["ask_user"]})
    assert (await (await visit()).decide(await rig.submit(), "answer", result=typed)).is_success
    assert (await rig.events("request_decided"))[0]["result"] == typed


async def test_a_requests_text_is_whole_on_every_page(rig, world, visit):
    text = "The customer was charged twice. " * 60 + "That is all."
    world.script(calls("pay"), says("Done."))
    await rig.start(rig.tool("pay", "critical", approval={"card": text}))
    request, visitor = (await rig.submit()).requests[0], await visit()
    assert text in await visitor.text("/")
    assert text in await visitor.text("/request", task="t", id=request.request_id)
    assert (await visitor.text("/task", task="t")).count(text) == 2
