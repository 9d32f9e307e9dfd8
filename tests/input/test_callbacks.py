"""Tests that a callback which is damaged, before or after signing, decides nothing by accident."""

import asyncio
import hashlib
import hmac
import json
import time
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st
from standardwebhooks import Webhook

from handrail.channels import ChannelError, dingtalk, feishu
from handrail.channels.wecom import common
from support.chat import STAND_INS
from support.chat.base import Event
from support.chat.host import ChannelHarness, refund
from support.fuzz import cases, damaged, made_of, values

CARD = refund().id


def slack(chat, payload):
    body, now = urlencode({"payload": json.dumps(payload)}), int(time.time())
    signature = hmac.digest(chat.signing_secret.encode(), f"v0:{now}:{body}".encode(), "sha256")
    stamps = {"X-Slack-Request-Timestamp": str(now), "X-Slack-Signature": f"v0={signature.hex()}"}
    return body, {"headers": stamps}


def lark(chat, event):
    body = chat.encrypt(event)
    signature = hashlib.sha256((chat.encrypt_key + body).encode()).hexdigest()
    return body, {"headers": {"X-Lark-Signature": signature}}


def bot(chat, click):
    body, now, event_id = "\ufeff" + json.dumps(click), datetime.now(UTC), str(time.time_ns())
    signature = Webhook(chat.secret).sign(event_id, now, body)
    stamps = {"webhook-id": event_id, "webhook-timestamp": str(int(now.timestamp()))}
    return body, {"headers": stamps | {"webhook-signature": signature}}


def wecom(chat, fields):
    pairs = fields.items() if isinstance(fields, dict) else [("xml", fields)]
    xml = "".join(f"<{tag}>{text}</{tag}>" for tag, text in pairs)
    sealed, query = chat.encrypt(f"<xml>{xml}</xml>", int(time.time()))
    return f"<xml><Encrypt>{sealed}</Encrypt></xml>", {"params": query}


SIGNERS = {"slack": slack, "feishu": lark, "webhook": bot, "wecom_app": wecom}


def rejection(kind, chat):
    """Returns the callback with which Alice rejects the card."""
    if kind == "slack":
        return chat._payload(Event(chat.card_for("alice"), "alice", "reject"))
    if kind == "feishu":
        header = {"event_id": "e", "event_type": "card.action.trigger", "token": chat.token}
        click = {
            "operator": {"open_id": "alice"},
            "action": {"value": {"card": CARD, "do": "reject"}},
        }
        return {"header": header | {"create_time": str(time.time_ns() // 1000)}, "event": click}
    if kind == "webhook":
        return {"tenant": "acme", "card_id": CARD, "account": "alice", "decision": "reject"}
    return {
        "Event": "template_card_event",
        "FromUserName": "alice",
        "TaskId": CARD,
        "EventKey": "reject",
    }


@pytest.mark.parametrize("kind", SIGNERS)
async def test_a_damaged_callback_is_answered_and_never_approves(kind, caplog):
    async with ChannelHarness() as harness:
        await harness.start(STAND_INS[kind])
        await harness.show()
        chat, clicks = harness.chat, harness.host.clicks

        async def post(body, options):
            return (await chat._post(chat.callback_url, body, **options))[0]

        # The platform's answers to made-up accounts are not under test.
        harness.channel.tell = lambda *_: asyncio.sleep(0)
        click = rejection(kind, chat)
        assert await post(*SIGNERS[kind](chat, click)) == 200
        assert harness.host.decided == [("alice", "reject")]

        def fuzz(loop):
            @cases(60)
            @given(damaged(click), st.integers(0), NOISE)
            def check(document, place, noise):
                body, options = SIGNERS[kind](chat, document)
                assert run(post(body, options)) in (200, 401, 422, 503)
                before, place = len(clicks), place % len(body)
                if (
                    kind != "wecom_app"
                ):  # WeCom does not sign its envelope, so noise there may pass.
                    assert run(post(body[:place] + noise + body[place:], options)) == 401
                assert run(post(noise, options)) == 401
                assert len(clicks) == before

            def run(work):
                return asyncio.run_coroutine_threadsafe(work, loop).result()

            check()

        await asyncio.to_thread(fuzz, asyncio.get_running_loop())
        assert {click.decision for click in clicks} == {"reject"}
        assert not [record for record in caplog.records if record.levelname == "ERROR"]


NOISE = made_of(
    *'<>&"{}[]%\0',
    "<xml>",
    "</xml>",
    "<!DOCTYPE a>",
    '{"encrypt": ',
    '<?xml version="1.0" encoding="',
).filter(bool)


@cases(100)
@given(damaged({"cardPrivateData": {"params": {"decision": "reject"}}}), st.data())
def test_a_damaged_dingtalk_click_is_parsed_whole_or_ignored(content, data):
    click = {"outTrackId": "a-b", "userId": "alice", "content": json.dumps(content)}
    press = dingtalk._press_in(json.dumps(data.draw(st.just(click) | damaged(click))), "m")
    assert press is None or {type(press.account), type(press.decision)} == {str}


@cases(100)
@given(values)
def test_any_error_code_of_a_platform_is_a_channel_error(code):
    for check in (dingtalk._checked, feishu._checked, lambda s, a: common.checked(a, s)):
        with pytest.raises(ChannelError):
            check(400, {"code": code or 1, "errcode": code})
