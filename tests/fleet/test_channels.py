"""Tests cards, clicks, links to requests and result webhooks, through a fleet on real servers."""

import asyncio
import json
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from click.testing import CliRunner
from yarl import URL

from handrail.cli import main
from handrail.config import load
from handrail.dev.processes import free_port
from handrail.intervention import InterventionService
from handrail.intervention.delivery import webhooks
from support import rig as rigs
from support.chat import STAND_INS
from support.chat.base import Event, strings
from support.rig import ACME, KEYS
from support.waiting import until
from support.world import calls, says

PEOPLE = ("alice", "bob", "carol")
OWN_CHANNEL = """
    import asyncio
    from handrail.channels import Channel, Receipt

    seen, gate = [], asyncio.Event()

    class Pager(Channel):
        async def send(self, card):
            seen.append("send")
            await gate.wait()
            if card.request.arguments["amount"] == 13:
                raise KeyError("secret-token")
            return Receipt(handle=7)

        async def update(self, card, handle, closing):
            seen.append((handle, closing.how))
"""


class Office(AsyncExitStack):
    """Runs a fleet whose tool `pay` needs Alice's or Bob's approval, in the channel `chat`."""

    def __init__(self, rig):
        super().__init__()
        self.rig = rig

    async def connect(self, kind="wecom_app"):
        self.chat = await self.enter_async_context(STAND_INS[kind]())
        self.chat.callback_url = f"{self.rig.urls['intervention']}/v1/channels/chat"
        return self.chat

    def configure(self, settings=(), tenant=(), tool=(), **approval):
        operators = {n: {"api_key": KEYS[n], "accounts": {"chat": f"{n}.w"}} for n in PEOPLE}
        approval = {"approvers": ["payers"], "via": "chat"} | approval
        acme = ACME | {"operators": operators, "groups": {"payers": PEOPLE[:2]}} | dict(tenant)
        self.rig.configure(
            self.rig.tool("pay", "critical", approval=approval, **dict(tool)),
            tenants={"acme": acme},
            channels={"chat": self.chat.settings() | {"language": "en"} | dict(settings)},
        )

    async def open(self, kind="wecom_app", **options):
        await self.connect(kind)
        self.configure(**options)
        await self.staff()
        return self.chat

    async def staff(self, services=("intake", "worker", "intervention")):
        for service in services:
            setattr(self, service, await self.rig.run(service))

    async def second_replica(self):
        self.rig.ports["intervention"] = free_port()
        return await self.rig.run("intervention")

    async def ask(self, task_id="t", **options):
        """Submits a task, and returns the card that Alice sees."""
        before = len(self.chat.cards)
        await self.rig.submit(task_id=task_id, **options)
        await until(lambda: self.was_sent(task_id))
        return next(c for c in self.chat.cards[before:] if c.to in ("alice.w", self.chat.group))

    async def was_sent(self, task_id="t"):
        reports = await self.rig.events("card_sent", task_id=task_id)
        return [report for report in reports if not report.get("will_retry")]

    async def undelivered(self):
        return (await self.rig.client().get("t")).requests[0].undelivered

    async def shows(self, card, text):
        await self.soon(lambda: text in self.chat.seen_in(card))

    async def soon(self, condition):
        """Waits for `condition`, while making every unclaimed delivery due at once."""
        cut = """for _, queue in ipairs(redis.call('SMEMBERS', KEYS[1] .. 'errands')) do
          for _, ref in ipairs(redis.call('ZRANGE', KEYS[1] .. 'errands:' .. queue, 0, -1)) do
            if redis.call('HEXISTS', KEYS[1] .. 'errand:' .. queue .. ':' .. ref, 'holder') == 0
            then redis.call('ZADD', KEYS[1] .. 'errands:' .. queue, 0, ref) end
          end
        end
        redis.call('PUBLISH', KEYS[1] .. 'errands', '')"""

        async def cutting():
            await self.rig.redis.eval(cut, 1, self.rig.key(""))
            return condition()

        await until(cutting)

    async def is_idle(self):
        return not await self.rig.stored.keys("errand*")

    async def count(self, metric, **labels):
        pairs = ",".join(f'{name}="{value}"' for name, value in labels.items())
        return await self.rig.metric(self.intake, f"handrail_{metric}_total{{{pairs}}}")


@pytest.fixture
async def office(rig, world, monkeypatch):
    world.script(calls("pay", amount=1200), says("Paid."))
    public = rig.urls["intervention"]
    monkeypatch.setattr(rigs, "InterventionService", lambda n: InterventionService(n, public))
    async with Office(rig) as opened:
        yield opened


@pytest.mark.parametrize("kind", STAND_INS)
async def test_a_card_is_clicked_or_decided_elsewhere_or_expires(rig, world, office, kind):
    await office.connect(kind)
    office.configure()
    config = json.loads(rig.config.read_text())
    brief = config["tools"]["pay"]["approval"] | {"expires_in": "2s"}
    config["tools"] |= rig.tool("hurry", "critical", approval=brief)
    config["agents"]["hasty"] = {"instructions": "Help.", "tools": ["hurry"]}
    rig.config.write_text(json.dumps(config))
    rig.project, chat = load(rig.config), office.chat
    await office.staff()

    clicked, elsewhere = await office.ask("t"), await office.ask("elsewhere")
    assert "amount: 1200" in clicked.text
    assert f"{rig.urls['intervention']}/request?task=t&id=" in clicked.text
    assert chat.card_for("carol.w") is None
    world.model = lambda body: calls("hurry") if "Hurry." in str(body) else says("Done.")
    ignored = await office.ask("ignored", agent="hasty", input="Hurry.")
    if clicked.buttons:
        await chat.click(clicked, "alice.w", "approve")
    else:
        assert await rig.client("alice").approve("t")
    assert await rig.client("bob").reject("elsewhere")

    await rig.reaches("succeeded")
    assert [request.body for request in world.requests] == [{"amount": 1200}]
    await office.shows(clicked, "Approved by alice")
    await office.shows(elsewhere, "Rejected by bob")
    await office.shows(ignored, "Expired")
    await until(office.is_idle)


@pytest.mark.parametrize("in_group", [False, True])
async def test_only_a_listed_member_of_the_chat_can_approve(rig, world, office, in_group, caplog):
    caplog.set_level("INFO")
    settings = {"groups": {"acme": "GROUP1"}} if in_group else {}
    chat = await office.open("slack", settings=settings, approvers=["alice", "requester"])
    card = await office.ask(requester="dave")
    # These are a stranger, an operator who is no approver, and two accounts that only share an
    # approver's name.
    for account in (refused := ["mallory", "carol.w", "alice", "dave"]):
        await chat.click(card, account, "approve")
        await until(lambda account=account: chat.told[account])
        assert chat.told[account] == ["You may not decide this request."]
    assert [r.account for r in caplog.records if "was not applied" in r.message] == refused
    assert [e["reason"] for e in await rig.events("intervened")] == ["not_entitled"] * 4
    assert world.requests == []

    await chat.click(card, "alice.w", "approve")
    await rig.reaches("succeeded")
    assert world.called == ["pay"]


async def test_a_callback_repeated_across_replicas_acts_once(rig, world, office):
    chat = await office.open()
    other = f"{(await office.second_replica()).url}/v1/channels/chat"
    click, release = Event(await office.ask(), "Alice.W", "approve"), asyncio.Event()

    async def slow_model(_):
        await release.wait()
        return says("Paid.")

    world.model = slow_model
    assert await asyncio.gather(chat.deliver(click), chat.deliver(click, other)) == [200, 200]
    assert await chat.deliver(click, other) == 200
    release.set()
    await rig.reaches("succeeded")
    assert world.called == ["pay"]
    assert [(e["by"], e["channel"]) for e in await rig.events("intervened")] == [("alice", "chat")]
    assert sorted(card.to for card in chat.cards) == ["alice.w", "bob.w"]


async def test_votes_and_reminders_reach_the_cards(rig, office):
    chat = await office.open("slack", required=2, expires_in="1m", remind_before="58s")
    first = await office.ask()
    await chat.click(first, "alice.w", "approve")
    await office.shows(chat.card_for("bob.w"), "1/2")
    await until(lambda: "Reminder" in chat.card_for("bob.w").text)
    assert not any(card.closed for card in chat.cards)

    await chat.click(chat.card_for("bob.w"), "bob.w", "approve")
    await until(lambda: all("Approved by alice, bob" in card.text for card in chat.cards))


async def test_an_edit_and_an_abort_withdraw_the_card(rig, world, office):
    chat = await office.open("slack")
    old = await office.ask()
    assert await rig.client("bob").modify("t", {"amount": 900})
    await office.shows(old, "Withdrawn by bob")
    await until(lambda: "amount: 900" in chat.card_for("alice.w").text)
    await chat.click(old, "alice.w", "approve")
    await until(lambda: chat.told["alice.w"] == ["Not applied: Withdrawn by bob"])

    assert await rig.client("bob").abort("t")
    await office.shows(chat.card_for("alice.w"), "Withdrawn")
    assert world.requests == []


@pytest.mark.parametrize(
    ("unreachable", "approvers", "result", "problem"),
    [
        ({"alice.w", "bob.w"}, ["payers"], "undeliverable", "alice.w is unknown"),
        ({"bob.w"}, ["payers"], "partial", "bob: bob.w is unknown"),
        (set(), ["alice", "dave"], "partial", "dave: has no account in chat"),
    ],
)
async def test_who_did_not_get_a_card_is_visible(
    rig, office, unreachable, approvers, result, problem
):
    (await office.open(approvers=approvers)).unreachable = unreachable
    before = await office.count("cards", channel="chat", result=result)
    await rig.submit()
    assert problem in await until(office.undelivered)
    assert await office.count("cards", channel="chat", result=result) == before + 1

    where = ["--url", rig.urls["intake"], "--key", KEYS["alice"]]
    shown = " ".join((await command("show", "t", *where)).output.split())
    assert f"has not reached everyone: {problem}" in shown
    assert await rig.client("alice").approve("t")
    await rig.reaches("succeeded")


async def test_an_outage_delays_a_card_and_its_update_but_no_decision(rig, world, office):
    chat = await office.open("slack", approvers=["alice"])
    chat.inject("outage", times=3)
    await rig.submit()
    assert "HTTP 502" in await until(office.undelivered)
    await office.soon(lambda: chat.cards)
    await until(office.was_sent)
    assert await office.undelivered() is None
    assert len(await rig.events("card_sent")) == 2

    (card,) = chat.cards
    chat.inject("outage", times=3)
    await chat.click(card, "alice.w", "approve")
    await rig.reaches("succeeded")
    assert (world.called, card.closed) == (["pay"], False)
    await office.shows(card, "Approved by alice")


async def test_a_card_needs_neither_its_worker_nor_the_broker(rig, office, monkeypatch):
    chat = await office.connect()
    office.configure()
    await office.staff(["intake", "worker"])
    await rig.submit()
    await office.worker.stop()
    nowhere = f"amqp://127.0.0.1:{free_port()}/"
    rig.launch("intervention", "--amqp-url", nowhere, "--public-url", "http://127.0.0.1:1/hr/")
    card = await until(lambda: chat.card_for("alice.w"))
    assert "http://127.0.0.1:1/hr/request?task=t" in card.text


async def test_a_card_outlives_the_replica_that_was_sending_it(rig, world, office):
    rig.lease, chat, release = "1s", await office.connect("webhook"), world.hold("bot")
    endpoint = {"url": f"{world.url}/tools/bot", "secret": chat.secret}
    office.configure(settings={"endpoints": {"acme": endpoint}})
    await office.staff(["intake", "worker"])
    sender = await rig.spawn("intervention")
    await rig.submit()
    await until(lambda: world.requests)
    sender.process.kill()
    release.set()
    await office.second_replica()
    await until(office.was_sent)
    first, second = (request.http.headers["webhook-id"] for request in world.requests)
    assert first == second


async def test_another_replica_takes_over_the_robot_and_its_cards(rig, world, office):
    rig.lease, chat = "1s", await office.connect("wecom_robot")
    office.configure()
    await office.staff(["intake", "worker"])
    leader = await rig.spawn("intervention")
    await chat.connected()
    await office.second_replica()
    card = await office.ask()
    assert (chat.connections, len(await rig.events("card_sent"))) == (1, 1)

    leader.process.kill()
    await office.ask("later")
    await chat.click(card, "alice.w", "approve")
    await rig.reaches("succeeded")
    assert (chat.connections, world.called) == (2, ["pay"])


async def test_channels_follow_the_configuration(rig, office):
    old = await office.open("wecom_robot")
    await old.connected()
    await office.connect("slack")
    office.configure()
    await until(lambda: not old.sockets)
    assert "amount: 1200" in (await office.ask()).text
    assert old.cards == []


@pytest.fixture
async def pager(rig, office):
    await office.connect()
    rig.configure(python=OWN_CHANNEL)
    module = rig.module
    office.chat.settings = lambda: {"kind": f"{module.__name__}:Pager"}
    office.configure()
    await office.staff()
    return module


async def test_a_request_that_ends_during_its_send_is_updated_after_it(rig, office, pager):
    await office.second_replica()
    await rig.submit()
    await until(lambda: pager.seen)
    assert await rig.client().approve("t")
    await rig.reaches("succeeded")
    assert pager.seen == ["send"]
    pager.gate.set()
    await until(office.is_idle)
    assert pager.seen == ["send", (7, "approve")]


async def test_a_bug_in_a_channel_is_visible_without_its_message(rig, world, office, pager):
    world.script(calls("pay", amount=13))
    pager.gate.set()
    await rig.submit()
    assert await until(office.undelivered) == "the channel raised KeyError; see the log"
    assert await rig.client().abort("t")
    await until(lambda: (None, "withdrawn") in pager.seen)


async def test_a_task_without_a_channel_leaves_no_delivery(rig, world):
    world.script(calls("pay"), says("Paid."))
    rig.configure(rig.tool("pay", "critical"))
    for service in ("intake", "worker"):
        await rig.run(service)
    assert (await rig.submit()).requests
    assert await rig.stored.keys("errand*") == []


async def test_a_cards_link_names_its_request_and_holds_no_secret(rig, world, office):
    world.script(calls("pay", card="4111111111111111"))
    await office.open(tool={"sensitive": ["card"]})
    card = await office.ask()
    link = URL(next(text for text in strings(card.content) if "/request?" in text))
    (request,) = (await rig.at_rest()).requests
    assert (link.query["id"], set(link.query)) == (request.request_id, {"task", "id", "lang"})
    assert "4111111111111111" not in card.text
    page = await rig.http.get(str(link))
    assert ('action="sign-in"' in page.text, "****1111" in page.text) == (True, False)


@pytest.fixture
async def bot(rig, world, office):
    world.script(says("Done."))
    chat = await office.connect("webhook")
    office.configure(tenant={"webhooks": {"secret": chat.secret, "allow": [f"{chat.url}/hooks"]}})
    await office.staff(["intake", "worker"])
    return chat


async def test_a_result_is_posted_signed_until_it_is_accepted(rig, office, bot):
    bot.inject("outage", times=2)
    view = await rig.submit(webhook=f"{bot.url}/hooks/results")
    await office.staff(["intervention"])
    await office.soon(lambda: bot.received)
    (message,) = bot.received.values()
    assert (message["type"], message["data"]) == ("task.succeeded", view.model_dump(mode="json"))
    await until(office.is_idle)


@pytest.mark.parametrize("why", ["gone", "always failing", "no longer allowed"])
async def test_a_result_webhook_that_keeps_failing_is_given_up(rig, office, bot, why, monkeypatch):
    monkeypatch.setattr(webhooks, "MAX_ATTEMPTS", 2)
    before = await office.count("result_webhooks", result="undeliverable")
    await rig.submit(webhook=f"{bot.url}/hooks/results")
    if why == "no longer allowed":
        office.configure(tenant={"webhooks": {"secret": bot.secret, "allow": [f"{bot.url}/new"]}})
    else:
        bot.inject(*("refusal", 1) if why == "gone" else ("rate_limit", 2))
    await office.staff(["intervention"])
    await office.soon(lambda: not bot._faults)
    await until(office.is_idle)
    assert await office.count("result_webhooks", result="undeliverable") == before + 1
    assert bot.received == {}


async def command(*words):
    return await asyncio.to_thread(CliRunner().invoke, main, words, catch_exceptions=False)


async def send_test(rig):
    where = ["--amqp-url", rig.servers.amqp_url, "--redis-url", rig.servers.redis_url]
    where += ["--namespace", rig.namespace, "--config", str(rig.config)]
    ran = await command(
        "check", "--send-test", "--json", "--public-url", "http://127.0.0.1:1", *where
    )
    (found,) = [f for f in json.loads(ran.stdout)["findings"] if "test card" in f["subject"]]
    return found["ok"], found["detail"]


@pytest.mark.parametrize("kind", STAND_INS)
async def test_check_sends_a_test_card(rig, office, kind):
    chat = await office.connect(kind)
    office.configure()
    assert (await send_test(rig))[0]
    assert "decides nothing" in chat.cards[0].text


async def test_a_test_card_names_who_is_out_of_reach_and_proves_callbacks(rig, office):
    chat = await office.open()
    chat.unreachable = {"bob.w"}
    ok, detail = await send_test(rig)
    assert not ok and detail.startswith("bob: bob.w is unknown")
    await chat.click(card := chat.card_for("alice.w"), "alice.w", "approve")
    assert chat.told["alice.w"][0] in card.text


async def test_a_test_card_never_evicts_a_running_robot(rig, office):
    chat = await office.open("wecom_robot")
    await chat.connected()
    ok, detail = await send_test(rig)
    assert (ok, chat.connections) == (False, 1)
    assert "allows one connection" in detail


async def test_a_configuration_with_every_section_works(rig, world, office, monkeypatch):
    chat = await office.connect()
    chat.callback_url = f"{rig.urls['intervention']}/v1/channels/wecom"
    secrets = {"MODEL_KEY": "k", "ACME_KEY": KEYS["app"], "ALICE_KEY": KEYS["alice"]}
    secrets |= {"WECOM_SECRET": chat.secret, "WECOM_TOKEN": chat.token}
    for name, value in (secrets | {"WECOM_AES_KEY": chat.aes_key}).items():
        monkeypatch.setenv(name, value)
    text = (Path(__file__).parents[1] / "channels/whole.yaml").read_text()
    for old, new in {
        "https://qyapi.weixin.qq.com/cgi-bin": chat.url,
        "http://127.0.0.1:8000": world.url,
        "http://127.0.0.1:8080": world.url,
        "http://127.0.0.1:9000": f"{world.url}/tools",
        "on_expiry: abort": "on_expiry: abort, via: wecom",
    }.items():
        assert old in text
        text = text.replace(old, new)
    rig.config.write_text(text)
    monkeypatch.setitem(sys.modules, "shop.tools", type(sys)("shop.tools"))
    rig.project = load(rig.config)
    steps = (calls(tool, printer_id="P1") for tool in ("check_printer_status", "restart_printer"))
    world.script(*steps, says("It is back."))
    await office.staff()

    await rig.submit("P1 will not connect", "printer")
    await chat.click(await until(lambda: chat.card_for("alice.wang")), "alice.wang", "approve")
    assert (await rig.reaches("succeeded")).output == "It is back."
    assert world.called == ["status", "restart"]
