"""Fakes a customer's own bot, which receives cards and sends clicks as Standard Webhooks."""

import json
from base64 import b64encode
from datetime import UTC, datetime

from aiohttp import web
from standardwebhooks import Webhook

from support.chat.base import StandIn

STATUSES = {"rate_limit": 429, "refusal": 410}


def secret_of(word):
    """Returns a valid Standard Webhooks secret that is derived from `word`."""
    return "whsec_" + b64encode(word.encode().ljust(32)).decode()


class Bot(StandIn):
    """Verifies each webhook sent to `/hooks` or below, stores it in `received`, and shows cards."""

    secret = secret_of("the bot's")

    def __init__(self, *args):
        super().__init__(*args)
        self.received = {}  # By webhook-id.

    def settings(self):
        endpoint = {"url": f"{self.url}/hooks?key=secret-key", "secret": self.secret}
        return {"kind": "webhook", "endpoints": {self.tenant: endpoint}}

    def _routes(self):
        return [web.post("/hooks{rest:.*}", self._receive), web.post("/moved", self._moved)]

    async def _moved(self, request):
        raise web.HTTPTemporaryRedirect("/hooks")

    async def _receive(self, request):
        message = Webhook(self.secret).verify(await request.read(), dict(request.headers))
        message_id = request.headers["webhook-id"]
        assert "." not in message_id
        if fault := self._fault_for(self.group):
            return web.Response(status=STATUSES[fault])
        if message_id not in self.received:
            self.received[message_id], data = message, message.get("data")
            if message.get("type") == "request.opened":
                self._show(self.group, data["card_id"], data["face"], data["face"]["buttons"])
            elif message.get("type") == "request.updated":
                self._card(data["card_id"]).content = data["face"]
            elif message.get("type") == "request.closed":
                card = self._card(data["card_id"])
                card.content, card.closed = data["face"] | {"status": data["status"]}, True
        return web.Response(status=204)

    async def _deliver(self, event, url):
        click = {"card_id": event.card.id, "account": event.account, "decision": event.decision}
        body = json.dumps({"tenant": self.tenant, **click})
        signer = Webhook(secret_of("other") if event.forged else self.secret)
        headers = {
            "webhook-id": event.id,
            "webhook-timestamp": str(event.at),
            "webhook-signature": signer.sign(event.id, datetime.fromtimestamp(event.at, UTC), body),
        }
        status, reply = await self._post(url, body, headers=headers)
        if status in (200, 503):
            self.told[event.account].append(json.loads(reply)["text"])
        return status
