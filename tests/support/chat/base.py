"""Holds what the fake chat platforms share: cards, clicks, injected faults and WebSockets."""

import asyncio
import json
import secrets
import time
from collections import defaultdict
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from support.waiting import until


def strings(value):
    """Yields every string value within a JSON value."""
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from strings(child)
    elif isinstance(value, str):
        yield value


def nodes(value):
    """Yields every object within a JSON value."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from nodes(child)


@dataclass
class ShownCard:
    """A card as it appears in one chat. `to` is the account or the group."""

    to: str
    id: str
    content: dict
    # The labels by decision. Updates leave these alone, since a stale button can still be clicked.
    buttons: dict
    closed: bool = False

    @property
    def text(self):
        return "\n".join(strings(self.content))


@dataclass
class Event:
    """One click, which can be delivered any number of times.

    `forged` gives the click a wrong signature, and `age` backdates it by that many seconds.
    """

    card: ShownCard
    account: str
    decision: str
    forged: bool = False
    age: int = 0
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    made: float = field(default_factory=time.time)

    @property
    def at(self):
        return int(self.made) - self.age


class StandIn:
    """The base of the fake platforms.

    Subclasses assert the platform's documented limits in their handlers. A failed assertion is
    raised again when the context exits, which fails the test.
    """

    group = "GROUP1"
    over_socket = False  # True if clicks arrive over a WebSocket instead of a callback URL.
    answer_within = 3  # The platform waits this many seconds for the answer to a click.

    def __init__(self, tenant="acme"):
        self.tenant = tenant
        self.callback_url = None
        self.cards = []
        self.notices = defaultdict(list)  # Plain messages, by chat.
        self.told = defaultdict(list)  # By account, all text shown other than cards.
        self.unreachable = set()  # The platform refuses messages to these chats.
        self.tokens = []
        self.logins = 0
        self.sockets = []
        self.connections = 0
        self._faults, self._errors, self._tickets, self._answers = [], [], set(), {}

    def settings(self):
        """Returns the entry of `channels` that points Handrail at this fake."""
        raise NotImplementedError

    def card_for(self, account):
        """Returns the latest card that was sent to an account or a group, or None."""
        return next((card for card in self.cards[::-1] if card.to == account), None)

    def seen_in(self, card):
        """Returns the card's current text, followed by the plain messages in its chat."""
        return "\n".join([card.text, *self.notices[card.to]])

    def inject(self, fault, times=1, to=None):
        """Fails the next `times` sends or updates with "outage", "rate_limit" or "refusal"."""
        self._faults += [(fault, to)] * times

    def revoke_tokens(self):
        self.tokens.clear()

    async def click(self, card, account, decision, url=None, **flaws):
        """Delivers a new click, and returns its `Event`. `flaws` may set `forged` or `age`."""
        event = Event(card, account, decision, **flaws)
        await self.deliver(event, url)
        return event

    async def deliver(self, event, url=None):
        """Sends a click to Handrail, and returns the HTTP status. Fails if the answer is late."""
        if self.over_socket:
            await self.connected()
        async with asyncio.timeout(self.answer_within):
            return await self._deliver(event, url or self.callback_url)

    async def connected(self):
        await until(lambda: self.sockets)

    async def hang_up(self):
        """Closes every WebSocket from the platform's side."""
        sockets, self.sockets = self.sockets, []
        for socket in sockets:
            await socket.close()

    async def __aenter__(self):
        app = web.Application(middlewares=[self._record_errors], client_max_size=1 << 22)
        app.add_routes([*self._routes(), web.get("/socket", self._socket)])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.socket_url = f"ws{self.url[4:]}/socket"
        self._client = aiohttp.ClientSession()
        return self

    async def __aexit__(self, *_):
        await self._client.close()
        await self._runner.cleanup()
        if self._errors:
            raise self._errors[0]

    @web.middleware
    async def _record_errors(self, request, handler):
        try:
            return await handler(request)
        except (web.HTTPException, ConnectionError):
            raise
        except Exception as error:
            self._errors.append(error)
            raise

    def _fault_for(self, to):
        """Consumes and returns the next fault for this chat, if any. An HTTP outage raises."""
        for fault in self._faults:
            if fault[1] in (None, to):
                self._faults.remove(fault)
                if fault[0] == "outage" and not self.over_socket:
                    raise web.HTTPBadGateway
                return fault[0]
        return "refusal" if to in self.unreachable else None

    def _show(self, to, card_id, content, buttons):
        self.cards.append(card := ShownCard(to, card_id, content, buttons))
        return card

    def _card(self, card_id):
        return next((card for card in self.cards if card.id == card_id), None)

    def _notice(self, chat, text):
        self.notices[chat].append(text)
        self.told[chat].append(text)

    def _new_token(self):
        self.tokens.append(token := f"secret-token-{secrets.token_hex(8)}")
        return token

    def _new_ticket(self):
        self._tickets.add(ticket := f"secret-ticket+{secrets.token_hex(8)}")
        return ticket

    async def _post(self, url, body, **options):
        async with self._client.post(url, data=body, **options) as response:
            return response.status, await response.read()

    async def _socket(self, request):
        await (socket := web.WebSocketResponse()).prepare(request)
        self._on_connect(socket, request)
        try:
            async for message in socket:
                await self._on_frame(socket, json.loads(message.data))
        finally:
            self.sockets = [other for other in self.sockets if other is not socket]
        return socket

    def _on_connect(self, socket, request):
        self._tickets.remove(request.query["ticket"])
        self.sockets.append(socket)
        self.connections += 1

    async def _push(self, frame, key):
        """Sends a frame, and returns the answer that `_on_frame` stores under `key`."""
        self._answers.pop(key, None)
        await self.sockets[-1].send_json(frame)
        await until(lambda: key in self._answers)
        return self._answers[key]
