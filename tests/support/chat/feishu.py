"""Fakes Feishu's message API and its encrypted, signed callbacks."""

import hashlib
import json
import secrets
from base64 import b64encode

from aiohttp import web
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from support.chat.base import StandIn, nodes, strings

CODES = {"rate_limit": 230020, "refusal": 230013}


def check_card(content):
    """Asserts Feishu's limits on a card. Returns the card and its callback buttons."""
    assert len(json.dumps(content, ensure_ascii=False).encode()) <= 30_000
    card = json.loads(content)
    tagged = [node for node in nodes(card) if "tag" in node]
    assert card["schema"] == "2.0" and len(tagged) <= 200
    assert {node["tag"] for node in tagged} <= {"plain_text", "div", "hr", "button"}
    buttons = [node for node in tagged if node["tag"] == "button"]
    assert all(len(button["text"]["content"]) <= 100 for button in buttons)
    return card, [button for button in buttons if button["behaviors"][0]["type"] == "callback"]


def failure(code):
    return web.json_response({"code": code, "msg": "failed"}, status=400)


class Feishu(StandIn):
    app_id, secret, token, encrypt_key = "cli_test", "secret-app", "secret-static", "secret-encrypt"

    def __init__(self, *args):
        super().__init__(*args)
        self._by_uuid = {}

    def settings(self):
        return {
            "kind": "feishu",
            "app_id": self.app_id,
            "app_secret": self.secret,
            "verification_token": self.token,
            "encrypt_key": self.encrypt_key,
            "base_url": self.url,
        }

    def encrypt(self, event):
        """Returns the callback body that carries the event."""
        key, iv = hashlib.sha256(self.encrypt_key.encode()).digest(), secrets.token_bytes(16)
        pad = 16 - len(data := json.dumps(event).encode()) % 16
        cipher = Cipher(algorithms.AES(key), modes.CBC(iv)).encryptor()
        ciphertext = iv + cipher.update(data + bytes([pad]) * pad)
        return json.dumps({"encrypt": b64encode(ciphertext).decode()})

    def _routes(self):
        return [
            web.post("/auth/v3/tenant_access_token/internal", self._login),
            web.post("/im/v1/messages", self._message),
            web.patch("/im/v1/messages/{id}", self._message),
        ]

    async def _login(self, request):
        self.logins += 1
        if await request.json() != {"app_id": self.app_id, "app_secret": self.secret}:
            return failure(10014)
        grant = {"tenant_access_token": self._new_token(), "expire": 7200}
        return web.json_response({"code": 0, **grant})

    async def _message(self, request):
        if request.headers["Authorization"].removeprefix("Bearer ") not in self.tokens:
            return failure(99991663)
        body, card = await request.json(), self._card(request.match_info.get("id"))
        if fault := self._fault_for(to := card.to if card else body["receive_id"]):
            return failure(CODES[fault])
        content, buttons = check_card(body["content"])
        if card:
            assert card.content["config"]["update_multi"]
            card.content, card.closed = content, not buttons
            return web.json_response({"code": 0})
        assert request.query["receive_id_type"] == ("chat_id" if to == self.group else "open_id")
        assert body["msg_type"] == "interactive" and len(body["uuid"]) <= 50
        if (uuid := body["uuid"]) not in self._by_uuid:
            self._by_uuid[uuid] = f"om_{len(self._by_uuid)}"
            self._accept(to, self._by_uuid[uuid], content, buttons)
        return web.json_response({"code": 0, "data": {"message_id": self._by_uuid[uuid]}})

    def _accept(self, to, message_id, content, buttons):
        if "header" not in content:
            self._notice(to, list(strings(content))[-1])
            return
        values = [(button["behaviors"][0]["value"], button["text"]) for button in buttons]
        labels = {value["do"]: text["content"] for value, text in values}
        self._show(to, message_id, content, labels).values = [value for value, _ in values]

    async def _deliver(self, event, url):
        header = {
            "event_id": event.id,
            "event_type": "card.action.trigger",
            "token": self.token,
            "app_id": self.app_id,
            "create_time": f"{event.at}000000",
        }
        action = {"tag": "button", "value": event.card.values[0] | {"do": event.decision}}
        click = {"operator": {"open_id": event.account}, "action": action}
        body = self.encrypt({"schema": "2.0", "header": header, "event": click})
        stamp, nonce, key = (
            "an opaque timestamp",
            "42",
            "other" if event.forged else self.encrypt_key,
        )
        headers = {
            "X-Lark-Request-Timestamp": stamp,
            "X-Lark-Request-Nonce": nonce,
            "X-Lark-Signature": hashlib.sha256((stamp + nonce + key + body).encode()).hexdigest(),
        }
        status, reply = await self._post(url, body, headers=headers)
        if status == 200:
            self.told[event.account].append(json.loads(reply)["toast"]["content"])
        return status
