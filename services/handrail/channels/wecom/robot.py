"""A WeCom smart robot. Everything passes over its one WebSocket, so it needs no public URL."""

import asyncio
import logging
import secrets

from msgspec.structs import replace

from handrail.channels import sockets
from handrail.channels.api import TIMEOUT
from handrail.channels.card_content import CardContent, clip
from handrail.channels.chat import Address, Chat, Copy, Outcome, Press
from handrail.channels.interface import Card, ChannelError, Closing, Host, TryLater, Undeliverable
from handrail.channels.wecom import common
from handrail.config import channels
from handrail.util.json import JsonObject

log = logging.getLogger(__name__)

_SPENT = "spent"  # The key of the button that a settled card must still have.


class _Line:
    """One connection, on which each request is acknowledged under its id."""

    def __init__(self, socket: sockets.Socket) -> None:
        self._socket = socket
        self._waiting: dict[str, asyncio.Future[JsonObject | None]] = {}

    async def ask(self, command: str, body: JsonObject | None, req_id: str | None = None) -> None:
        req_id = req_id or secrets.token_hex(12)
        frame = {"cmd": command, "headers": {"req_id": req_id}}
        self._waiting[req_id] = acknowledgement = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(TIMEOUT / 1000):
                await self._socket.send(frame | {"body": body} if body else frame)
                answer = await acknowledgement
        except TimeoutError:
            answer = None
        finally:
            self._waiting.pop(req_id, None)
        if answer is None:
            raise TryLater(f"WeCom did not acknowledge {command}")
        common.checked(answer)

    def acknowledge(self, req_id: str, answer: JsonObject | None) -> None:
        if (waiting := self._waiting.get(req_id)) and not waiting.done():
            waiting.set_result(answer)

    def abandon(self) -> None:
        for req_id in self._waiting:
            self.acknowledge(req_id, None)


class WeComRobot(Chat[channels.WeComRobotSettings]):
    room = common.ROBOT_ROOM
    listens = only_leader_sends = True

    def __init__(self, settings: channels.WeComRobotSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._line: _Line | None = None

    async def post(self, to: Address, card: Card, face: CardContent) -> None:
        content = common.template_card(face, self.phrases, common.new_task_id(card))
        await self._paced(to, "template_card", content)

    async def amend(self, copy: Copy, card: Card, face: CardContent, closing: Closing) -> None:
        """A robot can change a card only in answer to a click, so this is a new message."""
        text = common.inert(f"{self.status(closing)}\n{face.subject}")
        await self._paced(copy.to, "markdown", {"content": text})

    async def recount(self, copy: Copy, card: Card, face: CardContent) -> None:
        text = common.inert(common.usage_stats(card, face, self.phrases))
        await self._paced(copy.to, "markdown", {"content": text})

    async def tell(self, press: Press, text: str) -> None:
        to: Address = press.context
        content = common.inert(f"{press.account}: {text}" if to.group else text)
        await self._message(to, "markdown", {"content": content})

    async def listen(self) -> None:
        async def locate() -> str:
            return self.settings.url

        await sockets.stay_connected(self.host.name, locate, self._serve, pings=False)

    async def _serve(self, socket: sockets.Socket) -> None:
        line = _Line(socket)
        halves = [asyncio.create_task(job) for job in (self._read(socket, line), self._hold(line))]
        try:
            await asyncio.wait(halves, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._line = None
            for half in halves:
                half.cancel()
            line.abandon()
            ends = await asyncio.gather(*halves, return_exceptions=True)
        for end in ends:
            if isinstance(end, Exception):
                raise end

    async def _hold(self, line: _Line) -> None:
        login = {"bot_id": self.settings.bot_id, "secret": self.settings.secret}
        await line.ask("aibot_subscribe", login)
        self._line = line
        while True:
            await asyncio.sleep(sockets.HEARTBEAT)
            await line.ask("ping", None)

    async def _read(self, socket: sockets.Socket, line: _Line) -> None:
        async for frame in socket:
            match frame:
                case {"body": {"event": {"eventtype": "disconnected_event"}}}:
                    # Coming back at once, two processes would evict each other without end.
                    raise Undeliverable("another process has connected as this robot")
                case {"cmd": "aibot_event_callback", "headers": {"req_id": str(req_id)}}:
                    self.spawn(self._on_event(line, req_id, frame.get("body")))
                case {"cmd": "aibot_msg_callback", "body": {"from": {"userid": user}} as body}:
                    # The only way to learn the ids that the configuration needs.
                    extra = {"event": "robot_greeted", "channel": self.host.name}
                    chat = body.get("chatid", user)
                    log.info("account %r wrote in chat %r", user, chat, extra=extra)
                case {"headers": {"req_id": str(req_id)}} if "cmd" not in frame:
                    line.acknowledge(req_id, frame)

    async def _on_event(self, line: _Line, req_id: str, body: object) -> None:
        match body:
            case {
                "msgid": str(event_id),
                "from": {"userid": str(user)},
                "event": {"template_card_event": {"event_key": str(key), "task_id": str(task_id)}},
                **rest,
            } if key != _SPENT:
                in_group = rest.get("chattype") == "group"
                chat = Address(str(rest.get("chatid")), group=True) if in_group else Address(user)
                press = Press(common.card_id_in(task_id), user, key, event_id, chat)
                outcome = await self.answer(press)
                if not await self._redraw(line, req_id, task_id, press, outcome):
                    self.write_back(press, outcome)

    async def _redraw(
        self, line: _Line, req_id: str, task_id: str, press: Press, outcome: Outcome
    ) -> bool:
        if not (outcome.spent and outcome.face):
            return False
        face = replace(
            outcome.face,
            subtitle=clip(outcome.text, self.room.subtitle),
            buttons={_SPENT: "✓" if outcome.verdict.applied else "—"},
        )
        update: JsonObject = {
            "response_type": "update_template_card",
            "template_card": common.template_card(face, self.phrases, task_id),
        }
        # Others in the group still need their buttons, and none needs a latecomer's verdict.
        if press.context.group and not (outcome.ended and outcome.verdict.applied):
            update["userids"] = [press.account]
        try:
            await line.ask("aibot_respond_update_msg", update, req_id)
        except ChannelError:
            return False
        return True

    async def _paced(self, to: Address, kind: str, content: JsonObject) -> None:
        self._require_line()  # Before a slot is spent on it.
        await common.pace(self.host, to.id)
        await self._message(to, kind, content)

    async def _message(self, to: Address, kind: str, content: JsonObject) -> None:
        body = {"chatid": to.id, "chat_type": 2 if to.group else 1, "msgtype": kind, kind: content}
        await self._require_line().ask("aibot_send_msg", body)

    def _require_line(self) -> _Line:
        if self._line is None:
            raise TryLater("the robot is not connected", 1000)
        return self._line
