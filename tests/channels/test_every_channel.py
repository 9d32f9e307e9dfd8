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
    bench = await start(kind, language=language, timezone="Asia/Shanghai")
    card = await bench.show(Card.model_validate_json(refund().model_dump_json()))
    call = ["refund", 'order: "A-881"\namount: 1200']
    for part in (*call, heading, "t-42", "Charged twice.\n建议批准", "2099-01-02 18:05", LINK):
        assert part in card.text
    assert TRUNCATED not in card.text
    assert bench.receipt.unreached == {}


@clickable
async def test_buttons_come_in_order_with_their_own_labels(start, kind):
    bench = await start(kind)
    card = await bench.show(refund({"buttons": {"escalate": "转高级审核"}}))
    labels = [("approve", "Approve"), ("reject", "Reject"), ("escalate", "转高级审核")]
    assert list(card.buttons.items()) == labels


@every
async def test_a_question_is_a_link(start, kind):
    bench = await start(kind)
    card = await bench.show(
        refund(kind="question", tool=None, arguments=None, decisions=["answer"])
    )
    assert card.buttons == {}
    assert LINK in card.text


@every
@pytest.mark.parametrize("filler", ["长", '"\\', "<&>", "😀"])
async def test_what_does_not_fit_is_said_and_linked(start, kind, filler):
    bench = await start(kind)
    long = filler * 20_000
    card = await bench.show(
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
    bench = await start(kind)
    card = await bench.show(refund(required=2))
    for _ in range(2):
        await bench.channel.progress(refund(required=2, approved_by=["Bob"]), bench.receipt.handle)
    assert bench.chat.seen_in(card).count("1/2") == 1
    assert not card.closed


@every
async def test_markup_in_a_card_is_shown_as_plain_text(start, kind):
    # The stand-ins refuse markup wherever their platform would act on it.
    bench = await start(kind)
    markup = "<@all> <!here> [x](http://a.b)"
    card = refund({"task_id": "<@all>[](://a)"}, arguments={"to": "a\u202eb\nx: 1"}, text=markup)
    shown = await bench.show(card)
    assert markup in shown.text
    assert r'to: "a\u202eb\nx: 1"' in shown.text
    await bench.channel.update(card, bench.receipt.handle, Closing(how="reject", by=[markup]))
    assert "Rejected by" in bench.chat.seen_in(shown)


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
async def test_every_copy_learns_the_ending_once(start, kind, closing, status):
    bench = await start(kind)
    await bench.show()
    for _ in range(2):
        await bench.channel.update(refund(), json.loads(json.dumps(bench.receipt.handle)), closing)
    for card in bench.chat.cards:
        assert status in bench.chat.seen_in(card)
        assert card.closed != (len(bench.chat.notices[card.to]) == 1)


@every
async def test_a_card_is_sent_once_and_a_reminder_is_another(start, kind):
    bench = await start(kind)
    first = await bench.channel.send(refund())
    copies = len(bench.chat.cards)
    assert await bench.channel.send(refund()) == first
    assert len(bench.chat.cards) == copies
    assert "Reminder" in (await bench.show(refund({"reminder": True}))).text
    assert len(bench.chat.cards) == 2 * copies


@every
@pytest.mark.parametrize("failure", ["outage", "rate_limit"])
async def test_a_transient_failure_is_tried_later_without_repeats(start, kind, failure):
    bench = await start(kind)
    bench.chat.inject(failure)
    with pytest.raises(TryLater) as later:
        await bench.show()
    assert later.value.delay > 0
    assert "secret-" not in str(later.value)
    await bench.show()
    assert sorted(card.to for card in bench.chat.cards) in (["alice", "bob"], [bench.chat.group])
    bench.chat.inject(failure)
    with pytest.raises(TryLater):
        await bench.channel.update(refund(), bench.receipt.handle, APPROVED)
    await bench.channel.update(refund(), bench.receipt.handle, APPROVED)
    assert all("Approved by Alice" in bench.chat.seen_in(card) for card in bench.chat.cards)


@every
async def test_a_card_that_reached_nobody_is_undeliverable(start, kind):
    bench = await start(kind)
    bench.chat.inject("refusal", times=2)
    with pytest.raises(Undeliverable) as refusal:
        await bench.show()
    assert "secret-" not in str(refusal.value)
    assert bench.chat.cards == []


@personal
async def test_the_receipt_names_who_was_not_reached(start, kind):
    bench = await start(kind)
    bench.chat.unreachable.add("bob")
    await bench.show()
    assert list(bench.receipt.unreached) == ["Bob"]
    assert [card.to for card in bench.chat.cards] == ["alice"]
    with pytest.raises(Undeliverable, match="no approver has an account"):
        await bench.show(refund({"recipients": {}}))


@personal
async def test_a_half_sent_card_can_be_closed(start, kind):
    bench = await start(kind)
    bench.chat.inject("outage", to="bob")
    with pytest.raises(TryLater):
        await bench.show()
    await bench.channel.update(refund(), None, APPROVED)
    (card,) = bench.chat.cards
    assert "Approved by Alice" in bench.chat.seen_in(card)


@kinds("wecom_webhook", "webhook")
async def test_a_card_never_goes_to_another_tenant(start, kind):
    bench = await start(kind)
    with pytest.raises(Undeliverable, match="globex"):
        await bench.show(refund({"tenant": "globex"}))


@clickable
async def test_a_click_names_its_request_whatever_the_task_id(start, kind):
    bench = await start(kind)
    task_id = "订单 |-:/" * 28
    await bench.chat.click(await bench.show(refund({"task_id": task_id})), "alice", "reject")
    await bench.told("alice", "Recorded: Reject")
    (click,) = bench.host.clicks
    assert (click.tenant, click.task_id, click.request_id) == ("acme", task_id, "r1")
    assert (click.account, click.decision) == ("alice", "reject")


@clickable
async def test_a_stranger_is_refused_and_logged_and_spoils_nothing(start, kind, caplog):
    bench = await start(kind)
    card = await bench.show()
    await bench.chat.click(card, "mallory", "approve")
    await bench.told("mallory", "You may not decide")
    assert "'mallory' was not applied: not_entitled" in caplog.text
    assert not card.closed
    await bench.chat.click(card, "alice", "approve")
    await bench.told("alice", "Recorded: Approve")
    assert bench.host.decided == [("alice", "approve")]


@grouped
async def test_a_group_keeps_its_buttons_until_enough_have_approved(start, kind):
    bench = await start(kind, groups={"acme": STAND_INS[kind].group})
    bench.host.required = 2
    card = await bench.show(refund(required=2))
    for account, answer in [
        ("mallory", "You may not"),
        ("alice", "Recorded"),
        ("alice", "already approved"),
        ("bob", "Recorded"),
    ]:
        assert not card.closed
        await bench.chat.click(card, account, "approve")
        await bench.told(account, answer)
    await bench.show(refund({"tenant": "globex"}))
    assert sorted(card.to for card in bench.chat.cards) == [bench.chat.group, "alice", "bob"]


@clickable
async def test_redeliveries_to_any_replica_are_one_intervention(start, kind):
    bench = await start(kind)
    _, elsewhere = await bench.replica()
    event = Event(await bench.show(), "alice", "approve")
    for url in (None, elsewhere, None):
        assert await bench.chat.deliver(event, url) == 200
    await until(lambda: len(bench.host.clicks) == 3)
    assert len(bench.host.verdicts) == 1


@clickable
async def test_simultaneous_clickers_each_hear_their_own_verdict(start, kind):
    bench = await start(kind)
    card = await bench.show()
    await asyncio.gather(*(bench.chat.click(card, who, "approve") for who in ("alice", "bob")))
    await until(lambda: len(bench.host.verdicts) == 2)
    ((winner, _),) = bench.host.decided
    await bench.told(winner, "Recorded")
    await bench.told("bob" if winner == "alice" else "alice", "no longer open")


@clickable
async def test_a_latecomer_hears_who_decided(start, kind):
    bench = await start(kind)
    card = await bench.show()
    bench.host.decided.append(("alice", "approve"))
    await bench.channel.update(refund(), bench.receipt.handle, APPROVED)
    await bench.chat.click(card, "bob", "reject")
    await bench.told("bob", "Not applied: Approved by Alice")


@clickable
async def test_only_a_known_card_and_its_own_buttons_reach_the_host(start, kind):
    bench = await start(kind)
    card = await bench.show(refund(expires_at=None))
    await bench.chat.click(card, "alice", "retry")
    await bench.told("alice", "no such button")
    bench.host._values.clear()
    await bench.chat.click(card, "bob", "approve")
    await bench.told("bob", "too old")
    assert bench.host.clicks == []


@every
async def test_a_card_is_stored_under_its_released_key_and_field_names(start, kind):
    bench = await start(kind)
    await bench.show()
    stored = await bench.host.get(f"ticket:{refund().id}")
    assert list(stored) == ["tenant", "task_id", "request_id", "required", "face"]
    assert list(stored["face"]) == [
        *("title", "subtitle", "arguments", "text", "facts", "buttons", "link")
    ]
    assert {(*copy, *copy["to"]) for copy in bench.receipt.handle} == {("to", "ref", "id", "group")}


@clickable
async def test_a_slow_verdict_follows_the_answer(start, kind):
    bench = await start(kind)
    bench.channel.verdict_timeout_seconds = 0
    bench.host.gate.clear()
    event = await bench.chat.click(await bench.show(), "alice", "approve")
    await until(lambda: bench.host.clicks)
    assert bench.host.decided == []
    bench.host.gate.set()
    if kind == "webhook":  # A bot gets a 503, and reports the click again.
        bench.channel.verdict_timeout_seconds = 2
        assert await bench.chat.deliver(event) == 200
    await bench.told("alice", "Recorded: Approve")


@clickable
async def test_without_the_store_the_clicker_is_asked_to_click_again(start, kind):
    bench = await start(kind)
    card = await bench.show()
    bench.host.down = True
    await bench.chat.click(card, "alice", "approve")
    await bench.told("alice", "click again")
    assert not card.closed
    bench.host.down = False
    await bench.chat.click(card, "alice", "approve")
    await bench.told("alice", "Recorded")


@clickable
async def test_a_decision_is_applied_when_nobody_can_be_told(start, kind):
    bench = await start(kind)
    card = await bench.show()
    bench.chat.inject("outage", times=10)
    assert await bench.chat.deliver(Event(card, "alice", "approve")) == 200
    await until(lambda: bench.host.decided)
    await bench.channel.close()
    assert bench.host.decided == [("alice", "approve")]


@with_callbacks
@pytest.mark.parametrize("tampering", [{"forged": True}, {"age": 400}, {"age": -400}], ids=str)
async def test_forged_and_replayed_callbacks_are_refused(start, kind, tampering):
    bench = await start(kind)
    assert (
        await bench.chat.deliver(Event(await bench.show(), "alice", "approve", **tampering)) == 401
    )
    assert bench.host.clicks == []


@every
async def test_junk_is_refused(start, kind):
    bench = await start(kind)
    junk = [b"", b"\xff", b"[]", b'{"encrypt": 1, "tenant": []}', b'{"encrypt": "AAAA"}', b"<xml/>"]
    junk += [b'{"tenant": "acme"}', b'<!DOCTYPE x [<!ENTITY a "b">]><xml>&a;</xml>', b"x" * 300_000]
    junk += [b'<?xml version="1.0" encoding="nonesuch"?><xml/>']
    headers = dict.fromkeys(["X-Slack-Signature", "webhook-signature", "webhook-id"], "签名")
    url = f"{bench.chat.callback_url}?msg_signature=%ff签&echostr=%00"
    async with aiohttp.ClientSession(headers=headers) as client:
        for method, body in [("GET", None), *(("POST", body) for body in junk)]:
            async with client.request(method, url, data=body) as response:
                assert response.status in (401, 404, 413), body


@with_tokens
async def test_replicas_share_a_token_and_renew_it(start, kind):
    bench = await start(kind)
    other, _ = await bench.replica()
    await bench.show()
    await other.send(refund(request_id="r2"))
    assert bench.chat.logins == 1
    bench.chat.revoke_tokens()
    await bench.show(refund(request_id="r3"))
    await other.send(refund(request_id="r4"))
    assert bench.chat.logins == 2
    bench.host.skew = 7_200_000
    await bench.show(refund(request_id="r5"))
    assert (bench.chat.logins, len(bench.chat.cards)) == (3, 10)


@with_tokens
async def test_a_wrong_secret_is_tried_once(start, kind):
    bench = await start(kind)
    bench.chat.secret = "another"
    for channel in (bench.channel, (await bench.replica())[0]):
        with pytest.raises(Undeliverable) as refusal:
            await channel.send(refund())
        assert "secret-" not in str(refusal.value)
    assert bench.chat.logins == 1


@connected
async def test_a_closed_connection_comes_back(start, kind, monkeypatch):
    monkeypatch.setattr(sockets, "MIN_BACKOFF_SECONDS", 0.01)
    bench = await start(kind)
    card = await bench.show()
    await bench.chat.sockets[0].send_str("not JSON")
    await bench.chat.hang_up()
    await bench.chat.click(card, "alice", "approve")
    await bench.told("alice", "Recorded")
    assert bench.chat.connections == 2


@connected
async def test_another_replica_takes_over(start, kind):
    bench = await start(kind)
    card = await bench.show()
    bench.listening.cancel()
    await until(lambda: not bench.chat.sockets)
    bench.lead((await bench.replica())[0])
    await bench.chat.click(card, "alice", "approve")
    await bench.told("alice", "Recorded")
