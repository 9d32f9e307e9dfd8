"""Tests the pages for tools, and what they and the fleet's page hide from other tenants."""

import asyncio
import os
import re
import socket

from playwright.async_api import expect

from support.rig import ACME, KEYS
from support.screenshots import save_screenshots
from support.waiting import until
from support.world import calls, says


async def test_an_admin_adds_a_tool_and_must_confirm_loosening_it(rig, world, open_console):
    world.script(calls("ping"), says("Done."))
    admin = {"api_key": KEYS["alice"], "admin": {"urls": [f"{world.url}/tools"]}}
    await rig.start(rig.tool("pay"), tenants={"acme": ACME | {"operators": {"alice": admin}}})
    page = await open_console("/tool")
    notice, definition = page.locator("main output"), page.get_by_label("Definition")
    text = f"http: {{url: '{world.url}/tools/ping'}}\nlevel: "

    async def press(name, level):
        await definition.fill(text + level)
        await page.get_by_role("button", name=name).click()

    await page.get_by_label("Name").fill("ping")
    await page.get_by_role("checkbox", name="agent").check()
    await press("Save", "crtical")
    await expect(notice).to_contain_text("This cannot be saved")
    await press("Check", "critical")
    await expect(notice).to_contain_text("It is valid")
    await press("Save", "critical")
    await page.get_by_role("link", name="ping").click()
    await expect(page.locator("#history")).to_contain_text("alice")

    confirmation = page.get_by_label("I have read this")
    await press("Save", "write")
    await confirmation.check()
    await save_screenshots(page, "tool")
    await press("Save", "read")  # This differs from the edit that was confirmed.
    await expect(confirmation).not_to_be_checked()
    await confirmation.check()
    await press("Save", "read")
    await expect(page.get_by_role("row", name="ping")).to_contain_text("read")
    await asyncio.gather(*(app.overlay.latest() for app in rig.apps))
    assert ((await rig.submit()).status, world.called) == ("succeeded", ["ping"])

    await page.get_by_role("link", name="ping").click()
    await press("Remove", "read")
    await confirmation.check()
    await press("Remove", "read")
    await expect(page.locator("a.id")).to_have_text(["pay"])


ZELDA = "the-key-of-zelda-at-the-bank"


def with_admins(acme, bank):
    alice, zelda = {"api_key": KEYS["alice"], "admin": acme}, {"api_key": ZELDA, "admin": bank}
    return {"acme": ACME | {"operators": {"alice": alice}}, "bank": {"operators": {"zelda": zelda}}}


async def test_a_shared_tools_history_does_not_name_another_tenants_admin(rig, world, visit):
    await rig.start(rig.tool("pay"), tenants=with_admins({"shared": True}, {"shared": True}))
    alice, zelda = await visit("alice"), await visit(ZELDA)
    revision = re.search(r'"revision" value="(\w+)"', await alice.text("/tool", name="pay"))[1]
    definition = "http: as in the file\nlevel: critical"
    saved = await alice.post(
        "/tool", action="save", name="pay", definition=definition, revision=revision
    )
    assert saved.is_success

    assert "acme/alice" in await alice.text("/tool", name="pay")
    page = await zelda.text("/tool", name="pay")
    assert "An admin of another tenant" in page and "holds for every tenant" in page
    assert "alice" not in page and "acme" not in page


async def test_only_a_shared_admin_sees_the_workers_hosts_and_load(rig, visit):
    await rig.start(tenants=with_admins({"shared": True}, True))
    await until(rig.apps[0].store.fleet.workers)
    host = f"{socket.gethostname()}:{os.getpid()}"

    page = await (await visit("alice")).text("/fleet")
    assert host in page and "0 / 100" in page
    page = await (await visit(ZELDA)).text("/fleet")
    assert "worker 1" in page and host not in page and "0 / 100" not in page
    (worker,) = (await rig.client(ZELDA).overview()).workers
    assert (worker.name, worker.running) == ("worker 1", None)
    assert [worker.name for worker in (await rig.client().overview()).workers] == [host]
