"""Any other bot: cards go to it as signed webhooks, and it signs the clicks that it reports."""

import standardwebhooks
from aiohttp import web

from handrail.channels.api import json_or_none
from handrail.channels.callbacks import body_of, turn_away
from handrail.channels.card_content import CardContent, SizeLimits
from handrail.channels.chat import Address, Chat, Copy, Press
from handrail.channels.interface import Card, Closing, Undeliverable
from handrail.channels.signed import send_webhook
from handrail.config import channels
from handrail.util.hashing import digest
from handrail.util.json import JsonObject, encode
from handrail.util.time import to_datetime

_UNSETTLED = ("pending", "unconfirmed")


class Webhook(Chat[channels.WebhookSettings]):
    room = SizeLimits(title=200, subtitle=400, arguments=4000, text=4000, button=75)

    def group_of(self, tenant: str) -> str:
        return tenant  # One message serves all approvers.

    async def post(self, to: Address, card: Card, face: CardContent) -> None:
        await self._announce("request.opened", card, {"face": face})

    async def amend(self, copy: Copy, card: Card, face: CardContent, closing: Closing) -> None:
        ending = {"closing": closing.model_dump(), "status": self.status(closing)}
        await self._announce("request.closed", card, {"face": face, **ending})

    async def recount(self, copy: Copy, card: Card, face: CardContent) -> None:
        await self._announce("request.updated", card, {"face": face}, *card.request.approved_by)

    async def callback(self, request: web.Request) -> web.Response:
        body = await body_of(request)
        message = json_or_none(body)
        tenant = str(message.get("tenant")) if isinstance(message, dict) else ""
        if not (endpoint := self.settings.endpoints.get(tenant)):
            return turn_away(self.host, "it names no tenant that has an endpoint")
        try:
            verifier = standardwebhooks.Webhook(endpoint.secret)
            verifier.verify(body, dict(request.headers), json_parse=False)
        except (standardwebhooks.WebhookVerificationError, ValueError):
            return turn_away(self.host, "its signature or timestamp is wrong")
        match message:
            case {"card_id": str(card_id), "account": str(account), "decision": str(decision)}:
                event_id = request.headers["webhook-id"]
                press = Press(card_id, account, decision, event_id, tenant=tenant)
                outcome = await self.answer(press)
                answer = outcome.verdict.model_dump() | {"text": outcome.text}
                if outcome.verdict.reason in _UNSETTLED:
                    return web.json_response(answer, status=503, headers={"Retry-After": "1"})
                return web.json_response(answer)
        return web.Response(status=422, text="a click needs card_id, account and decision as text")

    async def _announce(self, kind: str, card: Card, more: JsonObject, *edition: str) -> None:
        if not (endpoint := self.settings.endpoints.get(card.tenant)):
            raise Undeliverable(f"the channel {self.host.name} has no endpoint for {card.tenant}")
        data = {"card_id": card.id, **card.model_dump(mode="json"), **more}
        body = encode({"type": kind, "timestamp": to_datetime(self.host.now()), "data": data})
        only = channels.Webhooks(endpoint.secret, [endpoint.url])
        message_id = digest(card.id, kind, *edition)
        await send_webhook(self.host.http_client, only, endpoint.url, message_id, body)
