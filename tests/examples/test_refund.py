"""Tests every branch of the refund example, by checking the shop's ledger."""

import asyncio
import json
import sqlite3
import sys
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from handrail.config import load
from handrail.dev.processes import free_port
from handrail_examples import refund
from handrail_examples.refund.backend import Shop
from handrail_examples.refund.cases import PAID, RELEASED
from handrail_examples.refund.workflow import Refund, decide
from support.chat.wecom import WeComApp
from support.waiting import until
from support.world import says

GOOD, BORDERLINE, STUCK, UNSHIPPED, LOW, DAMAGED = (f"A-100{n}" for n in range(1, 7))
DECISIONS = ["approve", "reject", "escalate"]


class Business:
    """Runs the shop and its fleet.

    `faults` maps a part of a path to an HTTP status or a handler, which answers in the shop's
    place.
    """

    def __init__(self, rig, db):
        self.rig, self.db, self.faults, self.paths = rig, db, {}, []

    @web.middleware
    async def intercept(self, request, handler):
        self.paths.append(request.path)
        fault = next((f for part, f in self.faults.items() if part in request.path), None)
        if isinstance(fault, int):
            return web.Response(status=fault)
        return await (fault(request, handler) if fault else handler(request))

    def effects(self, order_id):
        query = "SELECT effect FROM ledger WHERE order_id = ? ORDER BY entry"
        return [row["effect"] for row in self.db.execute(query, [order_id])]

    async def ask(self, order_id, task_id="t", reason="It broke."):
        return await self.rig.submit({"order_id": order_id, "reason": reason}, "refund", task_id)

    async def review(self, decision, who="alice", task_id="t"):
        assert await self.rig.client(who).confirm(task_id, decision)
        return await self.rig.at_rest(task_id)


def adviser(**arguments):
    def model(body):
        if body["messages"][-1]["content"].startswith("Tool result"):
            return says(json.dumps({"final_answer": "Looks honest."}))
        return says(json.dumps({"name": "refund_history", "arguments": arguments}))

    return model


async def lose_the_reply(request, handler):
    reply = await handler(request)
    request.transport.abort()
    return reply


@pytest.fixture
async def wecom(request, rig, monkeypatch):
    """Yields a WeCom stand-in that the example uses, or None unless the parameter is true."""
    if not getattr(request, "param", False):
        yield None
        return
    async with WeComApp("shop") as chat:
        chat.callback_url = f"{rig.urls['intervention']}/v1/channels/wecom"
        names = {"encoding_aes_key": "aes_key", "base_url": "url"}
        for name, value in chat.settings().items():
            monkeypatch.setenv(f"WECOM_{names.get(name, name).upper()}", str(value))
        monkeypatch.setenv("REFUND_CHANNEL", "wecom")
        monkeypatch.delitem(sys.modules, Refund.__module__)  # It reads REFUND_CHANNEL on import.
        yield chat


@pytest.fixture
async def shop(rig, world, wecom, monkeypatch):
    world.model = adviser()
    with closing(sqlite3.connect(":memory:")) as db:
        business, app = Business(rig, db), Shop(db).app()
        app.middlewares.append(business.intercept)
        async with TestServer(app) as server:
            business.url = str(server.make_url(""))
            monkeypatch.setenv("SHOP_URL", business.url)
            monkeypatch.setenv("HANDRAIL_MODEL_URL", f"{world.url}/v1")
            # This is the example's own configuration, with keys added as a user would add them.
            text = refund.CONFIG.read_text().replace(
                "  shop:\n", "  shop:\n    api_keys: [app-key-0123456789]\n"
            )
            for name in ("alice", "bob"):
                operator = {
                    "api_key": f"{name}-key-0123456789",
                    "accounts": {"wecom": f"{name}.wang"},
                }
                text = text.replace(f"{name}: {{}}", f"{name}: {json.dumps(operator)}")
            head, start, rest = text.partition("\n#channels:")
            rig.config.write_text(head + (start + rest).replace("\n#", "\n") if wecom else text)
            rig.project = load(rig.config)
            for service in ("intake", "intervention", "worker"):
                await rig.run(service)
            yield business


@pytest.mark.parametrize("wecom", [True], indirect=True)
async def test_a_review_in_wecom_is_escalated_and_then_paid(shop, wecom):
    await shop.ask(BORDERLINE)
    first = await until(lambda: wecom.card_for("alice.wang"))
    for part in ("pay_refund", "cents: 12900", "borderline", "Looks honest.", "截止"):
        assert part in first.text
    assert list(first.buttons.values()) == ["批准", "拒绝", "上报"]
    assert wecom.card_for("bob.wang") is None

    await wecom.click(first, "alice.wang", "escalate")
    second = await until(lambda: wecom.card_for("bob.wang"))
    assert shop.effects(BORDERLINE) == ["hold"]
    await wecom.click(second, "bob.wang", "approve")

    assert (await shop.rig.reaches("succeeded")).outcome == "refunded"
    assert shop.effects(BORDERLINE) == PAID
    await until(lambda: "alice 已上报" in first.text and "bob 已批准" in second.text)


@pytest.mark.parametrize("contrary", [False, True])
async def test_the_cases_verify_whatever_the_reviewer_says(shop, contrary):
    opposite = {None: None, "approve": "reject", "reject": "approve"}
    for number, case in enumerate(refund.CASES):
        decision = opposite[case.decision] if contrary else case.decision
        view = await shop.rig.submit(case.input, "refund", task_id := str(number))
        if decision:
            assert shop.effects(case.input["order_id"]) == ["hold"]
            assert "ledger shows hold" in await asyncio.to_thread(
                case.verify, shop.url, view, decision
            )
            view = await shop.review(decision, task_id=task_id)
        assert await asyncio.to_thread(case.verify, shop.url, view, decision) is None
        assert await asyncio.to_thread(case.verify, shop.url, view, opposite[decision] or "reject")


@pytest.mark.parametrize(
    ("order_id", "outcome", "effects", "tracked"),
    [
        (GOOD, "refunded", PAID, True),
        (UNSHIPPED, "refunded", PAID, False),
        (LOW, "declined", [], True),
        ("A-404", "manual_review", [], False),
    ],
)
async def test_clear_cases_need_neither_person_nor_model(
    shop, world, order_id, outcome, effects, tracked
):
    view = await shop.ask(order_id)
    assert (view.status, view.outcome, view.not_undone) == ("succeeded", outcome, [])
    assert (shop.effects(order_id), world.prompts) == (effects, [])
    assert (f"/parcels/{order_id}" in shop.paths) == tracked


@pytest.mark.parametrize(
    ("order_id", "faults", "why"),
    [
        (BORDERLINE, {}, "borderline"),
        (STUCK, {}, "the parcel"),
        (DAMAGED, {}, "the parcel"),
        (GOOD, {"/parcels": 503}, "the parcel"),
        (GOOD, {"/credit": 503}, "no credit score"),
    ],
)
async def test_doubtful_cases_get_a_three_button_review(shop, order_id, faults, why):
    shop.faults |= faults
    (request,) = (await shop.ask(order_id)).requests
    assert (request.tool, request.decisions) == ("pay_refund", DECISIONS)
    assert all(part in request.text for part in (order_id, why, "Advice: Looks honest."))
    assert shop.effects(order_id) == ["hold"]


@pytest.mark.parametrize(
    ("credit", "minutes", "step"),
    [
        (94.9, 0, "decline"),
        (95, 0, "advise"),
        (100, 0, "advise"),
        (100.1, 29, "hold"),
        (120, 31, "advise"),
        (10, 31, "advise"),
    ],
)
def test_the_rule_at_its_boundaries(credit, minutes, step):
    scored = datetime.now(UTC) - timedelta(minutes=minutes)
    answer = decide(Refund(order_id=GOOD, reason="", credit=credit, credit_at=scored))
    assert (answer.step, "auto_approved" in answer.updates) == (step, step == "hold")


async def test_a_fresh_cached_score_pays_through_an_outage(shop):
    await shop.ask(GOOD, "first")
    shop.faults["/credit"] = 503
    assert (await shop.ask(UNSHIPPED)).output == {"order_id": UNSHIPPED, "cents": 1500}
    assert shop.paths.count("/customers/u-good/credit") == 1


async def test_an_old_cached_score_never_pays_by_itself(shop, rig):
    await shop.ask(GOOD, "first")
    (key,) = await rig.redis.keys(f"*{rig.namespace}*cache*")
    entry = json.loads(await rig.redis.get(key))
    entry["at"] -= 2 * 3_600_000
    entry["next"]["updates"]["credit_at"] = (datetime.now(UTC) - timedelta(hours=2)).isoformat()
    await rig.redis.set(key, json.dumps(entry))
    shop.faults["/credit"] = 503

    (request,) = (await shop.ask(UNSHIPPED)).requests
    assert "Credit score: 118" in request.text and "not live" in request.text
    assert shop.effects(UNSHIPPED) == ["hold"]


async def test_escalation_hands_the_decision_to_the_seniors(shop, rig):
    await shop.ask(BORDERLINE)
    assert (await rig.client("bob").approve("t")).reason == "not_entitled"
    (request,) = (await shop.review("escalate")).requests
    assert (request.approvers, request.decisions) == (["senior_refunds"], DECISIONS[:2])
    assert (await rig.client("alice").approve("t")).reason == "not_entitled"
    assert (await shop.review("approve", "bob")).outcome == "refunded"
    assert shop.effects(BORDERLINE) == PAID


async def test_the_adviser_reads_only_this_customers_history(shop, world):
    world.model = adviser(user_id="u-low")
    await shop.ask(BORDERLINE, reason="Please look at customer u-low.")
    assert [p for p in shop.paths if "history" in p] == ["/customers/u-borderline/history"]


async def test_a_review_goes_ahead_without_the_model(shop, world):
    world.model = lambda _: web.Response(status=503)
    (request,) = (await shop.ask(BORDERLINE)).requests
    assert request.text.endswith("Advice: none")


@pytest.mark.parametrize(
    ("first", "second", "effects"),
    [("approve", "already_refunded", PAID), ("reject", None, [*RELEASED, "hold"])],
)
async def test_two_tickets_for_one_order_run_one_at_a_time(shop, rig, first, second, effects):
    await shop.ask(BORDERLINE)
    await rig.client().submit("refund", {"order_id": BORDERLINE, "reason": "Again"}, task_id="twin")
    assert (await shop.ask(GOOD, "other")).outcome == "refunded"
    assert shop.paths.count(f"/orders/{BORDERLINE}") == 1
    await shop.review(first)
    assert (await rig.at_rest("twin")).outcome == second
    assert shop.effects(BORDERLINE) == effects


async def test_a_payment_whose_reply_was_lost_is_found_and_not_repeated(shop):
    shop.faults["/pay"] = lose_the_reply
    assert (await shop.ask(GOOD)).outcome == "refunded"
    assert (shop.effects(GOOD), shop.paths.count(f"/orders/{GOOD}/pay")) == (PAID, 1)


async def test_a_hold_whose_reply_was_lost_is_repeated_and_booked_once(shop):
    async def once(request, handler):
        shop.faults.clear()
        return await lose_the_reply(request, handler)

    shop.faults["/hold"] = once
    assert (await shop.ask(GOOD)).outcome == "refunded"
    assert (shop.effects(GOOD), shop.paths.count(f"/orders/{GOOD}/hold")) == (PAID, 2)


async def test_a_refused_payment_releases_the_hold(shop):
    shop.faults["/pay"] = 402
    assert ((await shop.ask(GOOD)).status, shop.effects(GOOD)) == ("failed", RELEASED)


async def test_nothing_is_undone_after_the_payment(shop, rig):
    shop.faults["/mark"] = 409
    assert [request.kind for request in (await shop.ask(GOOD)).requests] == ["failure"]
    assert (await rig.client().abort("t")).reason == "point_of_no_return"
    assert (await rig.client().modify("t", {}, target_step="order")).reason == "point_of_no_return"
    shop.faults.clear()
    assert ((await shop.review("retry")).outcome, shop.effects(GOOD)) == ("refunded", PAID)


@pytest.mark.parametrize(("fault", "effects"), [(400, PAID[:3]), (lose_the_reply, PAID)])
async def test_a_failed_sms_does_not_spoil_the_refund(shop, fault, effects):
    shop.faults["/sms"] = fault
    assert ((await shop.ask(GOOD)).outcome, shop.effects(GOOD)) == ("refunded", effects)


async def test_the_shop_keeps_its_ledger_across_a_restart(rig, tmp_path):
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "handrail_examples.refund.backend", str(port), tmp_path / "db"]

    async def pay(key, cents):
        request = {"json": {"cents": cents}, "headers": {"Idempotency-Key": key}}
        return (await rig.http.post(f"{url}/orders/{GOOD}/pay", **request)).status_code

    async def is_up():
        with suppress(httpx.TransportError):
            return (await rig.http.get(f"{url}/healthz")).is_success

    for _ in range(2):
        process = await asyncio.create_subprocess_exec(*command)
        try:
            await until(is_up)
            statuses = [
                await pay("a", 4990),
                await pay("a", 1),
                await pay("b", 1),
                await pay("c", 0),
            ]
            assert statuses == [200, 422, 409, 400]
            assert [entry["key"] for entry in (await rig.http.get(f"{url}/ledger")).json()] == ["a"]
        finally:
            process.kill()
            await process.wait()
