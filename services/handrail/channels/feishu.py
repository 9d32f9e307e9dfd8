"""Implements the Feishu and Lark channel, which receives clicks by encrypted HTTP callback."""

import hashlib
from base64 import b64decode

from aiohttp import web
from yarl import URL

from handrail.channels import cbc
from handrail.channels.api import StaleToken, TokenCache, call_api, is_recent, json_or_none
from handrail.channels.callbacks import read_body, refuse_callback, secret_matches, to_bytes
from handrail.channels.card_content import CardContent, SizeLimits
from handrail.channels.chat import ButtonPress, Chat, ChatAddress, PostedCard
from handrail.channels.interface import Card, Closing, Host, TryLater, Undeliverable
from handrail.config import channels
from handrail.util.hashing import digest
from handrail.util.json import Json, JsonObject, as_text, encode

_BUTTON_STYLES = {"approve": "primary", "reject": "danger"}
_STALE_TOKEN_CODE = 99991663
_RATE_LIMIT_CODES = (230020, 99991400)
_PERMANENT_ERRORS = {
    230002: "the bot is not in the group",
    230013: "the account is outside the app's availability",
}


def _sent_size(text: str) -> int:
    """Returns the text's size as JSON inside JSON, which is how a card (30 KB at most) is sent."""
    return len(encode(encode(text).decode()))


class Feishu(Chat[channels.FeishuSettings]):
    size_limits = SizeLimits(
        title=200, subtitle=400, arguments=8000, text=8000, button=100, size=_sent_size
    )

    def __init__(self, settings: channels.FeishuSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._api = URL(settings.base_url)
        self._tokens = TokenCache(host, (settings.app_id, settings.app_secret), self._fetch_token)

    async def post(self, to: ChatAddress, card: Card, content: CardContent) -> Json:
        payload = self._build_card(content, _buttons(card, content))
        answer = await self._send_card(to, payload, digest(card.id, to.id))
        match answer:
            case {"data": {"message_id": str(message_id)}}:
                return message_id
        raise TryLater("Feishu's answer held no message id")

    async def show_closing(
        self, copy: PostedCard, card: Card, content: CardContent, closing: Closing
    ) -> None:
        await self._replace_card(
            copy, self._build_card(content, [_paragraph(self.closing_status(closing))])
        )

    async def show_progress(self, copy: PostedCard, card: Card, content: CardContent) -> None:
        await self._replace_card(copy, self._build_card(content, _buttons(card, content)))

    async def notify_clicker(self, press: ButtonPress, text: str) -> None:
        card = {"schema": "2.0", "body": {"elements": [_paragraph(text)]}}
        await self._send_card(ChatAddress(press.account), card, digest(press.event_id, text))

    async def callback(self, request: web.Request) -> web.Response:
        body = await read_body(request)
        token = self.settings.verification_token
        event = self._decrypt_event(body)
        match event:
            # Feishu signs every callback except this one.
            case {"type": "url_verification", "token": given} if secret_matches(given, token):
                return web.json_response({"challenge": event.get("challenge")})
            case {"header": {"token": given, "create_time": created}} if secret_matches(
                given, token
            ):
                if not self._is_signed(request, body):
                    return refuse_callback(self.host, "the signature does not match encrypt_key")
                if not is_recent(self.host, created, per_second=1_000_000):
                    return refuse_callback(self.host, "its timestamp is over five minutes off")
                return web.json_response(await self._on_event(event))
        return refuse_callback(self.host, "it does not match encrypt_key and verification_token")

    def _decrypt_event(self, body: bytes) -> Json:
        """Returns the decrypted event, or None if the body cannot be decrypted."""
        try:
            ciphertext = json_or_none(body)["encrypt"]
            return json_or_none(decrypt(self.settings.encrypt_key, ciphertext))
        except (TypeError, KeyError, ValueError):
            return None

    def _is_signed(self, request: web.Request, body: bytes) -> bool:
        timestamp, nonce, given = (
            request.headers.get(f"X-Lark-{name}", "")
            for name in ("Request-Timestamp", "Request-Nonce", "Signature")
        )
        signed = to_bytes(timestamp + nonce + self.settings.encrypt_key) + body
        return secret_matches(given, hashlib.sha256(signed).hexdigest())

    async def _on_event(self, event: JsonObject) -> JsonObject:
        match event:
            case {
                "header": {"event_type": "card.action.trigger", "event_id": str(event_id)},
                "event": {
                    "operator": dict(operator),
                    "action": {"value": {"card": str(card_id), "do": str(key)}},
                },
            }:
                account = str(operator.get(self.settings.account_type, ""))
                outcome = await self.handle_click(ButtonPress(card_id, account, key, event_id))
                style = "success" if outcome.verdict.applied else "info"
                return {"toast": {"type": style, "content": outcome.text}}
        return {}

    def _build_card(self, content: CardContent, last_elements: list[JsonObject]) -> JsonObject:
        elements: list[JsonObject] = []
        for part in filter(None, (content.arguments, content.text, content.footer)):
            elements += [_paragraph(part), {"tag": "hr"}]
        elements += last_elements
        if link := content.link:
            elements.append(
                _button(self.phrases.open_link, None, type="open_url", default_url=link)
            )
        return {
            "schema": "2.0",
            "config": {"update_multi": True, "enable_forward": False},
            "header": {"title": _plain(content.title), "subtitle": _plain(content.subtitle)},
            "body": {"elements": elements},
        }

    async def _send_card(self, to: ChatAddress, card: JsonObject, uuid: str) -> JsonObject:
        id_type = "chat_id" if to.group else self.settings.account_type
        url = (self._api / "im/v1/messages").with_query(receive_id_type=id_type)
        body = {"receive_id": to.id, "msg_type": "interactive", "content": as_text(card)}
        return await self._call("POST", url, body | {"uuid": uuid})

    async def _replace_card(self, copy: PostedCard, card: JsonObject) -> None:
        url = self._api / "im/v1/messages" / copy.ref
        await self._call("PATCH", url, {"content": as_text(card)})

    async def _call(self, method: str, url: URL, body: JsonObject) -> JsonObject:
        async def attempt(token: str) -> JsonObject:
            headers = {"Authorization": f"Bearer {token}"}
            return _checked(*await call_api(self.host, method, url, body, headers))

        return await self._tokens.use(attempt)

    async def _fetch_token(self) -> tuple[Json, Json]:
        url = self._api / "auth/v3/tenant_access_token/internal"
        login = {"app_id": self.settings.app_id, "app_secret": self.settings.app_secret}
        answer = _checked(*await call_api(self.host, "POST", url, login))
        return answer.get("tenant_access_token"), answer.get("expire")


def decrypt(encrypt_key: str, ciphertext: str) -> bytes:
    """Decrypts the `encrypt` field of a callback. Raises ValueError if that fails."""
    key = hashlib.sha256(encrypt_key.encode()).digest()
    data = b64decode(ciphertext)
    return cbc.decrypt(key, data[:16], data[16:], pad_to=16)


def _checked(status: int, answer: JsonObject) -> JsonObject:
    """Returns the API's answer, or raises a ChannelError if it reports an error."""
    if (code := answer.get("code", status)) == 0:
        return answer
    if not isinstance(code, int):
        raise Undeliverable("the answer is not Feishu's: its code is not a number")
    if code == _STALE_TOKEN_CODE:
        raise StaleToken(f"Feishu error {code}: the access token was refused")
    if code in _RATE_LIMIT_CODES:
        raise TryLater(f"Feishu error {code}: rate limit")
    raise Undeliverable(
        f"Feishu error {code}: {_PERMANENT_ERRORS.get(code, 'see its list of error codes')}"
    )


def _plain(text: str) -> JsonObject:
    return {"tag": "plain_text", "content": text}


def _paragraph(text: str) -> JsonObject:
    return {"tag": "div", "text": _plain(text)}


def _buttons(card: Card, content: CardContent) -> list[JsonObject]:
    return [
        _button(label, _BUTTON_STYLES.get(key), type="callback", value={"card": card.id, "do": key})
        for key, label in content.buttons.items()
    ]


def _button(label: str, style: str | None, **behavior: Json) -> JsonObject:
    button = {"tag": "button", "type": style or "default", "text": _plain(label)}
    return button | {"behaviors": [behavior]}
