"""Implements the WeCom smart robot channel. It uses only a WebSocket, so needs no public URL."""

import asyncio
import logging
import secrets

from msgspec.structs import replace

from handrail.channels import sockets
from handrail.channels.api import TIMEOUT
from handrail.channels.card_content import CardContent, clip
from handrail.channels.chat import ButtonPress, Chat, ChatAddress, ClickOutcome, PostedCard
from handrail.channels.interface import Card, ChannelError, Closing, Host, TryLater, Undeliverable
from handrail.channels.wecom import common
from handrail.config import channels
from handrail.util.json import JsonObject

log = logging.getLogger(__name__)

# WeCom requires a button even on a card that is decided. Clicks with this key are ignored.
_PLACEHOLDER_BUTTON = "spent"


class _RobotConnection:
    """Sends commands over one WebSocket, and matches each with its acknowledgement by id."""

    def __init__(self, socket: sockets.Socket) -> None:
        self._socket = socket
        self._waiting: dict[str, asyncio.Future[JsonObject | None]] = {}

    async def send_command(
        self, command: str, body: JsonObject | None, req_id: str | None = None
    ) -> None:
        """Sends a command and waits for its acknowledgement. Raises a ChannelError on failure."""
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

    def fail_waiting(self) -> None:
        """Fails every command that is still waiting, because the connection has closed."""
        for req_id in self._waiting:
            self.acknowledge(req_id, None)


class WeComRobot(Chat[channels.WeComRobotSettings]):
    size_limits = common.ROBOT_LIMITS
    listens = only_leader_sends = True

    def __init__(self, settings: channels.WeComRobotSettings, host: Host) -> None:
        super().__init__(settings, host)
        self._connection: _RobotConnection | None = None

    async def post(self, to: ChatAddress, card: Card, content: CardContent) -> None:
        payload = common.template_card(content, self.phrases, common.new_task_id(card))
        await self._send_rate_limited(to, "template_card", payload)

    async def show_closing(
        self, copy: PostedCard, card: Card, content: CardContent, closing: Closing
    ) -> None:
        """Sends a new message, because a robot can change a card only in response to a click."""
        text = common.escape_markup(f"{self.closing_status(closing)}\n{content.subject}")
        await self._send_rate_limited(copy.to, "markdown", {"content": text})

    async def show_progress(self, copy: PostedCard, card: Card, content: CardContent) -> None:
        text = common.escape_markup(common.vote_count_text(card, content, self.phrases))
        await self._send_rate_limited(copy.to, "markdown", {"content": text})

    async def notify_clicker(self, press: ButtonPress, text: str) -> None:
        to: ChatAddress = press.context
        payload = common.escape_markup(f"{press.account}: {text}" if to.group else text)
        await self._send_message(to, "markdown", {"content": payload})

    async def listen(self) -> None:
        async def get_url() -> str:
            return self.settings.url

        await sockets.stay_connected(self.host.name, get_url, self._serve, pings=False)

    async def _serve(self, socket: sockets.Socket) -> None:
        """Reads frames and keeps the connection alive, until either of the two jobs ends."""
        connection = _RobotConnection(socket)
        jobs = [
            asyncio.create_task(job)
            for job in (self._read_frames(socket, connection), self._keep_alive(connection))
        ]
        try:
            await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._connection = None
            for job in jobs:
                job.cancel()
            connection.fail_waiting()
            results = await asyncio.gather(*jobs, return_exceptions=True)
        for result in results:
            if isinstance(result, Exception):
                raise result

    async def _keep_alive(self, connection: _RobotConnection) -> None:
        """Logs in, makes the connection available for sending, and then pings for ever."""
        login = {"bot_id": self.settings.bot_id, "secret": self.settings.secret}
        await connection.send_command("aibot_subscribe", login)
        self._connection = connection
        while True:
            await asyncio.sleep(sockets.HEARTBEAT_SECONDS)
            await connection.send_command("ping", None)

    async def _read_frames(self, socket: sockets.Socket, connection: _RobotConnection) -> None:
        async for frame in socket:
            match frame:
                case {"body": {"event": {"eventtype": "disconnected_event"}}}:
                    # Undeliverable delays the reconnection. Otherwise two processes would evict
                    # each other endlessly.
                    raise Undeliverable("another process has connected as this robot")
                case {"cmd": "aibot_event_callback", "headers": {"req_id": str(req_id)}}:
                    self.spawn(self._on_event(connection, req_id, frame.get("body")))
                case {"cmd": "aibot_msg_callback", "body": {"from": {"userid": user}} as body}:
                    # Log the account and chat ids, because the configuration needs them and
                    # there is no other way to learn them.
                    extra = {"event": "robot_greeted", "channel": self.host.name}
                    chat = body.get("chatid", user)
                    log.info("account %r wrote in chat %r", user, chat, extra=extra)
                case {"headers": {"req_id": str(req_id)}} if "cmd" not in frame:
                    connection.acknowledge(req_id, frame)

    async def _on_event(self, connection: _RobotConnection, req_id: str, body: object) -> None:
        match body:
            case {
                "msgid": str(event_id),
                "from": {"userid": str(user)},
                "event": {"template_card_event": {"event_key": str(key), "task_id": str(task_id)}},
                **rest,
            } if key != _PLACEHOLDER_BUTTON:
                if rest.get("chattype") == "group":
                    chat = ChatAddress(str(rest.get("chatid")), group=True)
                else:
                    chat = ChatAddress(user)
                press = ButtonPress(common.card_id_in(task_id), user, key, event_id, chat)
                outcome = await self.handle_click(press)
                if not await self._redraw(connection, req_id, task_id, press, outcome):
                    self.notify_in_background(press, outcome)

    async def _redraw(
        self,
        connection: _RobotConnection,
        req_id: str,
        task_id: str,
        press: ButtonPress,
        outcome: ClickOutcome,
    ) -> bool:
        """Shows the outcome on the card, if the clicker is done. Returns True if it did."""
        if not (outcome.clicker_is_done and outcome.content):
            return False
        content = replace(
            outcome.content,
            subtitle=clip(outcome.text, self.size_limits.subtitle),
            buttons={_PLACEHOLDER_BUTTON: "✓" if outcome.verdict.applied else "—"},
        )
        update: JsonObject = {
            "response_type": "update_template_card",
            "template_card": common.template_card(content, self.phrases, task_id),
        }
        # In a group, only a click that ends the request changes the card for everyone. Any other
        # click changes it for the clicker alone, because the others may still need the buttons,
        # and need not see this person's verdict.
        if press.context.group and not (outcome.request_ended and outcome.verdict.applied):
            update["userids"] = [press.account]
        try:
            await connection.send_command("aibot_respond_update_msg", update, req_id)
        except ChannelError:
            return False
        return True

    async def _send_rate_limited(self, to: ChatAddress, kind: str, payload: JsonObject) -> None:
        """Sends a message within the chat's rate limit."""
        self._require_connection()  # Fail before taking a slot of the rate limit.
        await common.take_rate_slot(self.host, to.id)
        await self._send_message(to, kind, payload)

    async def _send_message(self, to: ChatAddress, kind: str, payload: JsonObject) -> None:
        body = {"chatid": to.id, "chat_type": 2 if to.group else 1, "msgtype": kind, kind: payload}
        await self._require_connection().send_command("aibot_send_msg", body)

    def _require_connection(self) -> _RobotConnection:
        if self._connection is None:
            raise TryLater("the robot is not connected", 1000)
        return self._connection
