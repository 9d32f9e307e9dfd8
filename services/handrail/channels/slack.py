"""Slack, with clicks by callback or over Socket Mode."""

import hmac
from urllib.parse import parse_qs

from aiohttp import web
from yarl import URL

from handrail.channels import sockets
from handrail.channels.api import call, is_recent, json_or_none
from handrail.channels.callbacks import body_of, matches, raw, turn_away
from handrail.channels.card_content import CardContent, SizeLimits
from handrail.channels.chat import Address, Chat, Copy, Press
from handrail.channels.interface import Card, Closing, Host, TryLater, Undeliverable
from handrail.config import channels
from handrail.util.hashing import digest
from handrail.util.json import Json, JsonObject

_STYLES = {"approve": {"style": "primary"}, "reject": {"style": "danger"}}
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_PASSING = (
    "ratelimited",
    "rate_limited",
    "internal_error",
    "fatal_error",
    "service_unavailable",
    "request_timeout",
)


def _escaped_size(text: str) -> int:
    """The most that Slack can count: it stores `&<>` as entities, and may count UTF-16 units."""
    return len(text.translate(_ESCAPES).encode("utf-16-le")) // 2


class Slack(Chat[channels.SlackSettings]):
    room = SizeLimits(
        title=150, subtitle=300, arguments=3000, text=3000, button=75, size=_escaped_size
    )

    def __init__(self, settings: channels.SlackSettings, host: Host) -> None:
        super().__init__(settings, host)
        self.listens = settings.app_token is not None

    async def post(self, to: Address, card: Card, face: CardContent) -> Json:
        message = self._with_buttons(card, face)
        answer = await self._call("chat.postMessage", {"channel": to.id, **message})
        return {"channel": answer.get("channel"), "ts": answer.get("ts")}

    async def amend(self, copy: Copy, card: Card, face: CardContent, closing: Closing) -> None:
        status = self.status(closing)
        blocks = [*self._blocks(face, []), _section(status)]
        await self._call("chat.update", copy.ref | _message(status, blocks))

    async def recount(self, copy: Copy, card: Card, face: CardContent) -> None:
        await self._call("chat.update", copy.ref | self._with_buttons(card, face))

    async def tell(self, press: Press, text: str) -> None:
        to = {"channel": press.context, "user": press.account}
        await self._call("chat.postEphemeral", to | _message(text, [_section(text)]))

    async def callback(self, request: web.Request) -> web.Response:
        if (secret := self.settings.signing_secret) is None:
            return await super().callback(request)
        body, stamp = await body_of(request), request.headers.get("X-Slack-Request-Timestamp", "")
        signature = hmac.digest(secret.encode(), b"v0:%b:%b" % (raw(stamp), body), "sha256")
        if not matches(request.headers.get("X-Slack-Signature"), f"v0={signature.hex()}"):
            return turn_away(self.host, "the signature does not match signing_secret")
        if not is_recent(self.host, stamp):
            return turn_away(self.host, "its timestamp is over five minutes off")
        for payload in parse_qs(body.decode(errors="replace")).get("payload", ())[:1]:
            await self._on_payload(json_or_none(payload))
        return web.Response()

    async def listen(self) -> None:
        async def locate() -> str:
            answer = await self._call("apps.connections.open", {}, self.settings.app_token)
            return str(answer.get("url"))

        await sockets.stay_connected(self.host.name, locate, self._serve)

    async def _serve(self, socket: sockets.Socket) -> None:
        async for frame in socket:
            match frame:
                case {"type": "disconnect"}:
                    return
                case {"envelope_id": envelope_id}:
                    self.spawn(self._on_payload(frame.get("payload")))
                    await socket.send({"envelope_id": envelope_id})

    async def _on_payload(self, payload: Json) -> None:
        match payload:
            case {
                "type": "block_actions",
                "user": {"id": str(user)},
                "container": {"channel_id": str(chat)},
                "actions": [{"action_id": str(key), "value": str(card_id), "action_ts": at}],
            }:
                press = Press(card_id, user, key, digest(user, at, card_id, key), chat)
                self.write_back(press, await self.answer(press))

    def _with_buttons(self, card: Card, face: CardContent) -> JsonObject:
        buttons = [
            _button(decision, label, value=card.id, **_STYLES.get(decision, {}))
            for decision, label in face.buttons.items()
        ]
        return _message(face.subject, self._blocks(face, buttons))

    def _blocks(self, face: CardContent, buttons: list[JsonObject]) -> list[JsonObject]:
        if face.link:
            buttons = [*buttons, _button("open", self.phrases.open_link, url=face.link)]
        blocks: list[JsonObject] = [
            {"type": "header", "text": _plain(face.title)},
            {"type": "context", "elements": [_plain(face.subtitle)]},
        ]
        for part in filter(None, (face.arguments, face.text, face.footer)):
            blocks += [{"type": "divider"}, _section(part)]
        return [*blocks, {"type": "actions", "elements": buttons}] if buttons else blocks

    async def _call(self, method: str, body: JsonObject, token: str | None = None) -> JsonObject:
        headers = {"Authorization": f"Bearer {token or self.settings.bot_token}"}
        _, answer = await call(
            self.host, "POST", URL(self.settings.base_url) / method, body, headers
        )
        if not answer.get("ok"):
            error = TryLater if answer.get("error") in _PASSING else Undeliverable
            raise error(f"Slack error {answer.get('error')}")
        return answer


def _message(preview: str, blocks: list[JsonObject]) -> JsonObject:
    text = preview.translate(_ESCAPES)
    inert = {"mrkdwn": False, "parse": "none", "unfurl_links": False, "unfurl_media": False}
    return {"text": text, "blocks": blocks, **inert}


def _plain(text: str) -> JsonObject:
    return {"type": "plain_text", "text": text, "emoji": False}


def _section(text: str) -> JsonObject:
    return {"type": "section", "text": _plain(text)}


def _button(action_id: str, label: str, **more: str) -> JsonObject:
    return {"type": "button", "action_id": action_id, "text": _plain(label), **more}
