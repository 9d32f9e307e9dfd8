"""Implements the Slack channel, which receives clicks by HTTP callback or over Socket Mode."""

import hmac
from urllib.parse import parse_qs

from aiohttp import web
from yarl import URL

from handrail.channels import sockets
from handrail.channels.api import call_api, is_recent, json_or_none
from handrail.channels.callbacks import read_body, refuse_callback, secret_matches, to_bytes
from handrail.channels.card_content import CardContent, SizeLimits
from handrail.channels.chat import ButtonPress, Chat, ChatAddress, PostedCard
from handrail.channels.interface import Card, Closing, Host, TryLater, Undeliverable
from handrail.config import channels
from handrail.util.hashing import digest
from handrail.util.json import Json, JsonObject

_BUTTON_STYLES = {"approve": {"style": "primary"}, "reject": {"style": "danger"}}
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_TRANSIENT_ERRORS = (
    "ratelimited",
    "rate_limited",
    "internal_error",
    "fatal_error",
    "service_unavailable",
    "request_timeout",
)


def _escaped_size(text: str) -> int:
    """Returns the largest size that Slack may count: in UTF-16, with `&<>` as HTML entities."""
    return len(text.translate(_ESCAPES).encode("utf-16-le")) // 2


class Slack(Chat[channels.SlackSettings]):
    size_limits = SizeLimits(
        title=150, subtitle=300, arguments=3000, text=3000, button=75, size=_escaped_size
    )

    def __init__(self, settings: channels.SlackSettings, host: Host) -> None:
        super().__init__(settings, host)
        self.listens = settings.app_token is not None

    async def post(self, to: ChatAddress, card: Card, content: CardContent) -> Json:
        message = self._with_buttons(card, content)
        answer = await self._call("chat.postMessage", {"channel": to.id, **message})
        return {"channel": answer.get("channel"), "ts": answer.get("ts")}

    async def show_closing(
        self, copy: PostedCard, card: Card, content: CardContent, closing: Closing
    ) -> None:
        status = self.closing_status(closing)
        blocks = [*self._blocks(content, []), _section(status)]
        await self._call("chat.update", copy.ref | _message(status, blocks))

    async def show_progress(self, copy: PostedCard, card: Card, content: CardContent) -> None:
        await self._call("chat.update", copy.ref | self._with_buttons(card, content))

    async def notify_clicker(self, press: ButtonPress, text: str) -> None:
        to = {"channel": press.context, "user": press.account}
        await self._call("chat.postEphemeral", to | _message(text, [_section(text)]))

    async def callback(self, request: web.Request) -> web.Response:
        if (secret := self.settings.signing_secret) is None:
            return await super().callback(request)
        body = await read_body(request)
        timestamp = request.headers.get("X-Slack-Request-Timestamp", "")
        signature = hmac.digest(
            secret.encode(), b"v0:%b:%b" % (to_bytes(timestamp), body), "sha256"
        )
        if not secret_matches(request.headers.get("X-Slack-Signature"), f"v0={signature.hex()}"):
            return refuse_callback(self.host, "the signature does not match signing_secret")
        if not is_recent(self.host, timestamp):
            return refuse_callback(self.host, "its timestamp is over five minutes off")
        for payload in parse_qs(body.decode(errors="replace")).get("payload", ())[:1]:
            await self._on_payload(json_or_none(payload))
        return web.Response()

    async def listen(self) -> None:
        async def get_url() -> str:
            answer = await self._call("apps.connections.open", {}, self.settings.app_token)
            return str(answer.get("url"))

        await sockets.stay_connected(self.host.name, get_url, self._serve)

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
                "actions": [
                    {"action_id": str(decision), "value": str(card_id), "action_ts": clicked_at}
                ],
            }:
                press = ButtonPress(
                    card_id, user, decision, digest(user, clicked_at, card_id, decision), chat
                )
                self.notify_in_background(press, await self.handle_click(press))

    def _with_buttons(self, card: Card, content: CardContent) -> JsonObject:
        buttons = [
            _button(decision, label, value=card.id, **_BUTTON_STYLES.get(decision, {}))
            for decision, label in content.buttons.items()
        ]
        return _message(content.subject, self._blocks(content, buttons))

    def _blocks(self, content: CardContent, buttons: list[JsonObject]) -> list[JsonObject]:
        if content.link:
            buttons = [*buttons, _button("open", self.phrases.open_link, url=content.link)]
        blocks: list[JsonObject] = [
            {"type": "header", "text": _plain(content.title)},
            {"type": "context", "elements": [_plain(content.subtitle)]},
        ]
        for part in filter(None, (content.arguments, content.text, content.footer)):
            blocks += [{"type": "divider"}, _section(part)]
        return [*blocks, {"type": "actions", "elements": buttons}] if buttons else blocks

    async def _call(self, method: str, body: JsonObject, token: str | None = None) -> JsonObject:
        headers = {"Authorization": f"Bearer {token or self.settings.bot_token}"}
        _, answer = await call_api(
            self.host, "POST", URL(self.settings.base_url) / method, body, headers
        )
        if not answer.get("ok"):
            error = TryLater if answer.get("error") in _TRANSIENT_ERRORS else Undeliverable
            raise error(f"Slack error {answer.get('error')}")
        return answer


def _message(preview: str, blocks: list[JsonObject]) -> JsonObject:
    """Returns a message's fields, with Slack's formatting and link previews turned off."""
    text = preview.translate(_ESCAPES)
    no_formatting = {"mrkdwn": False, "parse": "none", "unfurl_links": False, "unfurl_media": False}
    return {"text": text, "blocks": blocks, **no_formatting}


def _plain(text: str) -> JsonObject:
    return {"type": "plain_text", "text": text, "emoji": False}


def _section(text: str) -> JsonObject:
    return {"type": "section", "text": _plain(text)}


def _button(action_id: str, label: str, **fields: str) -> JsonObject:
    return {"type": "button", "action_id": action_id, "text": _plain(label), **fields}
