"""A WeCom group's webhook. It has no buttons and cannot edit, so it announces and links."""

from yarl import URL

from handrail.channels.api import call
from handrail.channels.card_content import CardContent
from handrail.channels.chat import Address, Chat, Copy
from handrail.channels.interface import Card, Closing, Undeliverable
from handrail.channels.wecom import common
from handrail.config import channels
from handrail.util.json import JsonObject


class WeComWebhook(Chat[channels.WeComWebhookSettings]):
    room = common.ROBOT_ROOM

    def group_of(self, tenant: str) -> str:
        return tenant  # Not the key, which would end up in receipts.

    async def post(self, to: Address, card: Card, face: CardContent) -> None:
        await self._message(card.tenant, "template_card", common.template_card(face, self.phrases))

    async def amend(self, copy: Copy, card: Card, face: CardContent, closing: Closing) -> None:
        text = common.inert(f"{self.status(closing)}\n{face.subject}")
        await self._message(card.tenant, "text", {"content": text})

    async def recount(self, copy: Copy, card: Card, face: CardContent) -> None:
        text = common.inert(common.usage_stats(card, face, self.phrases))
        await self._message(card.tenant, "text", {"content": text})

    async def _message(self, tenant: str, kind: str, content: JsonObject) -> None:
        if not (key := self.settings.keys.get(tenant)):
            raise Undeliverable(f"the channel {self.host.name} has no key for the tenant {tenant}")
        url = (URL(self.settings.base_url) / "webhook/send").with_query(key=key)
        status, answer = await call(self.host, "POST", url, {"msgtype": kind, kind: content})
        common.checked(answer, status)
