"""Tests deciding requests in a real browser."""

import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from playwright.async_api import expect

from support.screenshots import save_screenshots
from support.world import calls, says

CARD, PIN, LONG = "4111111111111111", "73", 2**63 - 1
MARKUP = '<img src=x onerror="alert(1)"></textarea>{{ 7*7 }}'
PAYMENT = {
    "properties": {
        "cents": {"type": "integer", "maximum": 9000, "description": "In cents."},
        "speed": {"enum": ["slow", "fast"]},
        "payee": {"$ref": "#/$defs/payee"},
        "lines": {"type": "array", "items": {"type": "string"}},
    },
    "$defs": {"payee": {"type": "object", "properties": {"city": {"type": "string"}}}},
}


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


async def lose_an_answer(page):
    async def lose(route):
        await route.fetch()
        await route.abort()

    await page.route(lambda url: "/request?" in url and "live" not in url, lose, times=1)


async def test_arguments_are_edited_around_masked_ones(rig, world, open_console):
    payee = {"name": MARKUP, "card": CARD, "pin": PIN, "account": LONG}
    asked = {"cents": 500, "payee": payee, "lines": ["a", "b\u202e"], "note": f"to {CARD}"}
    world.script(calls("pay", **asked), says("Paid."))
    settings = {"parameters": PAYMENT, "sensitive": ["card", "pin"]}
    await rig.start(rig.tool("pay", "critical", **settings))
    view = await rig.submit()
    # As with a card's link, the page first asks for the key, and then shows the request.
    page = await open_console(f"/request?task=t&id={view.requests[0].request_id}&lang=en")
    for shown in (json.dumps(MARKUP), '"****1111"', str(LONG), '"b\\u202e"'):
        await expect(page.locator(".values")).to_contain_text(shown)
    html = await page.content()
    assert (CARD in html, f'"{PIN}"' in html, await page.locator("main img").count()) == (0, 0, 0)

    await page.get_by_text("Edit arguments").click()
    cents, notice = page.get_by_label("cents", exact=True), page.locator("main output")
    for typed, press, answer in [
        ("500", "Save and approve", "Nothing was changed"),
        ("4OO", "Save and approve", "cents must be a number"),
        ("9001", "Save and approve", "9001 is greater than the maximum"),
        ("400", "Approve", "You have changed the arguments"),
    ]:
        await cents.fill(typed)
        await cents.press("Enter")  # Enter must decide nothing.
        await button(page, press).click()
        await expect(notice).to_contain_text(answer)
    await page.get_by_label("payee.city").fill("北京")
    await page.get_by_label("speed").select_option('"fast"')
    await page.get_by_label("Remove lines.0").check()
    await page.get_by_label("lines.2").fill("c")
    for _ in range(2):  # The first poll may have been sent before the change.
        await page.wait_for_event("requestfinished", lambda request: "live=1" in request.url)
    await save_screenshots(page, "editor")
    await lose_an_answer(page)
    for answer in ("No answer came", "Recorded: Changed and approved"):
        await button(page, "Save and approve").click()
        await expect(notice).to_contain_text(answer)

    assert (await rig.reaches("succeeded")).output == "Paid."
    changed = {"cents": 400, "speed": "fast", "lines": ["b\u202e", "c"]}
    assert [r.body for r in world.requests] == [
        asked | changed | {"payee": payee | {"city": "北京"}}
    ]


async def test_a_stale_page_or_a_double_click_settles_nothing_else(rig, world, open_console):
    world.script(calls("pay", n=1), calls("pay", n=2), says("Paid."))
    await rig.start(rig.tool("pay", "critical", approval={"buttons": {"approve": "Pay it"}}))
    await rig.submit()
    page = await open_console("/request?task=t")
    stale, watching = [await page.context.new_page() for _ in range(2)]
    await stale.route("**/*live=1*", lambda route: route.abort())
    for other in (stale, watching):
        await other.goto(page.url)
    await watching.get_by_label("Comment").fill("Half a thou")

    await button(page, "Pay it").dblclick()
    await expect(page.locator("main output")).to_have_text("Recorded: Approved")
    await expect(watching.get_by_role("link", name="new request")).to_be_visible()
    await expect(button(watching, "Pay it")).to_be_disabled()
    await expect(watching.get_by_label("Comment")).to_have_value("Half a thou")
    await expect(watching.locator(".values dd")).to_have_text("1")
    await expect(stale.locator("#connection")).to_contain_text("not being updated")
    await button(stale, "Pay it").click()
    await expect(stale.locator("main output")).to_contain_text("no longer open")
    await stale.reload()
    await expect(stale.locator("form.request")).to_have_count(0)

    assert [event["applied"] for event in await rig.events("intervened")] == [True, False]
    assert [request.body for request in world.requests] == [{"n": 1}]


async def test_the_inbox_updates_without_moving_its_requests(rig, world, open_console):
    world.script(calls("pay"), says("Paid."))
    await rig.start(rig.tool("pay", "critical", approval={"escalate_to": ["bob"]}))
    page = await open_console(viewport={"width": 375, "height": 2000})
    cards = page.locator("form.request")
    await expect(page.get_by_text("Nothing needs you")).to_be_visible()
    await rig.submit(task_id="a")
    await expect(cards).to_have_count(1)
    for task_id in "bc":
        await rig.submit(task_id=task_id)
    await page.get_by_role("link", name="Show new requests").click()
    await expect(cards.locator(".eyebrow a")).to_have_text(["c", "b", "a"])
    places = [await card.bounding_box() for card in await cards.all()]

    assert await rig.client("bob").approve("c")
    await button(cards.nth(1), "Escalate").click()
    await expect(cards.locator("output")).to_have_text(
        ["This is no longer open.", "Recorded: Escalated", ""]
    )
    await expect(page.get_by_role("link", name="Show new requests")).to_be_visible()
    assert [await card.bounding_box() for card in await cards.all()] == places
    await save_screenshots(page, "settled")

    await lose_an_answer(page)
    for answer in ("No answer came", "Recorded: Rejected"):
        await button(cards.nth(2), "Reject").press("Enter")
        await expect(cards.nth(2).locator("output")).to_contain_text(answer)
        await expect(cards.nth(2).locator("output")).to_be_focused()
    (decided,) = await rig.events("request_decided", task_id="a")
    assert (decided["decision"], decided["by"]) == ("reject", "alice")
    await page.reload()
    await button(cards, "Approve").click()
    await expect(cards.locator("output")).to_contain_text("You may not decide")
    assert [request.task_id for request in world.requests] == ["c"]


@pytest.fixture
async def proxy(rig):
    """Yields the console's address behind a proxy that serves it under a path."""

    async def forward(request):
        url = rig.urls["intervention"] + request.path_qs.removeprefix("/hr")
        body, headers = await request.read(), dict(request.headers)
        reply = await rig.http.request(request.method, url, content=body, headers=headers)
        rig.http.cookies.clear()
        return web.Response(
            status=reply.status_code, body=reply.content, headers=reply.headers.multi_items()
        )

    app = web.Application()
    app.router.add_route("*", "/hr/{path:.*}", forward)
    async with TestServer(app) as server:
        yield str(server.make_url("/hr/"))


async def test_a_timeline_follows_a_task_through_an_unknown_outcome_and_an_abort(
    rig, world, proxy, open_console
):
    world.script(calls("hold"), calls("pay"), says("Paid."))
    world.tools["hold"] = lambda _: web.Response(status=500)
    await rig.start(rig.tool("hold", undo="release", timeout="0.3s") | rig.tool("pay", "critical"))
    await rig.submit()
    page = await open_console(f"{proxy}task?task=t")
    assert [cookie["path"] for cookie in await page.context.cookies() if cookie["httpOnly"]] == [
        "/hr"
    ]
    await expect(page.locator("#state")).to_contain_text("Unknown outcome: hold")

    async with page.context.expect_page() as opened:
        await page.get_by_role("link", name="Review").click(modifiers=["Control"])
    request = await opened.value
    await request.get_by_label("its result").fill(f'{{"hold_id": {LONG}}}')
    await button(request, "Happened").click()
    await page.bring_to_front()
    await button(page, "Abort…").click()
    await page.get_by_label("Comment").fill(MARKUP)
    await expect(page.locator("#state")).to_contain_text("Approval: pay")
    await button(page, "Abort the task").click()

    await expect(page.locator("#timeline .title")).to_have_text(
        [
            "Task accepted",
            "The model asks for hold",
            "hold may or may not have happened",
            "Unknown outcome of hold",
            "alice said that it happened",
            "The model asks for pay",
            "pay needs approval by any operator",
            "alice intervened: abort",
            "Stopping, with undo",
            "Next: undo of hold",
            "hold was undone",
            "Ended: aborted",
        ]
    )
    await expect(page.locator("#state")).to_contain_text(MARKUP)
    await expect(page.locator(".copy")).to_have_text((await rig.at_rest()).trace_id)
    assert world.requests_to("release")[0].body["result"] == {"hold_id": LONG}

    await button(page, "Sign out").click()
    await expect(page.get_by_label("Your operator key")).to_be_focused()
