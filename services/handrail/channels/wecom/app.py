"""A WeCom self-built app: button cards to each approver, and clicks by callback."""

import re
from contextlib import suppress

from aiohttp import web
from yarl import URL

from handrail.channels.api import Tokens, call, is_recent
from handrail.channels.callbacks import body_of, turn_away
from handrail.channels.card_content import CardContent
from handrail.channels.chat import Address, Chat, Copy, Press
from handrail.channels.interface import Card, Closing, Host, Undeliverable
from handrail.channels.wecom import common
from handrail.channels.wecom.crypto import CallbackCipher, from_xml
from handrail.config import channels
from handrail.util.hashing import digest
from handrail.util.json import Json, JsonObject

_USER_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_@.-]{0,63}")
_CODE_LIFETIME = 72 * 3_600_000


class WeComApp(Chat[channels.WeComAppSettings]):
    room = common.APP_ROOM

    def __init__(self, settings: channels.WeComAppSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._api = URL(settings.base_url)
        self._seal = CallbackCipher(settings.token, settings.encoding_aes_key, settings.corp_id)
        self._tokens = Tokens(host, (settings.corp_id, settings.secret), self._fetch_token)

    async def post(self, to: Address, card: Card, face: CardContent) -> Json:
        if not _USER_ID.fullmatch(to.id):  # `@all` and `a|b` would reach others.
            raise Undeliverable(f"{to.id!r} is not a WeCom user id")
        content = common.template_card(face, self.phrases, common.new_task_id(card))
        await common.pace(self.host, to.id)
        return (await self._message(to.id, "template_card", content)).get("response_code")

    async def amend(self, copy: Copy, card: Card, face: CardContent, closing: Closing) -> None:
        status, user = self.status(closing), copy.to.id
        # A code works once, for 72 hours. The user's last click brought a newer one.
        for code in filter(None, (copy.ref, await self.host.store.get(_code_key(card.id, user)))):
            change = {"response_code": code, "atall": 1, "button": {"replace_name": status}}
            with suppress(Undeliverable):
                await self._call("message/update_template_card", change)
                return
        await common.pace(self.host, user)
        await self._text(user, f"{status}\n{face.subject}")

    async def recount(self, copy: Copy, card: Card, face: CardContent) -> None:
        await common.pace(self.host, copy.to.id)
        await self._text(copy.to.id, common.usage_stats(card, face, self.phrases))

    async def tell(self, press: Press, text: str) -> None:
        await self._text(press.account, text)

    async def note(self, press: Press) -> None:
        key = _code_key(press.card_id, press.account)
        await self.host.store.set(key, press.context or "", _CODE_LIFETIME)

    async def callback(self, request: web.Request) -> web.Response:
        try:
            if request.method == "GET":
                return self._prove_url(request)
            event = await self._read_event(request)
        except ValueError as error:
            return turn_away(self.host, str(error))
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
                    Press(card_id, user, key, event_id, event.get("ResponseCode"))
                )
        return web.Response()

    def _prove_url(self, request: web.Request) -> web.Response:
        echo = self._seal.open(request.query, request.query.get("echostr", ""))
        if echo.startswith(b"<"):  # Or whoever had seen an event could have it decrypted here.
            raise ValueError("an event was offered as echostr")
        return web.Response(body=echo, content_type="text/plain")

    async def _read_event(self, request: web.Request) -> dict[str, str]:
        sealed = from_xml(await body_of(request)).get("Encrypt", "")
        event = from_xml(self._seal.open(request.query, sealed))
        if not is_recent(self.host, request.query.get("timestamp")):
            raise ValueError("its timestamp is over five minutes off")
        if event.get("AgentID") not in (None, str(self.settings.agent_id)):
            raise ValueError("it is for another agent_id")
        return event

    async def _on_click(self, press: Press) -> web.Response:
        outcome = await self.answer(press)
        if not outcome.spent:  # The reply below would disable buttons that are still needed.
            self.write_back(press, outcome)
            return web.Response()
        now = self.host.now() // 1000
        reply = {
            "ToUserName": press.account,
            "FromUserName": self.settings.corp_id,
            "CreateTime": now,
            "MsgType": "update_button",
            "Button": {"ReplaceName": outcome.text},
        }
        return web.Response(text=self._seal.reply(reply, now), content_type="application/xml")

    async def _text(self, user: str, text: str) -> None:
        await self._message(user, "text", {"content": common.inert(text)})

    async def _message(self, user: str, kind: str, content: JsonObject) -> JsonObject:
        answer = await self._call("message/send", {"touser": user, "msgtype": kind, kind: content})
        if answer.get("invaliduser") or answer.get("unlicenseduser"):
            raise Undeliverable(f"{user} is unknown, unlicensed or outside the app's visible range")
        return answer

    async def _call(self, path: str, body: JsonObject) -> JsonObject:
        async def attempt(token: str) -> JsonObject:
            url = (self._api / path).with_query(access_token=token)
            content = {"agentid": self.settings.agent_id, **body}
            status, answer = await call(self.host, "POST", url, content)
            return common.checked(answer, status)

        return await self._tokens.use(attempt)

    async def _fetch_token(self) -> tuple[Json, Json]:
        query = {"corpid": self.settings.corp_id, "corpsecret": self.settings.secret}
        status, answer = await call(self.host, "GET", (self._api / "gettoken").with_query(query))
        common.checked(answer, status)
        return answer.get("access_token"), answer.get("expires_in")


def _code_key(card_id: str, user: str) -> str:
    return f"code:{digest(card_id, user.lower())}"
