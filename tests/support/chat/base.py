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
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from strings(child)
    elif isinstance(value, str):
        yield value


def nodes(value):
    """Every object within a JSON value."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from nodes(child)


@dataclass
class Shown:
    """A card in one chat."""

    to: str
    id: str
    content: dict
    buttons: dict  # Labels by decision, as first sent: stale buttons can still be clicked.
    closed: bool = False

    @property
    def text(self):
        return "\n".join(strings(self.content))


@dataclass
class Event:
    """One click, which can be delivered any number of times."""

    card: Shown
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
    """A breach of a documented limit is an assertion, which fails the test at exit."""

    group = "GROUP1"
    over_socket = False
    answer_within = 3

    def __init__(self, tenant="acme"):
        self.tenant = tenant
        self.callback_url = None
        self.cards = []
        self.notices = defaultdict(list)  # Plain messages, by chat.
        self.told = defaultdict(list)  # What each person saw, apart from cards.
        self.unreachable = set()
        self.tokens = []
        self.logins = 0
        self.sockets = []
        self.connections = 0
        self._faults, self._breaches, self._tickets, self._answers = [], [], set(), {}

    def settings(self):
        """This platform's section of `channels`."""
        raise NotImplementedError

    def card_for(self, account):
        return next((card for card in self.cards[::-1] if card.to == account), None)

    def seen_in(self, card):
        """The card as it is now, and the messages in its chat."""
        return "\n".join([card.text, *self.notices[card.to]])

    def inject(self, fault, times=1, to=None):
        """Meet the next sends and updates with `outage`, `rate_limit` or `refusal`."""
        self._faults += [(fault, to)] * times

    def revoke_tokens(self):
        self.tokens.clear()

    async def click(self, card, account, decision, url=None, **flaws):
        event = Event(card, account, decision, **flaws)
        await self.deliver(event, url)
        return event

    async def deliver(self, event, url=None):
        """Returns the HTTP status. Fails if the answer takes longer than the platform waits."""
        if self.over_socket:
            await self.connected()
        async with asyncio.timeout(self.answer_within):
            return await self._deliver(event, url or self.callback_url)

    async def connected(self):
        await until(lambda: self.sockets)

    async def hang_up(self):
        sockets, self.sockets = self.sockets, []
        for socket in sockets:
            await socket.close()

    async def __aenter__(self):
        app = web.Application(middlewares=[self._note_breaches], client_max_size=1 << 22)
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
        if self._breaches:
            raise self._breaches[0]

    @web.middleware
    async def _note_breaches(self, request, handler):
        try:
            return await handler(request)
        except (web.HTTPException, ConnectionError):
            raise
        except Exception as error:
            self._breaches.append(error)
            raise

    def _fault_for(self, to):
        for fault in self._faults:
            if fault[1] in (None, to):
                self._faults.remove(fault)
                if fault[0] == "outage" and not self.over_socket:
                    raise web.HTTPBadGateway
                return fault[0]
        return "refusal" if to in self.unreachable else None

    def _show(self, to, card_id, content, buttons):
        self.cards.append(card := Shown(to, card_id, content, buttons))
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
        """Send a frame, and wait for what `_on_frame` files under `key`."""
        self._answers.pop(key, None)
        await self.sockets[-1].send_json(frame)
        await until(lambda: key in self._answers)
        return self._answers[key]
