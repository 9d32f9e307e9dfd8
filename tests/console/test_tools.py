"""An admin's changes to tools, in a real browser."""

from playwright.async_api import expect

from support.pictures import keep_picture
from support.rig import ACME
from support.waiting import until
from support.world import calls, says


async def test_an_admin_adds_a_tool_and_loosens_it_knowingly(rig, world, open_console):
    world.script(calls("ping"), says("Done."))
    admin = {"api_key": "alice-key", "admin": {"urls": [f"{world.url}/tools"]}}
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
    await keep_picture(page, "tool")
    await press("Save", "read")  # Which is not what was confirmed.
    await expect(confirmation).not_to_be_checked()
    await confirmation.check()
    await press("Save", "read")
    await expect(page.get_by_role("row", name="ping")).to_contain_text("read")
    await until(lambda: all("ping" in node.project.tools for node in rig.nodes))
    await until(lambda: all(node.project.tools["ping"].level == "read" for node in rig.nodes))
    assert ((await rig.submit()).status, world.order) == ("succeeded", ["ping"])

    await page.get_by_role("link", name="ping").click()
    await press("Remove", "read")
    await confirmation.check()
    await press("Remove", "read")
    await expect(page.locator("a.id")).to_have_text(["pay"])
