"""Keeps this replica's channels open and in step with the configuration.

Some channels listen on a connection to their chat service. Only one replica may hold that
connection, so the replicas elect a leader for each such channel.
"""

import asyncio
import logging
import secrets
from contextlib import suppress
from typing import Any, NoReturn

from aiohttp import web

from handrail.channels import Channel, TryLater, open_channel
from handrail.engine.context import AppContext
from handrail.http_client import HttpClient
from handrail.intervention.delivery.channel_host import ChannelHost
from handrail.intervention.delivery.exclusive import LockLost, while_held
from handrail.store import StoreUnavailable
from handrail.telemetry.deliveries import LEADING

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5


class ChannelManager:
    def __init__(self, app: AppContext, http_client: HttpClient) -> None:
        self._app, self._http_client = app, http_client
        self._channels: dict[str, Channel[Any]] = {}
        self._elections: dict[str, asyncio.Task[NoReturn]] = {}
        self._leading: set[str] = set()
        self._problems: dict[str, str] = {}
        self._configured = app.project.channels
        for name in self._configured:
            self._open(name)

    def host(self, name: str) -> ChannelHost:
        return ChannelHost(self._app, name, self._http_client)

    def channel(self, name: str) -> Channel[Any]:
        """Returns the open channel called `name`.

        Raises TryLater if there is none, because a reload of the configuration may yet add it.
        """
        if name not in self._channels:
            raise TryLater(self._problems.get(name, f"there is no channel {name}"))
        return self._channels[name]

    def led_elsewhere(self) -> list[str]:
        """Lists the channels on which only the leader can send, and which another replica leads."""
        exclusive = (name for name, channel in self._channels.items() if channel.only_leader_sends)
        return [name for name in exclusive if name not in self._leading]

    async def callback(self, request: web.Request) -> web.Response:
        """Passes an HTTP callback from a chat service to its channel."""
        if not (channel := self._channels.get(request.match_info["name"])):
            raise web.HTTPNotFound
        return await channel.callback(request)

    async def run(self) -> NoReturn:
        """Reopens channels whose settings change, and tries to lead each one that listens."""
        while True:
            before, self._configured = self._configured, self._app.project.channels
            for name in {*before, *self._configured}:
                if before.get(name) != self._configured.get(name):
                    await self._close(name)
                    if name in self._configured:
                        self._open(name)
            for name, channel in self._channels.items():
                if channel.listens and name not in self._elections:
                    self._elections[name] = asyncio.create_task(self._run_election(name, channel))
            await asyncio.sleep(POLL_SECONDS)

    async def close(self) -> None:
        await asyncio.gather(*map(self._close, list(self._channels)))

    def _open(self, name: str) -> None:
        try:
            self._channels[name] = open_channel(self._configured[name], self.host(name))
        except Exception as error:  # A broken custom channel must not stop the whole service.
            self._problems[name] = f"the channel {name} could not be opened; see the log"
            log.exception("channel %s: %s", name, error, extra={"event": "channel_not_opened"})

    async def _close(self, name: str) -> None:
        self._problems.pop(name, None)
        try:
            if channel := self._channels.pop(name, None):
                # The channel closes first, because its last replies need the listener's connection.
                await channel.close()
        finally:
            if election := self._elections.pop(name, None):
                election.cancel()
                await asyncio.wait([election])

    async def _run_election(self, name: str, channel: Channel[Any]) -> NoReturn:
        """Keeps trying to become the channel's leader, and listens for as long as it leads."""
        store, lease = self.host(name).store, self._app.settings.lease
        replica = secrets.token_urlsafe(12)
        try:
            while True:
                try:
                    if await store.lead(replica, lease):
                        listening = self._listen(name, channel)
                        await while_held(listening, lambda: store.lead(replica, lease), lease)
                except (StoreUnavailable, LockLost):
                    pass
                except Exception:
                    extra = {"event": "listener_broke"}
                    log.exception("the listener of channel %s failed", name, extra=extra)
                await asyncio.sleep(POLL_SECONDS)
        finally:
            with suppress(StoreUnavailable):
                await store.resign(replica)

    async def _listen(self, name: str, channel: Channel[Any]) -> None:
        log.info("this replica leads the channel %s", name, extra={"event": "channel_led"})
        self._leading.add(name)
        try:
            with LEADING.labels(name).track_inprogress():
                await channel.listen()
        finally:
            self._leading.discard(name)
