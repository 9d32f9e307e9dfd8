"""Fakes DingTalk's card API, and the WebSocket stream over which it delivers clicks."""

import json

from aiohttp import web

from support.chat.base import StandIn

DECISIONS = ("approve", "reject", "escalate", "happened", "retry")
TOPIC = "/v1.0/card/instances/callback"


def variables_in(data):
    """Returns a card's template variables, and asserts DingTalk's limits on their size."""
    for key, value in (variables := data["cardParamMap"]).items():
        assert len(key.encode()) <= 100 and len(value.encode()) <= 1024
    return variables


def failure(code, status=400):
    return web.json_response({"code": code, "message": "failed"}, status=status)


class DingTalk(StandIn):
    client_id, secret, template_id = "dingapp", "secret-app", "approval.schema"
    over_socket = True
    answer_within = 2

    def settings(self):
        return {
            "kind": "dingtalk",
            "client_id": self.client_id,
            "client_secret": self.secret,
            "template_id": self.template_id,
            "base_url": self.url,
        }

    async def ping(self, opaque):
        frame = {"type": "SYSTEM", "headers": {"topic": "ping", "messageId": "ping"}}
        return await self._push(frame | {"data": json.dumps({"opaque": opaque})}, "ping")

    def _routes(self):
        return [
            web.post("/oauth2/accessToken", self._login),
            web.post("/gateway/connections/open", self._open),
            web.post("/card/instances/createAndDeliver", self._instance),
            web.put("/card/instances", self._instance),
        ]

    async def _login(self, request):
        self.logins += 1
        if await request.json() != {"appKey": self.client_id, "appSecret": self.secret}:
            return failure("invalidClientIdOrSecret")
        return web.json_response({"accessToken": self._new_token(), "expireIn": 7200})

    async def _open(self, request):
        body = await request.json()
        if (body["clientId"], body["clientSecret"]) != (self.client_id, self.secret):
            return failure("authFailed", 401)
        assert body["subscriptions"] == [{"type": "CALLBACK", "topic": TOPIC}]
        return web.json_response({"endpoint": self.socket_url, "ticket": self._new_ticket()})

    async def _instance(self, request):
        if request.headers["x-acs-dingtalk-access-token"] not in self.tokens:
            return failure("InvalidAuthentication")
        body = await request.json()
        card = self._card(body["outTrackId"])
        space, _, to = body.get("openSpaceId", "").removeprefix("dtv1.card//").partition(".")
        fault = self._fault_for(to or card.to)
        if fault == "outage":
            raise web.HTTPServiceUnavailable
        if fault == "rate_limit":
            return failure("Forbidden.AccessDenied.QpsLimitForApi", 403)
        if request.method == "PUT":
            if not fault:
                self._change(card, body, body.get("privateData", {}))
            return web.json_response({"success": not fault})
        assert (body["cardTemplateId"], body["callbackType"]) == (self.template_id, "STREAM")
        if to == self.group:
            assert space == "IM_GROUP" and "imGroupOpenSpaceModel" in body
            assert body["imGroupOpenDeliverModel"] == {"robotCode": self.client_id}
        else:
            assert space == body["imRobotOpenDeliverModel"]["spaceType"] == "IM_ROBOT"
        if not (fault or card):
            content = variables_in(body["cardData"])
            buttons = {decision: content[decision] for decision in DECISIONS if content[decision]}
            self._show(to, body["outTrackId"], content, buttons)
        result = {"deliverResults": [{"success": not fault}]}
        return web.json_response({"success": True, "result": result})

    def _change(self, card, change, private):
        assert change["cardUpdateOptions"]["updateCardDataByKey"]
        if "cardData" in change:
            card.content |= variables_in(change["cardData"])
            card.closed = not any(card.content[decision] for decision in DECISIONS)
        for account, data in private.items():
            self.told[account].append(variables_in(data)["notice"])

    async def _on_frame(self, socket, frame):
        assert frame["code"] == 200
        self._answers[frame["headers"]["messageId"]] = json.loads(frame["data"])

    async def _deliver(self, event, url):
        content = {"cardPrivateData": {"actionIds": ["1"], "params": {"decision": event.decision}}}
        click = {"outTrackId": event.card.id, "userId": event.account}
        data = json.dumps(click | {"type": "actionCallback", "content": json.dumps(content)})
        headers = {"topic": TOPIC, "messageId": event.id}
        answer = await self._push({"type": "CALLBACK", "headers": headers, "data": data}, event.id)
        response = answer["response"]
        self._change(event.card, response, {event.account: response["userPrivateData"]})
        return 200
