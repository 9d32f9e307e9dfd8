"""Fakes WeCom's three interfaces: the application, the group webhook and the robot."""

import hashlib
import re
import secrets
import struct
import time
from base64 import b64decode, b64encode
from collections import defaultdict
from xml.etree.ElementTree import fromstring

from aiohttp import web
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from support.chat.base import StandIn

CODES = {"outage": -1, "rate_limit": 45009, "refusal": 81013}
MARKUP = re.compile(r"<|\]\(|://|@all|\*\*")


def check_card(card, title, desc, body, value):
    """Asserts WeCom's limits on a card, and returns its button labels by key.

    Recommended lengths count as limits, because an approver cannot see text that WeCom clips.
    """
    assert 0 < len(card["main_title"]["title"]) <= title
    assert len(card["main_title"].get("desc", "")) <= desc
    assert len(card.get("sub_title_text", "")) <= body
    rows = card.get("horizontal_content_list", [])
    assert len(rows) <= 6
    for row in rows:
        assert 0 < len(row["keyname"]) <= 5 and len(row["value"]) <= value
        assert row.get("type") != 1 or row["url"]
    if card["card_type"] == "text_notice":
        assert card["card_action"]["url"] and "button_list" not in card
        return {}
    assert card["card_type"] == "button_interaction"
    assert re.fullmatch(r"[0-9A-Za-z_@-]{1,128}", card["task_id"])
    buttons = {button["key"]: button["text"] for button in card["button_list"]}
    assert 1 <= len(buttons) == len(card["button_list"]) <= 6
    assert all(len(key.encode()) <= 1024 and 0 < len(text) <= 10 for key, text in buttons.items())
    return buttons


class WeCom(StandIn):
    answer_within = 5
    lengths = (26, 30, 112, 26)  # These are the length limits that `check_card` takes.
    per_minute = 30

    def __init__(self, *args):
        super().__init__(*args)
        self._sent = defaultdict(list)

    def _over_limit(self, to):
        self._sent[to].append(now := time.monotonic())
        return sum(now - then < 60 for then in self._sent[to]) > self.per_minute

    def _accept(self, to, message):
        content = message[kind := message["msgtype"]]
        if kind != "template_card":
            assert len(content["content"].encode()) <= 2048
            assert not MARKUP.search(content["content"]) and "mentioned_list" not in content
            return self._notice(to, content["content"])
        task_id = content.get("task_id") or secrets.token_hex(8)
        assert self._card(task_id) is None
        return self._show(to, task_id, content, check_card(content, *self.lengths))


class WeComApp(WeCom):
    corp_id, agent_id, secret, token = "ww0123456789", 1000002, "secret-of-the-app", "CallbackToken"
    aes_key = "A1b2" * 10 + "xyZ"
    group = None
    lengths = (36, 44, 160, 30)

    def __init__(self, *args):
        super().__init__(*args)
        self.codes = {}  # Maps each unused response code to the card that it can update.
        self._key = b64decode(self.aes_key + "=")
        self._cipher = Cipher(algorithms.AES(self._key), modes.CBC(self._key[:16]))

    def settings(self):
        return {
            "kind": "wecom_app",
            "corp_id": self.corp_id,
            "agent_id": self.agent_id,
            "secret": self.secret,
            "token": self.token,
            "encoding_aes_key": self.aes_key,
            "base_url": self.url,
        }

    def encrypt(self, message, at):
        """Returns the ciphertext of a message, and the query parameters that sign it."""
        data = message.encode()
        frame = (
            secrets.token_bytes(16) + struct.pack(">I", len(data)) + data + self.corp_id.encode()
        )
        pad = 32 - len(frame) % 32
        ciphertext = b64encode(self._cipher.encryptor().update(frame + bytes([pad]) * pad)).decode()
        query = {"timestamp": str(at), "nonce": secrets.token_hex(4)}
        return ciphertext, query | {"msg_signature": self._sign(*query.values(), ciphertext)}

    def _sign(self, *parts):
        return hashlib.sha1("".join(sorted([self.token, *parts])).encode()).hexdigest()

    def _routes(self):
        return [web.get("/gettoken", self._login), web.post("/message/{action}", self._message)]

    async def _login(self, request):
        self.logins += 1
        if dict(request.query) != {"corpid": self.corp_id, "corpsecret": self.secret}:
            return web.json_response({"errcode": 40001, "errmsg": str(request.url)})
        return web.json_response({"access_token": self._new_token(), "expires_in": 7200})

    async def _message(self, request):
        if request.query["access_token"] not in self.tokens:
            return web.json_response({"errcode": 42001})
        assert not re.search(r"(?<!\\)\\u[0-9a-f]{4}", await request.text())
        body = await request.json()
        assert body["agentid"] == self.agent_id and not body.get("enable_id_trans")
        act = {"send": self._send, "update_template_card": self._update}
        answer = act[request.match_info["action"]](body)
        return web.json_response({"errcode": 0, "errmsg": str(request.url)} | answer)

    def _send(self, body):
        to = body["touser"].lower()
        assert re.fullmatch(r"[A-Za-z0-9][\w@.-]{0,63}", to)
        if fault := self._fault_for(to):
            return {"invaliduser": to} if to in self.unreachable else {"errcode": CODES[fault]}
        if self._over_limit(to):
            return {}  # WeCom drops the message and reports no error.
        card = self._accept(to, body)
        return {"response_code": self._new_code(card)} if card and card.buttons else {}

    def _update(self, body):
        if (card := self.codes.get(body["response_code"])) is None:
            return {"errcode": 60140}
        if fault := self._fault_for(card.to):
            return {"errcode": CODES[fault]}
        assert body["atall"] == 1
        del self.codes[body["response_code"]]
        card.content, card.closed = card.content | {"button_list": body["button"]}, True
        return {}

    def _new_code(self, card):
        self.codes[code := secrets.token_hex(8)] = card
        return code

    async def _deliver(self, event, url):
        fields = {
            "ToUserName": self.corp_id,
            "FromUserName": event.account,
            "CreateTime": event.at,
            "MsgType": "event",
            "Event": "template_card_event",
            "EventKey": event.decision,
            "TaskId": event.card.id,
            "ResponseCode": self._new_code(event.card),
            "AgentID": self.agent_id,
        }
        xml = "".join(f"<{tag}><![CDATA[{text}]]></{tag}>" for tag, text in fields.items())
        ciphertext, query = self.encrypt(f"<xml>{xml}</xml>", event.at)
        query |= {"msg_signature": "0" * 40} if event.forged else {}
        envelope = f"<xml><Encrypt><![CDATA[{ciphertext}]]></Encrypt></xml>"
        status, reply = await self._post(url, envelope, params=query)
        if status == 200 and reply:
            self._read_reply(event, fromstring(reply).findtext)
        return status

    def _read_reply(self, event, field):
        signed = map(field, ("TimeStamp", "Nonce", "Encrypt"))
        assert field("MsgSignature") == self._sign(*signed)
        frame = self._cipher.decryptor().update(b64decode(field("Encrypt")))
        end = 20 + struct.unpack(">I", frame[16:20])[0]
        assert frame[end : -frame[-1]] == self.corp_id.encode() and len(frame) % 32 == 0
        reply = fromstring(frame[20:end]).findtext
        assert (reply("MsgType"), reply("ToUserName")) == ("update_button", event.account)
        self.told[event.account].append(reply("Button/ReplaceName"))
        event.card.closed |= event.account.lower() == event.card.to


class WeComWebhook(WeCom):
    key = "secret-key"
    per_minute = 20

    def settings(self):
        return {"kind": "wecom_webhook", "keys": {self.tenant: self.key}, "base_url": self.url}

    def _routes(self):
        return [web.post("/webhook/send", self._send)]

    async def _send(self, request):
        fault = self._fault_for(self.group) or (self._over_limit(self.group) and "rate_limit")
        code = CODES.get(fault, 0) if request.query["key"] == self.key else 93000
        if not code:
            card = self._accept(self.group, await request.json())
            assert not (card and card.buttons)
        return web.json_response({"errcode": code, "errmsg": str(request.url)})


class WeComRobot(WeCom):
    bot_id, secret = "BOT", "secret-of-the-robot"
    over_socket = True

    def __init__(self, *args):
        super().__init__(*args)
        self.answers_pings = True
        self.strangers = set()  # The robot cannot message these, who never wrote to it.
        self._clicks = {}

    def settings(self):
        login = {"bot_id": self.bot_id, "secret": self.secret}
        return {"kind": "wecom_robot", **login, "url": self.socket_url}

    def _routes(self):
        return []

    def _on_connect(self, socket, request):
        """Does nothing, because a connection only counts once it has subscribed."""

    async def _on_frame(self, socket, frame):
        command, req_id, body = frame["cmd"], frame["headers"]["req_id"], frame.get("body")
        if command == "aibot_subscribe":
            code = await self._subscribe(socket, body)
        elif socket not in self.sockets:
            code = 846609
        elif command == "aibot_send_msg":
            code = self._send(body)
        elif command == "aibot_respond_update_msg":
            code = self._update(req_id, body)
        else:
            assert command == "ping" and body is None
            if not self.answers_pings:
                return
            code = 0
        await socket.send_json({"headers": {"req_id": req_id}, "errcode": code, "errmsg": "ok"})

    async def _subscribe(self, socket, body):
        self.logins += 1
        if (body["bot_id"], body["secret"]) != (self.bot_id, self.secret):
            return 853000
        evicted, self.sockets = self.sockets, [socket]
        self.connections += 1
        for other in evicted:
            await other.send_json(self._event("gone", {"eventtype": "disconnected_event"}))
        return 0

    def _send(self, body):
        to = body["chatid"]
        assert body["chat_type"] == (2 if to == self.group else 1)
        assert body["msgtype"] in ("template_card", "markdown")
        if fault := self._fault_for(to):
            return CODES[fault]
        if to in self.strangers or self._over_limit(to):
            return 846607
        self._accept(to, body)
        if to == self.group and body["msgtype"] == "markdown":
            addressee, _, text = body["markdown"]["content"].partition(": ")
            self.told[addressee].append(text)
        return 0

    def _update(self, req_id, body):
        event, clicked = self._clicks.pop(req_id, (None, 0))
        if event is None or time.monotonic() - clicked > self.answer_within:
            return 846604
        card, content = event.card, body["template_card"]
        assert body["response_type"] == "update_template_card" and content["task_id"] == card.id
        assert check_card(content, *self.lengths)
        assert "userids" not in body or card.to == self.group
        if "userids" not in body:
            card.content, card.closed = content, True
        self.told[event.account].append(content["main_title"]["desc"])
        return 0

    def _event(self, req_id, event, **body):
        body |= {"aibotid": self.bot_id, "msgtype": "event", "event": event}
        return {"cmd": "aibot_event_callback", "headers": {"req_id": req_id}, "body": body}

    async def _deliver(self, event, url):
        self._clicks[req_id := secrets.token_hex(8)] = event, time.monotonic()
        click = {"event_key": event.decision, "task_id": event.card.id}
        in_group = event.card.to == self.group
        frame = self._event(
            req_id,
            {"eventtype": "template_card_event", "template_card_event": click},
            msgid=event.id,
            **{"from": {"userid": event.account}},
            **{"chattype": "group", "chatid": self.group} if in_group else {"chattype": "single"},
        )
        await self.sockets[-1].send_json(frame)
        return 200
