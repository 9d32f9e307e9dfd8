"""DingTalk in Stream mode. The layout is the user's template; this fills in its variables."""

from yarl import URL

from handrail.channels import sockets
from handrail.channels.api import StaleToken, Tokens, call, json_or_none
from handrail.channels.card_content import CardContent, SizeLimits, clip, utf8_size
from handrail.channels.chat import Address, Chat, Copy, Press
from handrail.channels.interface import Card, Closing, Host, TryLater, Undeliverable
from handrail.config import channels
from handrail.util.hashing import digest
from handrail.util.json import Json, JsonObject, as_text

_CLICKS = "/v1.0/card/instances/callback"
_CLICK_LASTS = 2000
_MAX_VALUE = 1000
_BY_KEY = {"cardUpdateOptions": {"updateCardDataByKey": True, "updatePrivateDataByKey": True}}


class DingTalk(Chat[channels.DingTalkSettings]):
    room = SizeLimits(200, 400, arguments=_MAX_VALUE, text=_MAX_VALUE, button=60, size=utf8_size)
    listens = True

    def __init__(self, settings: channels.DingTalkSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._api = URL(settings.base_url)
        self._tokens = Tokens(host, (settings.client_id, settings.client_secret), self._fetch_token)

    async def post(self, to: Address, card: Card, face: CardContent) -> Json:
        track_id = f"{card.id}-{digest(to.id)[:12]}"
        link = face.link if face.link and utf8_size(face.link) <= _MAX_VALUE else ""
        variables = {
            "title": face.title,
            "subtitle": face.subtitle,
            "arguments": face.arguments,
            "text": face.text,
            "footer": face.footer,
            "status": "",
            "link": link,
            "link_label": self.phrases.open_link,
            **self._buttons(face.buttons),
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

    async def amend(self, copy: Copy, card: Card, face: CardContent, closing: Closing) -> None:
        await self._assign(copy, {"status": self.status(closing), **self._buttons({})})

    async def recount(self, copy: Copy, card: Card, face: CardContent) -> None:
        await self._assign(copy, {"footer": face.footer})

    async def _assign(self, copy: Copy, variables: JsonObject) -> None:
        if await self.host.store.get(f"clicked:{copy.ref}"):
            raise TryLater("DingTalk forbids an update while a click is answered", _CLICK_LASTS)
        await self._change(copy.ref, {"cardData": {"cardParamMap": variables}})

    async def tell(self, press: Press, text: str) -> None:
        await self._change(press.context, {"privateData": {press.account: _notice(text)}})

    async def note(self, press: Press) -> None:
        await self.host.store.set(f"clicked:{press.context}", 1, _CLICK_LASTS)

    async def listen(self) -> None:
        await sockets.stay_connected(self.host.name, self._locate, self._serve)

    async def _locate(self) -> str:
        body = {
            "clientId": self.settings.client_id,
            "clientSecret": self.settings.client_secret,
            "subscriptions": [{"type": "CALLBACK", "topic": _CLICKS}],
        }
        match _checked(
            *await call(self.host, "POST", self._api / "gateway/connections/open", body)
        ):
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
            outcome = await self.answer(press)
            response = _BY_KEY | {"userPrivateData": _notice(outcome.text)}
            if outcome.ended:
                response["cardData"] = {"cardParamMap": self._buttons({})}
        await socket.send(_acknowledgement(message_id, {"response": response}))

    def _buttons(self, labels: dict[str, str]) -> dict[str, str]:
        """The template hides a button whose label is empty."""
        return dict.fromkeys(self.phrases.buttons, "") | labels

    async def _change(self, track_id: str, change: JsonObject) -> None:
        body = {"outTrackId": track_id, "userIdType": 1, **_BY_KEY, **change}
        await self._call("PUT", "card/instances", body)

    async def _call(self, method: str, path: str, body: JsonObject) -> JsonObject:
        async def attempt(token: str) -> JsonObject:
            headers = {"x-acs-dingtalk-access-token": token}
            status, answer = await call(self.host, method, self._api / path, body, headers)
            if status == 401 or answer.get("code") == "InvalidAuthentication":
                raise StaleToken("DingTalk refused the access token")
            return _checked(status, answer)

        return await self._tokens.use(attempt)

    async def _fetch_token(self) -> tuple[Json, Json]:
        login = {"appKey": self.settings.client_id, "appSecret": self.settings.client_secret}
        answer = _checked(*await call(self.host, "POST", self._api / "oauth2/accessToken", login))
        return answer.get("accessToken"), answer.get("expireIn")


def _checked(status: int, answer: JsonObject) -> JsonObject:
    if status < 300 and answer.get("success") is not False:
        return answer
    code = str(answer.get("code", f"under HTTP {status}"))
    raise (TryLater if "QpsLimit" in code else Undeliverable)(f"DingTalk error {code}")


def _press_in(data: str, message_id: str) -> Press | None:
    match json_or_none(data):
        case {"outTrackId": str(track_id), "userId": str(user), "content": str(content)}:
            match json_or_none(content):
                case {"cardPrivateData": {"params": {"decision": str(key)}}}:
                    return Press(track_id.partition("-")[0], user, key, message_id, track_id)
    return None


def _notice(text: str) -> JsonObject:
    return {"cardParamMap": {"notice": clip(text, _MAX_VALUE, utf8_size)}}


def _acknowledgement(message_id: str, data: Json) -> JsonObject:
    headers = {"messageId": message_id, "contentType": "application/json"}
    return {"code": 200, "message": "OK", "headers": headers, "data": as_text(data)}
