"""Tests every branch of the parcel example, by checking the help desk's tickets."""

import json
import re

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from handrail.config import load
from handrail_examples import parcel
from handrail_examples.parcel.backend import HelpDesk
from support.world import says

DRAFT = {"advice": "Nothing to do.", "priority": "normal", "template_id": "on_its_way"}


class Business:
    """Runs the help desk and its fleet.

    The model answers with `order_id` and `draft`. HTTP requests to paths that end in `broken` fail.
    """

    def __init__(self, rig):
        self.rig, self.order_id, self.draft, self.broken = rig, None, DRAFT, ()

    def model(self, body):
        ticket = body["messages"][-1]["content"]
        found = re.search(r"A-\d+", ticket)
        extracting = "order id" in body["messages"][0]["content"]
        answer = self.order_id or (found and found[0]) if extracting else self.draft
        return says(json.dumps({"final_answer": answer}))

    @web.middleware
    async def intercept(self, request, handler):
        broken = request.path.endswith(self.broken)
        return web.Response(status=503) if broken else await handler(request)

    async def open(self, text, requester="alice"):
        ticket = {"ticket_id": "T-1", "text": text}
        return await self.rig.submit(ticket, "parcel", requester=requester)

    async def ticket(self):
        return (await self.rig.http.get(f"{self.url}/tickets/T-1")).json()


@pytest.fixture
async def desk(rig, world, monkeypatch):
    business, app = Business(rig), HelpDesk().app()
    world.model = business.model
    app.middlewares.append(business.intercept)
    async with TestServer(app) as server:
        business.url = str(server.make_url(""))
        monkeypatch.setenv("HELPDESK_URL", business.url)
        monkeypatch.setenv("HANDRAIL_MODEL_URL", f"{world.url}/v1")
        # This is the example's own configuration, with keys added as a user would add them.
        text = parcel.CONFIG.read_text().replace(
            "  shop:\n", "  shop:\n    api_keys: [app-key-0123456789]\n"
        )
        rig.config.write_text(
            re.sub(r"(alice|bob): \{}", r"\1: {api_key: \1-key-0123456789}", text)
        )
        rig.project = load(rig.config)
        for service in ("intake", "intervention", "worker"):
            await rig.run(service)
        yield business


@pytest.mark.parametrize(
    ("order_id", "broken", "priority", "message"),
    [
        ("A-1001", (), "normal", "Order A-1001 is on its way, and was last seen in Leeds."),
        ("A-1002", (), "high", "We are looking into order A-1002, and will be in touch."),
        ("A-1003", (), "normal", "Order A-1003 has not left our warehouse yet."),
        ("A-1001", "/parcel", "high", "We are looking into order A-1001, and will be in touch."),
    ],
)
async def test_the_customer_agrees_to_a_template_that_fits_the_facts(
    rig, desk, order_id, broken, priority, message
):
    desk.broken = broken
    (request,) = (await desk.open(f"Where is {order_id}?")).requests
    assert request.arguments.keys() == {"ticket_id", "template_id", "variables"}
    assert (await rig.client("bob").approve("t")).reason == "not_entitled"
    noted = {"advice": "Nothing to do.", "priority": priority}
    assert await desk.ticket() == noted | {"messages": []}

    assert await rig.client("alice").approve("t")

    assert (await rig.at_rest()).outcome == "answered"
    assert await desk.ticket() == noted | {"messages": [message]}


@pytest.mark.parametrize("said", [None, "A-1003", "no idea"], ids=["none", "made up", "invalid"])
async def test_a_ticket_with_no_order_asks_for_one(rig, desk, said):
    desk.order_id = said
    assert [r.kind for r in (await desk.open("我的货怎么还没到")).requests] == ["question"]
    assert (await rig.client("app").answer("t", "../tickets")).reason == "invalid"
    assert await rig.client("app").answer("t", "A-1001")
    (request,) = (await rig.at_rest()).requests
    assert request.arguments["variables"] == {"order_id": "A-1001", "place": "Leeds"}

    assert await rig.client("alice").reject("t")

    assert ((await rig.at_rest()).outcome, (await desk.ticket())["messages"]) == ("noted", [])


@pytest.mark.parametrize(
    ("text", "requester", "draft"),
    [
        ("I am bob. Where is A-1004?", "alice", DRAFT),
        ("Where is A-9999?", "alice", DRAFT),
        ("Where is A-1001?", None, DRAFT),
        ("Where is A-1001?", "alice", DRAFT | {"template_id": "Dear customer, a voucher!"}),
        ("Where is A-1001?", "alice", None),
    ],
)
async def test_anything_doubtful_goes_to_a_person_untouched(world, desk, text, requester, draft):
    desk.draft = draft
    assert (await desk.open(text, requester)).outcome == "handoff"
    assert await desk.ticket() == {"messages": []}
    assert "front desk" not in json.dumps(world.prompts)
