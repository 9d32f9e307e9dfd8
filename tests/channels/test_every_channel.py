"""Runs one suite against every channel. Each test leaves out those that lack its feature."""

import asyncio
import json

import aiohttp
import pytest

from handrail.channels import Card, Closing, TryLater, Undeliverable, sockets
from support.chat import STAND_INS
from support.chat.base import Event
from support.chat.host import LINK, refund
from support.waiting import until


def kinds(*names, but=()):
    return pytest.mark.parametrize("kind", [k for k in names or STAND_INS if k not in but])


every = kinds()
clickable = kinds(but=["wecom_webhook"])
personal = kinds(but=["wecom_webhook", "webhook"])
grouped = kinds(but=["wecom_app", "wecom_webhook", "webhook"])
with_callbacks = kinds("wecom_app", "slack", "feishu", "webhook")
connected = kinds("wecom_robot", "slack_socket", "dingtalk")
with_tokens = kinds("wecom_app", "feishu", "dingtalk")

APPROVED = Closing(how="approve", by=["Alice"])
TRUNCATED = "Not everything is shown"


@every
@pytest.mark.parametrize("language, heading", [("en", "Approval"), ("zh", "待审批")])
async def test_a_card_shows_the_call_the_advice_and_the_deadline(start, kind, language, heading):
    harness = await start(kind, language=language, timezone="Asia/Shanghai")
    card = await harness.show(Card.model_validate_json(refund().model_dump_json()))
    call = ["refund", 'order: "A-881"\namount: 1200']
    for part in (*call, heading, "t-42", "Charged twice.\n建议批准", "2099-01-02 18:05", LINK):
        assert part in card.text
    assert TRUNCATED not in card.text
    assert harness.receipt.unreached == {}


@clickable
async def test_buttons_come_in_order_with_their_own_labels(start, kind):
    harness = await start(kind)
    card = await harness.show(refund({"buttons": {"escalate": "转高级审核"}}))
    labels = [("approve", "Approve"), ("reject", "Reject"), ("escalate", "转高级审核")]
    assert list(card.buttons.items()) == labels


@every
async def test_a_question_is_a_link(start, kind):
    harness = await start(kind)
    card = await harness.show(
        refund(kind="question", tool=None, arguments=None, decisions=["answer"])
    )
    assert card.buttons == {}
    assert LINK in card.text


@every
@pytest.mark.parametrize("filler", ["长", '"\\', "<&>", "😀"])
async def test_a_card_that_is_cut_short_says_so_and_links_to_the_rest(start, kind, filler):
    harness = await start(kind)
    long = filler * 20_000
    card = await harness.show(
        refund(
            {"task_id": long[:200], "buttons": {"approve": long}},
            tool="t" * 64,
            arguments={"note": long, "amount": 1200},
            text=long,
            required=2,
        )
    )
    for part in (TRUNCATED, LINK, "amount: 1200", "0/2"):
        assert part in card.text


@every
async def test_a_partial_approval_is_counted_once_and_leaves_the_buttons(start, kind):
    harness = await start(kind)
    card = await harness.show(refund(required=2))
    for _ in range(2):
        await harness.channel.progress(
            refund(required=2, approved_by=["Bob"]), harness.receipt.handle
        )
    assert harness.chat.seen_in(card).count("1/2") == 1
    assert not card.closed


@every
async def test_markup_in_a_card_is_shown_as_plain_text(start, kind):
    # The stand-ins refuse markup wherever their platform would act on it.
    harness = await start(kind)
    markup = "<@all> <!here> [x](http://a.b)"
    card = refund({"task_id": "<@all>[](://a)"}, arguments={"to": "a\u202eb\nx: 1"}, text=markup)
    shown = await harness.show(card)
    assert markup in shown.text
    assert r'to: "a\u202eb\nx: 1"' in shown.text
    await harness.channel.update(card, harness.receipt.handle, Closing(how="reject", by=[markup]))
    assert "Rejected by" in harness.chat.seen_in(shown)


@every
@pytest.mark.parametrize(
    "closing, status",
    [
        (APPROVED, "Approved by Alice"),
        (Closing(how="expired"), "Expired"),
        (Closing(how="withdrawn"), "Withdrawn"),
        (Closing(how="not_happened"), "Marked as not done"),
    ],
)
async def test_every_copy_of_a_card_shows_the_outcome_once(start, kind, closing, status):
    harness = await start(kind)
    await harness.show()
    for _ in range(2):
        await harness.channel.update(
            refund(), json.loads(json.dumps(harness.receipt.handle)), closing
        )
    for card in harness.chat.cards:
        assert status in harness.chat.seen_in(card)
        assert card.closed != (len(harness.chat.notices[card.to]) == 1)


@every
async def test_a_card_is_sent_once_and_a_reminder_is_another(start, kind):
    harness = await start(kind)
    first = await harness.channel.send(refund())
    copies = len(harness.chat.cards)
    assert await harness.channel.send(refund()) == first
    assert len(harness.chat.cards) == copies
    assert "Reminder" in (await harness.show(refund({"reminder": True}))).text
    assert len(harness.chat.cards) == 2 * copies


@every
@pytest.mark.parametrize("failure", ["outage", "rate_limit"])
async def test_a_transient_failure_is_tried_later_without_repeats(start, kind, failure):
    harness = await start(kind)
    harness.chat.inject(failure)
    with pytest.raises(TryLater) as later:
        await harness.show()
    assert later.value.delay > 0
    assert "secret-" not in str(later.value)
    await harness.show()
    assert sorted(card.to for card in harness.chat.cards) in (
        ["alice", "bob"],
        [harness.chat.group],
    )
    harness.chat.inject(failure)
    with pytest.raises(TryLater):
        await harness.channel.update(refund(), harness.receipt.handle, APPROVED)
    await harness.channel.update(refund(), harness.receipt.handle, APPROVED)
    assert all("Approved by Alice" in harness.chat.seen_in(card) for card in harness.chat.cards)


@every
async def test_a_card_that_reached_nobody_is_undeliverable(start, kind):
    harness = await start(kind)
    harness.chat.inject("refusal", times=2)
    with pytest.raises(Undeliverable) as refusal:
        await harness.show()
    assert "secret-" not in str(refusal.value)
    assert harness.chat.cards == []


@personal
async def test_the_receipt_names_who_was_not_reached(start, kind):
    harness = await start(kind)
    harness.chat.unreachable.add("bob")
    await harness.show()
    assert list(harness.receipt.unreached) == ["Bob"]
    assert [card.to for card in harness.chat.cards] == ["alice"]
    with pytest.raises(Undeliverable, match="no approver has an account"):
        await harness.show(refund({"recipients": {}}))


@personal
async def test_a_half_sent_card_can_be_closed(start, kind):
    harness = await start(kind)
    harness.chat.inject("outage", to="bob")
    with pytest.raises(TryLater):
        await harness.show()
    await harness.channel.update(refund(), None, APPROVED)
    (card,) = harness.chat.cards
    assert "Approved by Alice" in harness.chat.seen_in(card)


@kinds("wecom_webhook", "webhook")
async def test_a_card_never_goes_to_another_tenant(start, kind):
    harness = await start(kind)
    with pytest.raises(Undeliverable, match="globex"):
        await harness.show(refund({"tenant": "globex"}))


@clickable
async def test_a_click_names_its_request_whatever_the_task_id(start, kind):
    harness = await start(kind)
    task_id = "订单 |-:/" * 28
    await harness.chat.click(await harness.show(refund({"task_id": task_id})), "alice", "reject")
    await harness.told("alice", "Recorded: Reject")
    (click,) = harness.host.clicks
    assert (click.tenant, click.task_id, click.request_id) == ("acme", task_id, "r1")
    assert (click.account, click.decision) == ("alice", "reject")


@clickable
async def test_a_strangers_click_is_refused_and_logged_and_leaves_the_card_usable(
    start, kind, caplog
):
    harness = await start(kind)
    card = await harness.show()
    await harness.chat.click(card, "mallory", "approve")
    await harness.told("mallory", "You may not decide")
    assert "'mallory' was not applied: not_entitled" in caplog.text
    assert not card.closed
    await harness.chat.click(card, "alice", "approve")
    await harness.told("alice", "Recorded: Approve")
    assert harness.host.decided == [("alice", "approve")]


@grouped
async def test_a_group_keeps_its_buttons_until_enough_have_approved(start, kind):
    harness = await start(kind, groups={"acme": STAND_INS[kind].group})
    harness.host.required = 2
    card = await harness.show(refund(required=2))
    for account, answer in [
        ("mallory", "You may not"),
        ("alice", "Recorded"),
        ("alice", "already approved"),
        ("bob", "Recorded"),
    ]:
        assert not card.closed
        await harness.chat.click(card, account, "approve")
        await harness.told(account, answer)
    await harness.show(refund({"tenant": "globex"}))
    assert sorted(card.to for card in harness.chat.cards) == [harness.chat.group, "alice", "bob"]


@clickable
async def test_redeliveries_to_any_replica_are_one_intervention(start, kind):
    harness = await start(kind)
    _, elsewhere = await harness.replica()
    event = Event(await harness.show(), "alice", "approve")
    for url in (None, elsewhere, None):
        assert await harness.chat.deliver(event, url) == 200
    await until(lambda: len(harness.host.clicks) == 3)
    assert len(harness.host.verdicts) == 1


@clickable
async def test_simultaneous_clickers_each_hear_their_own_verdict(start, kind):
    harness = await start(kind)
    card = await harness.show()
    await asyncio.gather(*(harness.chat.click(card, who, "approve") for who in ("alice", "bob")))
    await until(lambda: len(harness.host.verdicts) == 2)
    ((winner, _),) = harness.host.decided
    await harness.told(winner, "Recorded")
    await harness.told("bob" if winner == "alice" else "alice", "no longer open")


@clickable
async def test_a_latecomer_hears_who_decided(start, kind):
    harness = await start(kind)
    card = await harness.show()
    harness.host.decided.append(("alice", "approve"))
    await harness.channel.update(refund(), harness.receipt.handle, APPROVED)
    await harness.chat.click(card, "bob", "reject")
    await harness.told("bob", "Not applied: Approved by Alice")


@clickable
async def test_only_a_known_card_and_its_own_buttons_reach_the_host(start, kind):
    harness = await start(kind)
    card = await harness.show(refund(expires_at=None))
    await harness.chat.click(card, "alice", "retry")
    await harness.told("alice", "no such button")
    harness.host._values.clear()
    await harness.chat.click(card, "bob", "approve")
    await harness.told("bob", "too old")
    assert harness.host.clicks == []


@every
async def test_a_card_is_stored_under_its_released_key_and_field_names(start, kind):
    harness = await start(kind)
    await harness.show()
    stored = await harness.host.get(f"ticket:{refund().id}")
    assert list(stored) == ["tenant", "task_id", "request_id", "required", "face"]
    assert list(stored["face"]) == [
        *("title", "subtitle", "arguments", "text", "facts", "buttons", "link")
    ]
    assert {(*copy, *copy["to"]) for copy in harness.receipt.handle} == {
        ("to", "ref", "id", "group")
    }


@clickable
async def test_a_slow_verdict_is_sent_after_the_callback_is_answered(start, kind):
    harness = await start(kind)
    harness.channel.verdict_timeout_seconds = 0
    harness.host.may_answer.clear()
    event = await harness.chat.click(await harness.show(), "alice", "approve")
    await until(lambda: harness.host.clicks)
    assert harness.host.decided == []
    harness.host.may_answer.set()
    if kind == "webhook":  # A bot gets a 503, and reports the click again.
        harness.channel.verdict_timeout_seconds = 2
        assert await harness.chat.deliver(event) == 200
    await harness.told("alice", "Recorded: Approve")


@clickable
async def test_without_the_store_the_clicker_is_asked_to_click_again(start, kind):
    harness = await start(kind)
    card = await harness.show()
    harness.host.down = True
    await harness.chat.click(card, "alice", "approve")
    await harness.told("alice", "click again")
    assert not card.closed
    harness.host.down = False
    await harness.chat.click(card, "alice", "approve")
    await harness.told("alice", "Recorded")


@clickable
async def test_a_decision_is_applied_when_nobody_can_be_told(start, kind):
    harness = await start(kind)
    card = await harness.show()
    harness.chat.inject("outage", times=10)
    assert await harness.chat.deliver(Event(card, "alice", "approve")) == 200
    await until(lambda: harness.host.decided)
    await harness.channel.close()
    assert harness.host.decided == [("alice", "approve")]


@with_callbacks
@pytest.mark.parametrize("tampering", [{"forged": True}, {"age": 400}, {"age": -400}], ids=str)
async def test_forged_and_replayed_callbacks_are_refused(start, kind, tampering):
    harness = await start(kind)
    assert (
        await harness.chat.deliver(Event(await harness.show(), "alice", "approve", **tampering))
        == 401
    )
    assert harness.host.clicks == []


@every
async def test_junk_is_refused(start, kind):
    harness = await start(kind)
    junk = [b"", b"\xff", b"[]", b'{"encrypt": 1, "tenant": []}', b'{"encrypt": "AAAA"}', b"<xml/>"]
    junk += [b'{"tenant": "acme"}', b'<!DOCTYPE x [<!ENTITY a "b">]><xml>&a;</xml>', b"x" * 300_000]
    junk += [b'<?xml version="1.0" encoding="nonesuch"?><xml/>']
    headers = dict.fromkeys(["X-Slack-Signature", "webhook-signature", "webhook-id"], "签名")
    url = f"{harness.chat.callback_url}?msg_signature=%ff签&echostr=%00"
    async with aiohttp.ClientSession(headers=headers) as client:
        for method, body in [("GET", None), *(("POST", body) for body in junk)]:
            async with client.request(method, url, data=body) as response:
                assert response.status in (401, 404, 413), body


@with_tokens
async def test_replicas_share_a_token_and_renew_it(start, kind):
    harness = await start(kind)
    other, _ = await harness.replica()
    await harness.show()
    await other.send(refund(request_id="r2"))
    assert harness.chat.logins == 1
    harness.chat.revoke_tokens()
    await harness.show(refund(request_id="r3"))
    await other.send(refund(request_id="r4"))
    assert harness.chat.logins == 2
    harness.host.skew = 7_200_000
    await harness.show(refund(request_id="r5"))
    assert (harness.chat.logins, len(harness.chat.cards)) == (3, 10)


@with_tokens
async def test_a_wrong_secret_is_tried_once(start, kind):
    harness = await start(kind)
    harness.chat.secret = "another"
    for channel in (harness.channel, (await harness.replica())[0]):
        with pytest.raises(Undeliverable) as refusal:
            await channel.send(refund())
        assert "secret-" not in str(refusal.value)
    assert harness.chat.logins == 1


@connected
async def test_a_closed_connection_comes_back(start, kind, monkeypatch):
    monkeypatch.setattr(sockets, "MIN_BACKOFF_SECONDS", 0.01)
    harness = await start(kind)
    card = await harness.show()
    await harness.chat.sockets[0].send_str("not JSON")
    await harness.chat.hang_up()
    await harness.chat.click(card, "alice", "approve")
    await harness.told("alice", "Recorded")
    assert harness.chat.connections == 2


@connected
async def test_another_replica_takes_over(start, kind):
    harness = await start(kind)
    card = await harness.show()
    harness.listening.cancel()
    await until(lambda: not harness.chat.sockets)
    harness.listen_as_leader((await harness.replica())[0])
    await harness.chat.click(card, "alice", "approve")
    await harness.told("alice", "Recorded")
