"""Follows each recipe, compares the output with the page, and checks the page's other claims.

To be quick, a recipe's `handrail dev` starts the rig, and most `handrail` commands run in this
process. test_tutorial.py runs the real `handrail dev`.
"""

import asyncio
import json
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
from aiohttp import web
from click.testing import CliRunner

from handrail.cli import main
from handrail.client.clients import DEV_FILE
from handrail.config import load
from handrail.engine.auth import tenant_dev_key
from handrail.engine.context import ServiceSettings
from handrail.testing import answer, approve, modify, no_reply, reject, run_async, silence
from support import rig as rigs
from support.chat import STAND_INS
from support.manual import ROOT, File, Shell, blocks, steps
from support.waiting import until
from support.world import says

RECIPES = ROOT / "docs/recipes"
PAGES = sorted(page for page in RECIPES.glob("*.md") if page.name != "README.md")
DEV_KEY = "the-dev-key-0123456789"


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)} on PATH")


def name_of_test(page):
    return "test_" + page.stem.replace("-", "_")


class Recipe:
    """Follows one page on the rig, and then lets the test use the page's project."""

    def __init__(self, page, rig, monkeypatch):
        self.text, self.rig = page.read_text(), rig
        self.shell = Shell(rig.directory, monkeypatch)

    async def follow(self, replacements=None):
        """Saves the files and runs the commands. `replacements` point the page at test servers."""
        for old, new in (replacements or {}).items():
            assert old in self.text
            self.text = self.text.replace(old, new)
        for step in steps(self.text):
            if isinstance(step, File):
                (self.rig.directory / step.name).write_text(step.text)
            elif step.line == "handrail dev":
                await self._start()
            else:
                self.shell.check(step, await self._output_of(step))

    async def run(self, line):
        if not line.startswith("handrail ") or line.startswith("handrail test"):
            return await self.shell.run(line)
        _, *words = await self.shell.words(line)
        ran = await asyncio.to_thread(CliRunner().invoke, main, words, catch_exceptions=False)
        return ran.output

    async def writes(self, task_id):
        """Returns the names of the tools that the task has sent a write to, as `show` has them."""
        return re.findall(r" write +(\w+), attempt", await self.run(f"handrail show {task_id}"))

    async def rest(self, task_id):
        return await self.rig.client(self.key).get(task_id, wait=30)

    def edit(self, name, old, new):
        """Changes one of the files, as the page's text suggests."""
        file = self.rig.directory / name
        text = file.read_text()
        assert old in text
        file.write_text(text.replace(old, new))
        if file.suffix == ".py":
            sys.modules.pop(file.stem, None)

    @property
    def shop(self):
        return sys.modules["shop"]

    async def _output_of(self, command):
        output = await self.run(command.line)
        # A reader types slowly, so the task has come to a stop before they ask why.
        for _ in range(100 if command.line.startswith("handrail explain") else 0):
            if command.is_shown(output):
                break
            await asyncio.sleep(0.1)
            output = await self.run(command.line)
        return output

    async def _start(self):
        rig = self.rig
        rig.project = load(rig.config)
        for service in ("intake", "intervention", "worker"):
            await rig.run(service)
        self.key = tenant_dev_key(DEV_KEY, next(iter(rig.project.tenants)))
        stack = {
            "url": rig.urls["intake"],
            "intervention_url": rig.urls["intervention"],
            "api_key": self.key,
            "amqp_url": rig.servers.amqp_url,
            "redis_url": rig.servers.redis_url,
            "env": {},
            "namespace": rig.namespace,
            "lease": rig.lease,
            "dev_key": DEV_KEY,
        }
        (rig.directory / DEV_FILE).parent.mkdir()
        (rig.directory / DEV_FILE).write_text(json.dumps(stack))


@pytest.fixture
def recipe(request, rig, monkeypatch):
    """Provides the recipe that the test is named after."""
    (page,) = (page for page in PAGES if name_of_test(page) == request.function.__name__)
    monkeypatch.setattr(rigs, "ServiceSettings", partial(ServiceSettings, dev_key=DEV_KEY))
    # Most recipes have a module named `shop`, and so do other tests.
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, "shop", raising=False)
    yield Recipe(page, rig, monkeypatch)
    sys.modules.pop("shop", None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_recipe_is_in_the_index_and_has_a_test(page):
    text = page.read_text()
    title = text.partition("\n")[0].removeprefix("# ")
    assert f"[{title}]({page.name})" in (RECIPES / "README.md").read_text()
    assert name_of_test(page) in globals(), f"add {name_of_test(page)} to {Path(__file__).name}"
    assert "](../reference/" in text
    for info, _ in blocks(text):
        assert info == "console" or "title=" in info, f"no test would run this `{info}` block"


async def test_approve_above_an_amount(recipe):
    await recipe.follow()
    for refused in ({"cents": -1}, {"cents": 9000, "is_small": True}):
        assert "Error: " in await recipe.run(f"handrail submit refund '{json.dumps(refused)}'")
    large = await run_async("refund", {"cents": 100_000}, real=["pay_refund"], people=[approve()])
    assert large.writes == [("pay_refund", {"cents": 100_000})]


async def test_two_approvers(recipe):
    await recipe.follow()
    assert (await recipe.rest("refund-1")).outcome == "refunded"
    assert await recipe.writes("refund-1") == ["pay_refund"]


async def test_approvers_by_amount(recipe):
    await recipe.follow()
    for task_id in ("medium", "large"):
        assert (await recipe.rest(task_id)).outcome == "paid"

    alice, bob = approve(by="alice"), approve(by="bob")

    async def votes_required(claim, *people):
        """Returns how many votes the open request takes, or 0 if the expense is paid."""
        task = await run_async("expense", claim, requester="dana", real=real, people=people)
        assert ("pay_expense" in dict(task.writes)) == (not task.requests)
        return sum(request.required for request in task.requests)

    real = ["pay_expense"]
    medium = {"cents": 10_000, "receipt": "R-1"}
    assert await votes_required(medium) == 1
    for step in ("pay", "tier"):
        raised = modify({"cents": 500_000}, step=step, by="alice")
        assert await votes_required(medium, raised, alice) == 2
    raised = modify({"cents": 500_000}, approve=True, by="alice")
    assert await votes_required(medium, raised) == 2
    for cents in (500_000, 5000):
        edit = modify({"cents": cents}, by="alice")
        assert await votes_required(medium, edit, alice) == 2
        assert await votes_required(medium, edit, alice, bob) == 1
        assert await votes_required(medium, edit, alice, bob, alice) == 0

    tier, receipt = 'expense.step("tier"', answer("R-1", by="dana")
    recipe.edit("shop.py", "import Approval,", "import Approval, Ask,")
    recipe.edit("shop.py", "    receipt: str", '    receipt: str = ""')
    recipe.edit("shop.py", tier, f'expense.step("ask", Ask("Receipt?"), into="receipt")\n{tier}')
    assert await votes_required({"cents": 5000}, receipt) == 2
    assert await votes_required({"cents": 5000}, receipt, alice, bob) == 1

    attach = "@tool()\ndef attach(receipt: str) -> None: ...\n"
    recipe.edit("shop.py", "cents: int, receipt: str", "cents: int")
    recipe.edit("shop.py", tier, f'{attach}expense.step("attach", attach)\n{tier}')
    real.append("attach")
    for cents, votes in ((5000, 0), (50_000, 1), (500_000, 2)):
        assert await votes_required({"cents": cents}, receipt) == votes


async def test_change_an_amount(recipe):
    await recipe.follow()
    real, people = ["reserve_budget", "pay_expense"], [modify({"cents": 4000}), approve()]
    task = await run_async("expense", {"cents": 5000}, real=real, people=people)
    assert task.writes == [("reserve_budget", {"cents": 5000}), ("pay_expense", {"cents": 4000})]


async def test_approve_from_wecom(recipe, monkeypatch):
    async with STAND_INS["wecom_app"]() as wecom:
        wecom.callback_url = f"{recipe.rig.urls['intervention']}/v1/channels/wecom"
        monkeypatch.setenv("WECOM_SECRET", wecom.secret)
        monkeypatch.setenv("WECOM_TOKEN", wecom.token)
        monkeypatch.setenv("WECOM_AES_KEY", wecom.aes_key)
        monkeypatch.setenv("HANDRAIL_PUBLIC_URL", recipe.rig.urls["intervention"])
        await recipe.follow({"kind: wecom_app": f"kind: wecom_app\n    base_url: {wecom.url}"})

        _, card = await until(lambda: len(wecom.cards) == 2 and wecom.cards)
        assert (card.to, "4200" in card.text) == ("alice.wang", True)
        await wecom.click(card, "someone.else", "approve")
        assert (await recipe.rest("refund-1")).status == "waiting"
        await wecom.click(card, "alice.wang", "approve")
        await until(lambda: card.closed)
        assert (await recipe.rest("refund-1")).outcome == "refunded"


def test_the_chinese_page_has_the_wecom_recipes_settings():
    chinese = dict(blocks((ROOT / "docs/quickstart.zh.md").read_text()))["yaml"]
    config = next(steps((RECIPES / "approve-from-wecom.md").read_text()))
    assert config.text == f"imports: [shop]\n{chinese}"


@needs("curl", "jq")
async def test_relay_from_your_bot(recipe):
    intake, intervention = recipe.rig.urls["intake"], recipe.rig.urls["intervention"]
    await recipe.follow({"http://127.0.0.1:7400": intake, "http://127.0.0.1:7401": intervention})
    task = await recipe.rest("refund-1")
    assert (task.outcome, task.output) == ("refunded", {"reason": "Too small"})
    assert "alice approved" in await recipe.run("handrail show refund-1")

    recipe.edit("handrail.yaml", "alice: {}", "alice: {}, bob: {}")
    recipe.edit("shop.py", '["alice"]', '["alice", "bob"], required=2')
    for app in recipe.rig.apps:
        await app.reload(load(recipe.rig.config))
    await recipe.run("""handrail submit refund '{"cents": 1}' --id refund-2 --wait""")
    await recipe.run("handrail answer refund-2 Broken")
    (request,) = (await recipe.rest("refund-2")).requests
    vote = {"intervention_type": "confirm", "decision": "approve", "approver_id": "alice"}
    body = json.dumps(vote | {"request_id": request.request_id})
    url = f"{intervention}/v1/tasks/refund-2/interventions"
    (recipe.rig.directory / "vote.json").write_text(body)
    assert await recipe.run(f'curl -sH "$AUTH" {url} --json @vote.json') == '{"applied":true}'
    (still_open,) = (await recipe.rest("refund-2")).requests
    assert still_open.request_id == request.request_id


async def test_ask_a_question(recipe):
    await recipe.follow()
    task = await run_async("returns", {"order_id": "A-1"}, people=[silence()])
    assert (task.outcome, task.elapsed.days) == ("no_answer", 2)

    choice, constrained = 'Literal["refund", "voucher"]', "Annotated[str, Field(min_length=1)]"
    assert constrained in recipe.text
    recipe.edit("shop.py", "import Literal", "import Annotated\nfrom pydantic import Field")
    recipe.edit("shop.py", f"choice: {choice}", "choice: str")
    task = await run_async("returns", {"order_id": "A-1"}, people=[answer("")])
    assert task.output == {"choice": ""}
    recipe.edit("shop.py", "choice: str", f"choice: {constrained}")
    people = [answer("", refused="invalid"), answer("cash")]
    task = await run_async("returns", {"order_id": "A-1"}, people=people)
    assert task.output == {"choice": "cash"}


async def test_notify_on_rejection(recipe):
    await recipe.follow()
    assert await recipe.writes("refund-1") == ["send_rejection"]

    async def change_and_reject():
        people = [modify({"cents": 4000}, by="bob"), reject(by="alice")]
        request = {"email": "dana@example.com", "cents": 4200}
        return await run_async("refund", request, real=["send_rejection"], people=people)

    operators = "tenants: {default: {operators: {alice: {}, bob: {}}}}"
    recipe.edit("handrail.yaml", "[shop]", f"[shop]\n{operators}")
    recipe.edit("shop.py", "Approval(on_reject", 'Approval(approvers=["alice"], on_reject')
    assert (await change_and_reject()).outcome == "declined"
    recipe.edit("shop.py", "notice=True", "")
    assert [request.tool for request in (await change_and_reject()).requests] == ["send_rejection"]


async def test_lost_reply(recipe):
    await recipe.follow()
    assert [payment["cents"] for payment in recipe.shop.PAYMENTS] == [4200]

    keys = []

    def pay(ctx):
        keys.append(ctx.idempotency_key)
        return no_reply() if len(keys) == 1 else {}

    recipe.edit("shop.py", "reconcile=find_payment", "idempotent=True")
    task = await run_async("refund", {"cents": 4200}, tools={"pay_refund": pay})
    assert (task.outcome, len(keys), len(set(keys))) == ("refunded", 2, 1)

    recipe.edit("shop.py", "idempotent=True, ", "")
    task = await run_async("refund", {"cents": 4200}, tools={"pay_refund": no_reply()})
    assert [request.kind for request in task.requests] == ["unknown_outcome"]


async def test_undo_writes(recipe):
    await recipe.follow()
    assert not recipe.shop.RESERVED
    real = ["reserve_item", "ship_item"]
    await run_async("exchange", {"item": "hat"}, real=real, people=[reject()])
    await run_async("exchange", {"item": "coat"}, real=real, people=[approve()])
    assert sorted(recipe.shop.RESERVED) == ["coat"]

    branch = 'approval=Approval(on_reject="no"), to=["done"])\nexchange.step("no", End("declined"))'
    recipe.edit("shop.py", "import End", "import Approval, End")
    recipe.edit("shop.py", '"ship", ship_item)', f'"ship", ship_item, {branch}')
    await run_async("exchange", {"item": "hat"}, real=real, people=[reject()])
    assert sorted(recipe.shop.RESERVED) == ["hat"]
    recipe.edit("shop.py", 'End("declined")', 'End("declined", undo=True)')
    await run_async("exchange", {"item": "hat"}, real=real, people=[reject()])
    assert not recipe.shop.RESERVED


async def test_http_tool(recipe, world):
    world.tools["orders"] = lambda _: web.json_response({"status": "delivered"})
    await recipe.follow({"http://127.0.0.1:9000": f"{world.url}/tools"})
    read, write = world.requests
    assert (read.http.method, read.http.path) == ("GET", "/tools/orders/A-1")
    assert (write.http.method, write.tool, write.body) == ("POST", "refunds", {"order_id": "A-1"})
    assert write.key
    for request in world.requests:
        assert request.http.headers["Authorization"] == "Bearer your-shops-api-key"


@needs("jq")
async def test_rabbitmq(recipe):
    namespace = recipe.rig.namespace
    results = f"{namespace}.shop.results"
    caller = await recipe.rig.amqp()
    try:
        await recipe.follow(
            {
                "handrail.tasks": f"{namespace}.tasks",
                "shop.results": results,
                "uv run -q --with aio-pika ": "",
            }
        )
        assert await recipe.run("python send.py") == "refund-1 succeeded {'cents': 4200}\n"
        assert len(await recipe.rig.tasks(who=recipe.key)) == 1
    finally:
        await caller.channel.queue_delete(results)


async def test_own_model_server(recipe, world):
    world.script(says("Yes, you can return them."))
    await recipe.follow({"http://127.0.0.1:8000": world.url})
    assert world.prompts[-1]["model"] == "my-model"
    assert world.prompts[-1]["messages"][-1]["content"] == "Can I return my boots?"


async def test_limit_a_tenant(recipe):
    await recipe.follow()
    assert await recipe.writes("sms-2") == []

    # The first message has spent all of this smaller budget.
    recipe.edit("handrail.yaml", "1/minute", "100/minute")
    recipe.edit("handrail.yaml", "cost: 20", "cost: 0.05")
    for app in recipe.rig.apps:
        await app.reload(load(recipe.rig.config))
    await recipe.run("""handrail submit remind '{"phone": "555-0102"}' --id sms-3""")

    async def waits_for_the_budget():
        return "budget" in await recipe.run("handrail explain sms-3")

    await until(waits_for_the_budget)


async def test_stuck_task(recipe):
    await recipe.follow()
    assert await recipe.writes("refund-1") == ["pay_refund"]
