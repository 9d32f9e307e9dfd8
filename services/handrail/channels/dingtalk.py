"""Implements the DingTalk channel, in Stream mode.

A card's layout is a template that the user has published. This module fills in its variables.
"""

from yarl import URL

from handrail.channels import sockets
from handrail.channels.api import StaleToken, TokenCache, call_api, json_or_none
from handrail.channels.card_content import CardContent, SizeLimits, clip, utf8_size
from handrail.channels.chat import ButtonPress, Chat, ChatAddress, PostedCard
from handrail.channels.interface import Card, Closing, Host, TryLater, Undeliverable
from handrail.config import channels
from handrail.util.hashing import digest
from handrail.util.json import Json, JsonObject, as_text

_CLICK_TOPIC = "/v1.0/card/instances/callback"
_CLICK_TIMEOUT_MS = 2000  # DingTalk waits this long for the response to a click.
_MAX_VARIABLE_BYTES = 1000
# With these options an update changes only the variables that it names.
_PARTIAL_UPDATE = {
    "cardUpdateOptions": {"updateCardDataByKey": True, "updatePrivateDataByKey": True}
}


class DingTalk(Chat[channels.DingTalkSettings]):
    size_limits = SizeLimits(
        200, 400, arguments=_MAX_VARIABLE_BYTES, text=_MAX_VARIABLE_BYTES, button=60, size=utf8_size
    )
    listens = True

    def __init__(self, settings: channels.DingTalkSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._api = URL(settings.base_url)
        self._tokens = TokenCache(
            host, (settings.client_id, settings.client_secret), self._fetch_token
        )

    async def post(self, to: ChatAddress, card: Card, content: CardContent) -> Json:
        track_id = f"{card.id}-{digest(to.id)[:12]}"
        link = (
            content.link if content.link and utf8_size(content.link) <= _MAX_VARIABLE_BYTES else ""
        )
        variables = {
            "title": content.title,
            "subtitle": content.subtitle,
            "arguments": content.arguments,
            "text": content.text,
            "footer": content.footer,
            "status": "",
            "link": link,
            "link_label": self.phrases.open_link,
            **self._buttons(content.buttons),
        }
        space = "imGroup" if to.group else "imRobot"
        delivery = {"robotCode": self.settings.client_id} if to.group else {"spaceType": "IM_ROBOT"}
        body = {
            "cardTemplateId": self.settings.template_id,
            "outTrackId": track_id,
            "callbackType": "STREAM",
            "cardData": {"cardParamMap": variables},
            "openSpaceId": f"dtv1.card//{'IM_GROUP' if to.group else 'IM_ROBOT'}.{to.id}",
            "userIdType": 1,
            f"{space}OpenSpaceModel": {"supportForward": False},
            f"{space}OpenDeliverModel": delivery,
        }
        match await self._call("POST", "card/instances/createAndDeliver", body):
            case {"result": {"deliverResults": [{"success": True}]}}:
                return track_id
        raise Undeliverable(f"DingTalk could not deliver the card to {to.id}")

    async def show_closing(
        self, copy: PostedCard, card: Card, content: CardContent, closing: Closing
    ) -> None:
        await self._set_variables(
            copy, {"status": self.closing_status(closing), **self._buttons({})}
        )

    async def show_progress(self, copy: PostedCard, card: Card, content: CardContent) -> None:
        await self._set_variables(copy, {"footer": content.footer})

    async def _set_variables(self, copy: PostedCard, variables: JsonObject) -> None:
        """Sets variables on a card. Raises TryLater while a click on it is being answered."""
        if await self.host.store.get(f"clicked:{copy.ref}"):
            raise TryLater(
                "DingTalk forbids an update while a click is answered", _CLICK_TIMEOUT_MS
            )
        await self._update_card(copy.ref, {"cardData": {"cardParamMap": variables}})

    async def notify_clicker(self, press: ButtonPress, text: str) -> None:
        await self._update_card(press.context, {"privateData": {press.account: _notice(text)}})

    async def record_click(self, press: ButtonPress) -> None:
        await self.host.store.set(f"clicked:{press.context}", 1, _CLICK_TIMEOUT_MS)

    async def listen(self) -> None:
        await sockets.stay_connected(self.host.name, self._get_socket_url, self._serve)

    async def _get_socket_url(self) -> str:
        """Registers for click callbacks, and returns the URL for one WebSocket connection."""
        body = {
            "clientId": self.settings.client_id,
            "clientSecret": self.settings.client_secret,
            "subscriptions": [{"type": "CALLBACK", "topic": _CLICK_TOPIC}],
        }
        url = self._api / "gateway/connections/open"
        match _checked(*await call_api(self.host, "POST", url, body)):
            case {"endpoint": str(endpoint), "ticket": str(ticket)}:
                return str(URL(endpoint).update_query(ticket=ticket))
        raise TryLater("DingTalk's answer held no endpoint")

    async def _serve(self, socket: sockets.Socket) -> None:
        async for frame in socket:
            match frame:
                case {"type": "SYSTEM", "headers": {"topic": "disconnect"}}:
                    return
                case {"type": "SYSTEM", "headers": {"topic": "ping", "messageId": str(message_id)}}:
                    await socket.send(_acknowledgement(message_id, frame.get("data")))
                case {"type": "CALLBACK", "headers": {"messageId": str(message_id)}}:
                    self.spawn(self._on_callback(socket, message_id, str(frame.get("data"))))

    async def _on_callback(self, socket: sockets.Socket, message_id: str, data: str) -> None:
        response: JsonObject = {}
        if press := _press_in(data, message_id):
            outcome = await self.handle_click(press)
            response = _PARTIAL_UPDATE | {"userPrivateData": _notice(outcome.text)}
            if outcome.request_ended:
                response["cardData"] = {"cardParamMap": self._buttons({})}
        await socket.send(_acknowledgement(message_id, {"response": response}))

    def _buttons(self, labels: dict[str, str]) -> dict[str, str]:
        """Returns a label for every button. The template hides those whose label is empty."""
        return dict.fromkeys(self.phrases.buttons, "") | labels

    async def _update_card(self, track_id: str, change: JsonObject) -> None:
        body = {"outTrackId": track_id, "userIdType": 1, **_PARTIAL_UPDATE, **change}
        await self._call("PUT", "card/instances", body)

    async def _call(self, method: str, path: str, body: JsonObject) -> JsonObject:
        async def attempt(token: str) -> JsonObject:
            headers = {"x-acs-dingtalk-access-token": token}
            status, answer = await call_api(self.host, method, self._api / path, body, headers)
            if status == 401 or answer.get("code") == "InvalidAuthentication":
                raise StaleToken("DingTalk refused the access token")
            return _checked(status, answer)

        return await self._tokens.use(attempt)

    async def _fetch_token(self) -> tuple[Json, Json]:
        login = {"appKey": self.settings.client_id, "appSecret": self.settings.client_secret}
        answer = _checked(
            *await call_api(self.host, "POST", self._api / "oauth2/accessToken", login)
        )
        return answer.get("accessToken"), answer.get("expireIn")


def _checked(status: int, answer: JsonObject) -> JsonObject:
    """Returns the API's answer, or raises TryLater or Undeliverable if it reports an error."""
    if status < 300 and answer.get("success") is not False:
        return answer
    code = str(answer.get("code", f"under HTTP {status}"))
    raise (TryLater if "QpsLimit" in code else Undeliverable)(f"DingTalk error {code}")


def _press_in(data: str, message_id: str) -> ButtonPress | None:
    """Returns the click in a callback's data, or None if the data is not a valid click."""
    match json_or_none(data):
        case {"outTrackId": str(track_id), "userId": str(user), "content": str(content)}:
            match json_or_none(content):
                case {"cardPrivateData": {"params": {"decision": str(decision)}}}:
                    return ButtonPress(
                        track_id.partition("-")[0], user, decision, message_id, track_id
                    )
    return None


def _notice(text: str) -> JsonObject:
    """Returns the card data that shows a text to one person only."""
    return {"cardParamMap": {"notice": clip(text, _MAX_VARIABLE_BYTES, utf8_size)}}


def _acknowledgement(message_id: str, data: Json) -> JsonObject:
    headers = {"messageId": message_id, "contentType": "application/json"}
    return {"code": 200, "message": "OK", "headers": headers, "data": as_text(data)}
