"""Opens every page on the refund example. With SCREENSHOTS=DIR, it saves a picture of each."""

import json
import os
import sqlite3
from contextlib import closing

import pytest
from aiohttp.test_utils import TestServer
from playwright.async_api import expect

from handrail.config import load
from handrail_examples import refund
from handrail_examples.refund.backend import Shop
from support.screenshots import save_screenshots
from support.waiting import until
from support.world import says

DESKTOP = {"viewport": {"width": 1280, "height": 980}}
PHONE = {"viewport": {"width": 375, "height": 740}, "is_mobile": True, "has_touch": True}
REASONS = {
    "A-1001": "The shoes are too small",
    "A-1005": "I changed my mind",
    "A-1006": "The box was crushed",
    "A-1003": "包裹一直没有送到",
    "A-1002": "The lamp is not the colour in the picture",
}
SHOP = """  shop:
    api_keys: [app-key-0123456789]
    max_running: 200
    quotas: {get_credit: 100/minute, default: {concurrency: 16}}
    budgets: [{per: day, tokens: 50000}]
"""


def adviser(body):
    if body["messages"][-1]["content"].startswith("Tool result"):
        return says(json.dumps({"final_answer": "An ordinary reason: I would approve."}))
    return says(json.dumps({"name": "refund_history", "arguments": {}}))


@pytest.fixture
async def shop(rig, world, monkeypatch):
    world.model = adviser
    with closing(sqlite3.connect(":memory:")) as db:
        async with TestServer(Shop(db).app()) as server:
            monkeypatch.setenv("SHOP_URL", str(server.make_url("")))
            monkeypatch.setenv("HANDRAIL_MODEL_URL", f"{world.url}/v1")
            text = refund.CONFIG.read_text().replace("  shop:\n", SHOP)
            rig.config.write_text(
                text.replace("alice: {}", "alice: {api_key: alice-key-0123456789, admin: true}")
            )
            rig.project = load(rig.config)
            for service in ("intake", "intervention", "worker"):
                await rig.run(service)
            for order, reason in REASONS.items():
                given, labels = {"order_id": order, "reason": reason}, {"channel": "app"}
                await rig.submit(given, "refund", f"refund-{order}", labels=labels)
            assert await rig.client().reject("refund-A-1006", comment="No photo of the damage")
            await rig.at_rest("refund-A-1006")
            yield


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("desktop-en", DESKTOP | {"locale": "en-GB"}),
        ("phone-zh", PHONE | {"locale": "zh-CN", "color_scheme": "dark"}),
        *(
            [
                ("desktop-zh", DESKTOP | {"locale": "zh-CN", "color_scheme": "dark"}),
                ("phone-en", PHONE | {"locale": "en-GB"}),
            ]
            * ("SCREENSHOTS" in os.environ)
        ),
    ],
)
async def test_every_page_fits_and_is_labelled(rig, shop, open_console, name, device):
    page = await open_console(**device)

    async def look(at):
        await page.wait_for_load_state()
        await expect(page.locator("html")).to_have_attribute("lang", name[-2:])
        await expect(page.get_by_role("heading", level=1)).to_have_count(1)
        width = await page.evaluate("() => document.documentElement.scrollWidth")
        assert width <= device["viewport"]["width"], at
        nameless = ("- button", "- link:", "- textbox", "- combobox:", "- checkbox", "- img")
        outline = (await page.locator("body").aria_snapshot()).splitlines()
        assert [line for line in outline if line.strip() in nameless] == [], at
        await save_screenshots(page, f"{name}-{at}")

    await expect(page.locator("form.request")).to_have_count(2)
    await look("inbox")
    await page.locator("form.request a.button").first.click()
    await look("request")
    await page.locator(".eyebrow a").click()
    await expect(page.locator("#state")).to_contain_text("refunds")
    path = "order → shipped → decide → advise → hold → pay"
    assert (await page.locator("svg.graph").get_attribute("aria-label")).endswith(path)
    await expect(page.locator(".graph .arrow.taken")).to_have_count(5)
    await look("task")
    await page.locator("#timeline .model .title").last.click()
    await expect(page.locator(".messages li").last).to_contain_text("earlier_refunds")
    await look("prompt")
    await page.goto("/task?task=refund-A-1006")
    await expect(page.locator("#timeline")).to_contain_text("No photo of the damage")
    await expect(page.locator(".effects li:has(.undoing) code")).to_have_text("hold_funds")
    await look("undone")

    async def fleet_has_counted():
        await page.goto("/fleet")
        return await page.locator(".figure b").first.text_content() == "100%"

    await until(fleet_has_counted)
    await look("fleet")
    for path in ("tasks", "tools", "tool?name=refund_history"):
        await page.goto(f"/{path}")
        await look(path.replace("?name=", "-"))
