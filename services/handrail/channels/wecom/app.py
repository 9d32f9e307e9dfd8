"""Implements the WeCom self-built app channel: a card to each approver, clicks by callback."""

import re
from contextlib import suppress

from aiohttp import web
from yarl import URL

from handrail.channels.api import TokenCache, call_api, is_recent
from handrail.channels.callbacks import read_body, refuse_callback
from handrail.channels.card_content import CardContent
from handrail.channels.chat import ButtonPress, Chat, ChatAddress, PostedCard
from handrail.channels.interface import Card, Closing, Host, Undeliverable
from handrail.channels.wecom import common
from handrail.channels.wecom.crypto import CallbackCipher, from_xml
from handrail.config import channels
from handrail.util.hashing import digest
from handrail.util.json import Json, JsonObject

_USER_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_@.-]{0,63}")
_RESPONSE_CODE_LIFETIME_MS = 72 * 3_600_000


class WeComApp(Chat[channels.WeComAppSettings]):
    size_limits = common.APP_LIMITS

    def __init__(self, settings: channels.WeComAppSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._api = URL(settings.base_url)
        self._cipher = CallbackCipher(settings.token, settings.encoding_aes_key, settings.corp_id)
        self._tokens = TokenCache(host, (settings.corp_id, settings.secret), self._fetch_token)

    async def post(self, to: ChatAddress, card: Card, content: CardContent) -> Json:
        if not _USER_ID.fullmatch(to.id):  # `@all` or `a|b` would reach several people.
            raise Undeliverable(f"{to.id!r} is not a WeCom user id")
        payload = common.template_card(content, self.phrases, common.new_task_id(card))
        await common.take_rate_slot(self.host, to.id)
        return (await self._send_message(to.id, "template_card", payload)).get("response_code")

    async def show_closing(
        self, copy: PostedCard, card: Card, content: CardContent, closing: Closing
    ) -> None:
        status = self.closing_status(closing)
        user = copy.to.id
        # Updating a card takes a response code, which can be used once, within 72 hours. WeCom
        # gave one when the card was sent (`copy.ref`), and another with the user's last click.
        code_from_click = await self.host.store.get(_response_code_key(card.id, user))
        for code in filter(None, (copy.ref, code_from_click)):
            change = {"response_code": code, "atall": 1, "button": {"replace_name": status}}
            with suppress(Undeliverable):
                await self._call("message/update_template_card", change)
                return
        await common.take_rate_slot(self.host, user)
        await self._send_text(user, f"{status}\n{content.subject}")

    async def show_progress(self, copy: PostedCard, card: Card, content: CardContent) -> None:
        await common.take_rate_slot(self.host, copy.to.id)
        await self._send_text(copy.to.id, common.vote_count_text(card, content, self.phrases))

    async def notify_clicker(self, press: ButtonPress, text: str) -> None:
        await self._send_text(press.account, text)

    async def record_click(self, press: ButtonPress) -> None:
        """Stores the click's response code, with which `show_closing` can update the card."""
        key = _response_code_key(press.card_id, press.account)
        await self.host.store.set(key, press.context or "", _RESPONSE_CODE_LIFETIME_MS)

    async def callback(self, request: web.Request) -> web.Response:
        try:
            if request.method == "GET":
                return self._verify_url(request)
            event = await self._read_event(request)
        except ValueError as error:
            return refuse_callback(self.host, str(error))
        match event:
            case {
                "Event": "template_card_event",
                "FromUserName": user,
                "TaskId": task_id,
                "EventKey": key,
            }:
                event_id = digest(user, event.get("CreateTime"), task_id, key)
                card_id = common.card_id_in(task_id)
                return await self._on_click(
                    ButtonPress(card_id, user, key, event_id, event.get("ResponseCode"))
                )
        return web.Response()

    def _verify_url(self, request: web.Request) -> web.Response:
        """Answers WeCom's check of the callback URL, by decrypting `echostr`."""
        echo = self._cipher.decrypt(request.query, request.query.get("echostr", ""))
        # Without this check, anyone who had captured an event could have it decrypted here.
        if echo.startswith(b"<"):
            raise ValueError("echostr holds an event, and not a challenge")
        return web.Response(body=echo, content_type="text/plain")

    async def _read_event(self, request: web.Request) -> dict[str, str]:
        """Returns a callback's decrypted fields. Raises ValueError if it cannot be trusted."""
        ciphertext = from_xml(await read_body(request)).get("Encrypt", "")
        event = from_xml(self._cipher.decrypt(request.query, ciphertext))
        if not is_recent(self.host, request.query.get("timestamp")):
            raise ValueError("its timestamp is over five minutes off")
        if event.get("AgentID") not in (None, str(self.settings.agent_id)):
            raise ValueError("it is for another agent_id")
        return event

    async def _on_click(self, press: ButtonPress) -> web.Response:
        outcome = await self.handle_click(press)
        if not outcome.clicker_is_done:
            # Send a separate message, because `update_button` would disable buttons still needed.
            self.notify_in_background(press, outcome)
            return web.Response()
        now = self.host.now() // 1000
        reply = {
            "ToUserName": press.account,
            "FromUserName": self.settings.corp_id,
            "CreateTime": now,
            "MsgType": "update_button",
            "Button": {"ReplaceName": outcome.text},
        }
        return web.Response(text=self._cipher.reply(reply, now), content_type="application/xml")

    async def _send_text(self, user: str, text: str) -> None:
        await self._send_message(user, "text", {"content": common.escape_markup(text)})

    async def _send_message(self, user: str, kind: str, payload: JsonObject) -> JsonObject:
        answer = await self._call("message/send", {"touser": user, "msgtype": kind, kind: payload})
        if answer.get("invaliduser") or answer.get("unlicenseduser"):
            raise Undeliverable(f"{user} is unknown, unlicensed or outside the app's visible range")
        return answer

    async def _call(self, path: str, body: JsonObject) -> JsonObject:
        async def attempt(token: str) -> JsonObject:
            url = (self._api / path).with_query(access_token=token)
            payload = {"agentid": self.settings.agent_id, **body}
            status, answer = await call_api(self.host, "POST", url, payload)
            return common.checked(answer, status)

        return await self._tokens.use(attempt)

    async def _fetch_token(self) -> tuple[Json, Json]:
        query = {"corpid": self.settings.corp_id, "corpsecret": self.settings.secret}
        status, answer = await call_api(
            self.host, "GET", (self._api / "gettoken").with_query(query)
        )
        common.checked(answer, status)
        return answer.get("access_token"), answer.get("expires_in")


def _response_code_key(card_id: str, user: str) -> str:
    return f"code:{digest(card_id, user.lower())}"
