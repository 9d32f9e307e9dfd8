"""Runs one real channel between a fake platform and a fake host, without a fleet."""

import asyncio
import json
import time
from contextlib import AsyncExitStack
from datetime import UTC, datetime

from aiohttp import web
from pydantic import TypeAdapter

from handrail.api.responses import RequestView, Verdict
from handrail.channels import Card, TryLater, open_channel
from handrail.config.channels import AnyChannelSettings
from handrail.http_client import HttpClient
from support.waiting import until

LINK = "http://127.0.0.1:1/requests/r1"


def read_settings(section):
    """Validates one entry of `channels`, and returns its settings object."""
    return TypeAdapter(AnyChannelSettings).validate_python(section)


def refund(card=(), **request):
    """Returns a sample approval card. `card` and `request` override fields of each."""
    view = {
        "request_id": "r1",
        "kind": "approval",
        "tool": "refund",
        "arguments": {"order": "A-881", "amount": 1200},
        "expires_at": datetime(2099, 1, 2, 10, 5, tzinfo=UTC),
        "step": "pay",
        "text": "Charged twice.\n建议批准",
        "decisions": ["approve", "reject", "escalate"],
        "approvers": ["Alice", "Bob"],
        "required": 1,
        "approved_by": [],
    }
    fields = {"tenant": "acme", "task_id": "t-42", "agent": "shop", "link": LINK}
    fields |= {"recipients": {"Alice": "alice", "Bob": "bob"}, **dict(card)}
    return Card(request=RequestView(**view | request), **fields)


class FakeHost:
    """Stands in for the intervention service and its store. Only Alice and Bob may decide.

    A test can move the clock by `skew` milliseconds, make the store fail with `down`, and delay
    verdicts by clearing `may_answer`.
    """

    name = "chat"

    def __init__(self):
        self.http_client, self.store = HttpClient(), self
        self.skew, self.down, self.required = 0, False, 1
        self.may_answer = asyncio.Event()
        self.may_answer.set()
        self.clicks, self.decided, self.verdicts, self._values = [], [], {}, {}

    def now(self):
        return int(time.time() * 1000) + self.skew

    async def get(self, key):
        if self.down:
            raise TryLater("the store is down")
        value, expires = self._values.get(key, (None, 0))
        return json.loads(value) if expires > self.now() else None

    async def set(self, key, value, lifetime):
        await self.get(key)
        self._values[key] = json.dumps(value), self.now() + lifetime

    async def add(self, key, value, lifetime):
        if absent := await self.get(key) is None:
            await self.set(key, value, lifetime)
        return absent

    async def click(self, click):
        self.clicks.append(click)
        await self.may_answer.wait()
        if click.event_id not in self.verdicts:
            reason = self._refusal_reason(click.account.lower())
            self.verdicts[click.event_id] = Verdict(applied=not reason, reason=reason)
            self.decided += [] if reason else [(click.account, click.decision)]
        return self.verdicts[click.event_id]

    def _refusal_reason(self, account):
        if len(self.decided) == self.required:
            return "no_open_request"
        if (account, "approve") in self.decided:
            return "already_approved"
        return None if account in ("alice", "bob") else "not_entitled"


class ChannelHarness(AsyncExitStack):
    """Connects a real `channel` to a fake platform (`chat`) and a `FakeHost` (`host`)."""

    async def start(self, stand_in, **settings):
        self.chat = await self.enter_async_context(stand_in())
        self.host = FakeHost()
        self.push_async_callback(self.host.http_client.close)
        self.section = self.chat.settings() | {"language": "en"} | settings
        self.channel, self.chat.callback_url = await self.replica()
        if self.channel.listens:
            self.listening = self.listen_as_leader(self.channel)
            await self.chat.connected()
        if self.channel.only_leader_sends:
            await until(lambda: self.channel._connection)
        return self

    async def replica(self, **settings):
        """Opens another instance of the channel, and returns it with its callback URL."""
        channel = open_channel(read_settings(self.section | settings), self.host)
        app = web.Application()
        app.router.add_route("*", "/callback", channel.callback)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.push_async_callback(runner.cleanup)
        self.push_async_callback(channel.close)
        return channel, f"http://127.0.0.1:{runner.addresses[0][1]}/callback"

    def listen_as_leader(self, channel):
        """Runs `channel.listen()` as the leader replica does. Fails at exit if it ended early."""

        async def stop():
            assert listening.cancelled() or not listening.done(), listening.exception()
            listening.cancel()
            await asyncio.wait([listening])

        listening = asyncio.create_task(channel.listen())
        self.push_async_callback(stop)
        return listening

    async def show(self, card=None):
        """Sends a card, and returns the copy that Alice sees."""
        self.receipt = await self.channel.send(card or refund())
        return self.chat.card_for("alice") or self.chat.card_for(self.chat.group)

    async def told(self, account, text):
        """Waits until the account has been shown a message that contains `text`."""
        await until(lambda: any(text in line for line in self.chat.told[account]), timeout=10)
