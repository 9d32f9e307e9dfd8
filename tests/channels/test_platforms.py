"""Tests the behaviour that is specific to one platform."""

import asyncio
import time

import aiohttp
import pytest
from wecom_aibot_sdk import WSClient

from handrail.channels import Closing, TryLater, Undeliverable, sockets
from handrail.channels.signed import allows, send_webhook
from handrail.config.channels import Webhooks
from support.chat import Bot, WeComRobot
from support.chat.base import Event
from support.chat.host import refund
from support.chat.webhook import secret_of
from support.waiting import until

EXPIRED = Closing(how="expired")


async def fetch(method, url, **options):
    async with aiohttp.request(method, url, **options) as response:
        return response.status, await response.text()


async def test_wecom_verifies_its_url_but_decrypts_no_event(start):
    chat = (await start("wecom_app")).chat
    for plain, expected in [("1616", (200, True)), ("<xml/>", (401, False))]:
        echo, query = chat.encrypt(plain, int(time.time()))
        status, text = await fetch("GET", chat.callback_url, params=query | {"echostr": echo})
        assert (status, text == plain) == expected


@pytest.mark.parametrize("setting", [{"corp_id": "ww9"}, {"agent_id": 7}], ids=str)
async def test_wecom_refuses_the_clicks_of_another_app(start, setting):
    harness = await start("wecom_app")
    _, url = await harness.replica(**setting)
    assert await harness.chat.deliver(Event(await harness.show(), "alice", "approve"), url) == 401


async def test_wecom_is_answered_while_the_host_hangs(start):
    harness = await start("wecom_app")
    event = Event(await harness.show(), "alice", "approve")
    harness.host.may_answer.clear()
    assert await asyncio.gather(*(harness.chat.deliver(event) for _ in range(3))) == [200] * 3
    harness.host.may_answer.set()
    await harness.channel.close()
    assert harness.chat.told["alice"] == ["Recorded: Approve"]


@pytest.mark.parametrize("account", ["@all", "alice|bob"])
async def test_wecom_sends_to_one_person_at_a_time(start, account):
    harness = await start("wecom_app")
    with pytest.raises(Undeliverable, match="not a WeCom user id"):
        await harness.show(refund({"recipients": {"Alice": account}}))


async def test_wecom_closes_an_old_card_with_a_clicks_code_or_a_message(start):
    harness = await start("wecom_app")
    harness.host.required = 2
    card = await harness.show()
    harness.chat.codes.clear()
    await harness.chat.click(card, "Alice", "approve")
    await harness.channel.update(refund(), harness.receipt.handle, EXPIRED)
    assert "Expired" in card.text
    assert harness.chat.told["bob"] == ["Expired\nrefund · Approval · t-42 · shop"]


async def test_wecom_cards_wait_rather_than_being_dropped(start):
    harness = await start("wecom_app")
    replicas, sent = [harness.channel, (await harness.replica())[0]], 0
    with pytest.raises(TryLater, match="as many messages"):
        for sent in range(40):
            await replicas[sent % 2].send(refund(request_id=f"r{sent}"))
    assert len(harness.chat.cards) == 2 * sent == 50
    harness.host.skew = 100_000
    await harness.show(refund(request_id="later"))
    assert len(harness.chat.cards) == 52


async def test_a_wecom_notice_needs_a_link(start):
    harness = await start("wecom_webhook")
    with pytest.raises(Undeliverable, match="needs a link"):
        await harness.show(refund({"link": None}))


async def test_only_the_connected_robot_sends(start):
    harness = await start("wecom_robot")
    with pytest.raises(TryLater, match="not connected"):
        await (await harness.replica())[0].send(refund())


async def test_the_robot_waits_for_those_who_never_wrote_to_it(start):
    harness = await start("wecom_robot")
    harness.chat.strangers.add("bob")
    with pytest.raises(TryLater, match="written to the robot"):
        await harness.show()
    harness.chat.strangers.clear()
    await harness.show()
    assert [card.to for card in harness.chat.cards] == ["alice", "bob"]


async def test_an_evicted_robot_backs_off(start, caplog):
    harness = await start("wecom_robot")
    harness.listen_as_leader((await harness.replica())[0])
    await until(lambda: "connected as this robot; connecting again in 60 s" in caplog.text)
    assert harness.chat.connections == 2


async def test_a_robot_with_a_wrong_secret_says_so_and_backs_off(start, caplog):
    harness = await start("wecom_robot")
    harness.listen_as_leader((await harness.replica(secret="wrong"))[0])
    await until(lambda: "wrong bot_id or secret; connecting again in 60 s" in caplog.text)
    assert harness.chat.connections == 1


async def test_the_robot_reconnects_when_pings_go_unanswered(start, monkeypatch):
    monkeypatch.setattr(sockets, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr("handrail.channels.wecom.robot.TIMEOUT", 300)
    harness = await start("wecom_robot")
    harness.chat.answers_pings = False
    assert await until(lambda: harness.chat.connections > 1)


async def test_the_robot_stand_in_serves_an_independent_client():
    async with WeComRobot() as chat:
        client, clicks = WSClient(chat.bot_id, chat.secret, ws_url=chat.socket_url), []
        client.on("event.template_card_event", clicks.append)
        await client.connect()
        await chat.connected()
        content = {"card_type": "button_interaction", "task_id": "t1"}
        content |= {"main_title": {"title": "x", "desc": "y"}}
        content |= {"button_list": [{"text": "OK", "key": "approve"}]}
        message = {"chat_type": 1, "msgtype": "template_card", "template_card": content}
        await client.send_message("alice", message)
        await chat.click(card := chat.card_for("alice"), "alice", "approve")
        await client.update_template_card((await until(lambda: clicks))[0], content)
        await client.disconnect()
        assert card.closed


async def test_slack_says_how_long_to_wait(start):
    harness = await start("slack")
    harness.chat.inject("rate_limit")
    with pytest.raises(TryLater) as later:
        await harness.show()
    assert later.value.delay == 7000


async def test_feishu_answers_the_challenge_that_has_its_token(start):
    chat = (await start("feishu")).chat
    for token, expected in [(chat.token, (200, True)), ("other", (401, False))]:
        body = chat.encrypt({"type": "url_verification", "token": token, "challenge": "c1"})
        status, text = await fetch("POST", chat.callback_url, data=body)
        assert (status, text == '{"challenge": "c1"}') == expected


async def test_dingtalk_echoes_pings(start):
    assert await (await start("dingtalk")).chat.ping("o1") == {"opaque": "o1"}


async def test_dingtalk_updates_a_card_only_after_its_click_is_answered(start):
    harness = await start("dingtalk")
    await harness.chat.click(card := await harness.show(), "alice", "approve")
    assert card.closed
    with pytest.raises(TryLater) as later:
        await harness.channel.update(refund(), harness.receipt.handle, EXPIRED)
    harness.host.skew = later.value.delay
    await harness.channel.update(refund(), harness.receipt.handle, EXPIRED)
    assert "Expired" in card.text


async def test_a_bot_cannot_click_for_another_tenant(start):
    harness = await start("webhook")
    card, chat = await harness.show(), harness.chat
    chat.tenant, chat.secret = "globex", secret_of("globex")
    _, url = await harness.replica(
        endpoints=harness.section["endpoints"] | chat.settings()["endpoints"]
    )
    await chat.click(card, "alice", "approve", url)
    chat.tenant = "acme"
    assert await chat.deliver(Event(card, "alice", "approve"), url) == 401
    assert harness.host.clicks == []


@pytest.mark.parametrize(
    "url, allowed",
    [
        ("https://shop.test/hooks", True),
        ("https://SHOP.test:443/hooks/a?b=%2f", True),
        ("https://shop.test/keyed?key=1", True),
        ("https://shop.test/keyed?key=2", False),
        ("https://shop.test/hooks2", False),
        ("https://shop.test/hooks/../admin", False),
        ("https://shop.test/hooks/%2e%2e/admin", False),
        ("https://shop.test/hooks/..%2fadmin", False),
        ("https://shop.test/hooks/..;/admin", False),
        ("https://shop.test/hooks/..\\admin", False),
        ("https://shop.test.other.test/hooks", False),
        ("https://shop.test@other.test/hooks", False),
        ("https://user@shop.test/hooks", False),
        ("https://shop.test:8443/hooks", False),
        ("https://shop.test:port/hooks", False),
        ("http://shop.test/hooks", False),
        ("/hooks", False),
        ("", False),
    ],
)
def test_a_url_is_allowed_only_at_or_below_a_listed_one(url, allowed):
    listed = ["https://shop.test/hooks/", "https://shop.test/keyed?key=1"]
    assert allows(Webhooks(Bot.secret, listed), url) is allowed


async def test_a_result_goes_signed_to_an_allowed_url_and_follows_no_redirect(start):
    harness = await start("webhook")
    bot, http_client = harness.chat, harness.host.http_client
    webhooks = Webhooks(bot.secret, [f"{bot.url}/hooks/results", f"{bot.url}/moved"])
    with pytest.raises(Undeliverable, match="allows"):
        await send_webhook(http_client, webhooks, f"{bot.url}/hooks/other", "m1", b"{}")
    with pytest.raises(TryLater, match="307"):
        await send_webhook(http_client, webhooks, f"{bot.url}/moved", "m2", b"{}")
    await send_webhook(http_client, webhooks, f"{bot.url}/hooks/results/1", "m3", b'{"a": 1}')
    assert bot.received == {"m3": {"a": 1}}
