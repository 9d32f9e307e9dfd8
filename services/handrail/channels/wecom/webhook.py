"""Implements the channel for a WeCom group's webhook.

Such a webhook cannot show buttons or edit a message. So a card only links to the request's page,
and each update is a new message.
"""

from yarl import URL

from handrail.channels.api import call_api
from handrail.channels.card_content import CardContent
from handrail.channels.chat import Chat, ChatAddress, PostedCard
from handrail.channels.interface import Card, Closing, Undeliverable
from handrail.channels.wecom import common
from handrail.config import channels
from handrail.util.json import JsonObject


class WeComWebhook(Chat[channels.WeComWebhookSettings]):
    size_limits = common.ROBOT_LIMITS

    def group_of(self, tenant: str) -> str:
        # The tenant's name stands in for the group's secret key, because receipts store this value.
        return tenant

    async def post(self, to: ChatAddress, card: Card, content: CardContent) -> None:
        await self._send_message(
            card.tenant, "template_card", common.template_card(content, self.phrases)
        )

    async def show_closing(
        self, copy: PostedCard, card: Card, content: CardContent, closing: Closing
    ) -> None:
        text = common.escape_markup(f"{self.closing_status(closing)}\n{content.subject}")
        await self._send_message(card.tenant, "text", {"content": text})

    async def show_progress(self, copy: PostedCard, card: Card, content: CardContent) -> None:
        text = common.escape_markup(common.vote_count_text(card, content, self.phrases))
        await self._send_message(card.tenant, "text", {"content": text})

    async def _send_message(self, tenant: str, kind: str, payload: JsonObject) -> None:
        if not (key := self.settings.keys.get(tenant)):
            raise Undeliverable(f"the channel {self.host.name} has no key for the tenant {tenant}")
        url = (URL(self.settings.base_url) / "webhook/send").with_query(key=key)
        status, answer = await call_api(self.host, "POST", url, {"msgtype": kind, kind: payload})
        common.checked(answer, status)
