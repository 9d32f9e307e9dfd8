"""Fakes Slack's Web API, with clicks delivered by signed callback or by Socket Mode."""

import json
import re
from urllib.parse import urlencode

from aiohttp import web
from slack_sdk.models.blocks import Block
from slack_sdk.signature import SignatureVerifier

from support.chat.base import StandIn, nodes

ERRORS = {"outage": "service_unavailable", "refusal": "channel_not_found"}


def check_message(message):
    """Asserts Slack's limits on a message, using Slack's own SDK. Returns the buttons."""
    assert len(message["blocks"]) <= 50
    for block in Block.parse_all(json.loads(json.dumps(message["blocks"]))):
        block.to_dict()
    assert not re.search("[<>]", message["text"]) and not message.get("link_names")
    texts = [node for node in nodes(message["blocks"]) if isinstance(node.get("text"), str)]
    assert all(node["type"] == "plain_text" and node["text"] for node in texts)
    return [node for node in nodes(message["blocks"]) if "value" in node]


class Slack(StandIn):
    bot_token, signing_secret, app_token = "secret-bot", "secret-signing", "secret-app"

    def settings(self):
        secret = "app_token" if self.over_socket else "signing_secret"
        login = {"bot_token": self.bot_token, secret: getattr(self, secret)}
        return {"kind": "slack", **login, "base_url": self.url}

    def _routes(self):
        return [web.post("/{method}", self._call)]

    async def _call(self, request):
        method, body = request.match_info["method"], await request.json()
        token = self.app_token if method == "apps.connections.open" else self.bot_token
        if request.headers["Authorization"] != f"Bearer {token}":
            return web.json_response({"ok": False, "error": "invalid_auth"})
        if method == "apps.connections.open":
            url = f"{self.socket_url}?{urlencode({'ticket': self._new_ticket()})}"
            return web.json_response({"ok": True, "url": url})
        to = body["channel"].removeprefix("D-")
        if (fault := self._fault_for(to)) == "rate_limit":
            raise web.HTTPTooManyRequests(headers={"Retry-After": "7"})
        if fault:
            return web.json_response({"ok": False, "error": ERRORS[fault]})
        buttons, ts = check_message(body), f"1760000000.{len(self.cards):06}"
        if method == "chat.postMessage":
            card = self._show(to, ts, body, {b["action_id"]: b["text"]["text"] for b in buttons})
            card.values = {button["action_id"]: button["value"] for button in buttons}
        elif method == "chat.update":
            card = self._card(body["ts"])
            assert body["channel"] == self._channel(card.to)
            card.content, card.closed = body, not buttons
        else:
            assert method == "chat.postEphemeral"
            self.told[body["user"]].append(body["blocks"][0]["text"]["text"])
        return web.json_response({"ok": True, "channel": self._channel(to), "ts": ts})

    def _channel(self, to):
        """Returns a chat's channel id. For a direct message, that differs from the user's id."""
        return to if to == self.group else f"D-{to}"

    def _payload(self, event):
        value = event.card.values.get(event.decision) or event.card.values["approve"]
        action = {"action_id": event.decision, "value": value, "action_ts": str(event.made)}
        return {
            "type": "block_actions",
            "user": {"id": event.account},
            "container": {"channel_id": self._channel(event.card.to), "message_ts": event.card.id},
            "actions": [action],
        }

    async def _deliver(self, event, url):
        body = urlencode({"payload": json.dumps(self._payload(event))})
        signer = SignatureVerifier("other" if event.forged else self.signing_secret)
        headers = {
            "X-Slack-Request-Timestamp": str(event.at),
            "X-Slack-Signature": signer.generate_signature(timestamp=str(event.at), body=body),
        }
        return (await self._post(url, body, headers=headers))[0]


class SlackSocket(Slack):
    over_socket = True

    async def _on_frame(self, socket, frame):
        self._answers[frame["envelope_id"]] = 200

    async def _deliver(self, event, url):
        frame = {"type": "interactive", "envelope_id": event.id, "payload": self._payload(event)}
        return await self._push(frame, event.id)
