"""Connects any other bot: cards go out as signed webhooks, and the bot reports signed clicks."""

import standardwebhooks
from aiohttp import web

from handrail.channels.api import json_or_none
from handrail.channels.callbacks import read_body, refuse_callback
from handrail.channels.card_content import CardContent, SizeLimits
from handrail.channels.chat import ButtonPress, Chat, ChatAddress, PostedCard
from handrail.channels.interface import Card, Closing, Undeliverable
from handrail.channels.signed import send_webhook
from handrail.config import channels
from handrail.util.hashing import digest
from handrail.util.json import JsonObject, encode
from handrail.util.time import to_datetime

# If a click's outcome has one of these reasons, the bot gets a 503, so that it reports it again.
_REASONS_WITHOUT_VERDICT = ("pending", "unconfirmed")


class Webhook(Chat[channels.WebhookSettings]):
    size_limits = SizeLimits(title=200, subtitle=400, arguments=4000, text=4000, button=75)

    def group_of(self, tenant: str) -> str:
        return tenant  # The bot gets one webhook for all of the tenant's approvers.

    async def post(self, to: ChatAddress, card: Card, content: CardContent) -> None:
        await self._send_event("request.opened", card, {"face": content})

    async def show_closing(
        self, copy: PostedCard, card: Card, content: CardContent, closing: Closing
    ) -> None:
        ending = {"closing": closing.model_dump(), "status": self.closing_status(closing)}
        await self._send_event("request.closed", card, {"face": content, **ending})

    async def show_progress(self, copy: PostedCard, card: Card, content: CardContent) -> None:
        await self._send_event(
            "request.updated", card, {"face": content}, *card.request.approved_by
        )

    async def callback(self, request: web.Request) -> web.Response:
        body = await read_body(request)
        message = json_or_none(body)
        tenant = str(message.get("tenant")) if isinstance(message, dict) else ""
        if not (endpoint := self.settings.endpoints.get(tenant)):
            return refuse_callback(self.host, "it names no tenant that has an endpoint")
        try:
            verifier = standardwebhooks.Webhook(endpoint.secret)
            verifier.verify(body, dict(request.headers), json_parse=False)
        except (standardwebhooks.WebhookVerificationError, ValueError):
            return refuse_callback(self.host, "its signature or timestamp is wrong")
        match message:
            case {"card_id": str(card_id), "account": str(account), "decision": str(decision)}:
                event_id = request.headers["webhook-id"]
                press = ButtonPress(card_id, account, decision, event_id, tenant=tenant)
                outcome = await self.handle_click(press)
                answer = outcome.verdict.model_dump() | {"text": outcome.text}
                if outcome.verdict.reason in _REASONS_WITHOUT_VERDICT:
                    return web.json_response(answer, status=503, headers={"Retry-After": "1"})
                return web.json_response(answer)
        return web.Response(status=422, text="a click needs card_id, account and decision as text")

    async def _send_event(
        self, kind: str, card: Card, extra_data: JsonObject, *id_parts: str
    ) -> None:
        """Posts one event about the card to the tenant's endpoint.

        `id_parts` go into the message id, to distinguish several events of one kind for a card.
        """
        if not (endpoint := self.settings.endpoints.get(card.tenant)):
            raise Undeliverable(f"the channel {self.host.name} has no endpoint for {card.tenant}")
        data = {"card_id": card.id, **card.model_dump(mode="json"), **extra_data}
        body = encode({"type": kind, "timestamp": to_datetime(self.host.now()), "data": data})
        allowed = channels.Webhooks(endpoint.secret, [endpoint.url])
        message_id = digest(card.id, kind, *id_parts)
        await send_webhook(self.host.http_client, allowed, endpoint.url, message_id, body)
