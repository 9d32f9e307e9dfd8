"""Provides a real browser, and a plain HTTP client, that are signed in to the console."""

import os
import re
import shutil

import httpx
import pytest
from playwright.async_api import async_playwright, expect

from support.rig import key_of

expect.set_options(timeout=30_000)

# This script makes pages poll four times as often.
FASTER_POLLING = (
    "{ const wait = setTimeout; window.setTimeout = (then, ms) => wait(then, ms / 4); }"
)


@pytest.fixture
async def open_console(rig):
    """Opens a signed-in page in a fresh browser context. An error in any page fails the test."""
    if not (chromium := shutil.which("chromium")):
        reason = "needs chromium on PATH: `apt-get install chromium`"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    errors = []

    def collect_errors(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            errors.append(message.text)  # This includes what the content policy blocks.

    async def open_page(path="/", who="alice", **device):
        context = await browser.new_context(base_url=rig.urls["intervention"], **device)
        await context.add_init_script(FASTER_POLLING)
        page = await context.new_page()
        page.on("console", collect_errors)
        page.on("pageerror", errors.append)
        await page.goto(path)
        if who:
            await page.locator("[name=key]").fill(key_of(who))
            await page.keyboard.press("Enter")
            await expect(page.locator("nav")).to_be_visible()
            await page.wait_for_load_state()
        return page

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        yield open_page
        await browser.close()
    assert errors == []


class Visitor:
    """Sends the HTTP requests that a browser would, for tests that need no real browser."""

    def __init__(self, http):
        self.http, self.get, self.csrf = http, http.get, ""

    async def text(self, path, **query):
        return (await self.get(path, params=query)).raise_for_status().text

    async def post(self, path, query=None, **form):
        headers = {"Handrail-CSRF": self.csrf}
        return await self.http.post(path, params=query, json=form, headers=headers)

    async def sign_in(self, who):
        await self._reload()
        answer = await self.post("/sign-in", key=key_of(who))
        await self._reload()
        return answer

    async def decide(self, view, action, **form):
        query = {"task": view.task_id, "id": view.requests[0].request_id}
        return await self.post("/request", query, action=action, **form)

    async def _reload(self):
        self.csrf = re.search(r'name="csrf" content="(\w+)"', await self.text("/"))[1]


@pytest.fixture
async def visit(rig):
    visitors = []

    async def open_session(who="alice"):
        http = httpx.AsyncClient(base_url=rig.urls["intervention"], verify=False, timeout=60)
        visitors.append(visitor := Visitor(http))
        if who:
            (await visitor.sign_in(who)).raise_for_status()
        return visitor

    yield open_session
    for visitor in visitors:
        await visitor.http.aclose()
