"""The broker's exchanges and queues, and a connection that comes back with all of them."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

import aio_pika
from aio_pika.abc import AbstractChannel, AbstractConnection
from pamqp.common import FieldTable
from tenacity import AsyncRetrying, retry_if_exception_type, wait_random_exponential
from yarl import URL

from handrail.bus.decoding import tolerate_odd_fields

log = logging.getLogger(__name__)

tolerate_odd_fields()

TIMEOUT = 10.0
HEARTBEAT = 10  # A silent broker is left after three. The client's own choice is a minute.
ENTRANCES = ("tasks", "interventions")
QUEUES = (*ENTRANCES, "rejected", "work", "store")

# Past a delivery limit, 20 by default, a quorum queue drops the message.
_KEPT: FieldTable = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}


class BrokerUnavailable(Exception):
    """The broker did not confirm a message, which it may have all the same."""


@dataclass(frozen=True)
class Broker:
    url: str
    namespace: str

    def name(self, part: str) -> str:
        return f"{self.namespace}.{part}"

    async def connect(self, purpose: str) -> AbstractConnection:
        properties: FieldTable = {"connection_name": self.name(purpose)}
        url = URL(self.url)
        url = url.with_query({"heartbeat": HEARTBEAT, **url.query})
        return await aio_pika.connect(url, timeout=TIMEOUT, client_properties=properties)

    async def declare(self, channel: AbstractChannel) -> None:
        """Every service declares all that keeps messages, so that they can start in any order."""
        await channel.declare_exchange(self.name("events"), "topic", durable=True)
        await channel.declare_queue(self.name("rejected"), durable=True, arguments=_KEPT)
        for entrance in map(self.name, ENTRANCES):
            queue = await channel.declare_queue(entrance, durable=True, arguments=_KEPT)
            await queue.bind(await channel.declare_exchange(entrance, "topic", durable=True), "#")


class ReconnectingConnection:
    """One connection with one channel. Whatever goes wrong, it starts over from the beginning.

    Publishing and consuming use separate links, because a broker that is short of memory stops
    reading from publishers, and would not see their acks.
    """

    def __init__(self, broker: Broker, purpose: str) -> None:
        self.broker = broker
        self.up = asyncio.Event()
        self._purpose = purpose
        self._lost = asyncio.Event()
        self._complaint = ""

    async def greet(self, connection: AbstractConnection) -> None:
        """Take up a fresh connection, before its channel is opened."""

    async def prepare(self, channel: AbstractChannel) -> None:
        """Take up a fresh channel."""

    def restart(self, *_: object) -> None:
        if self.up.is_set():  # Otherwise it would cut down the connection that is being made.
            self.up.clear()
            self._lost.set()

    async def run(self) -> NoReturn:
        wait = wait_random_exponential(0.1, max=2)
        while True:
            async for trial in AsyncRetrying(
                retry=retry_if_exception_type(BrokerUnavailable), wait=wait
            ):
                with trial:
                    await self._session()
            self._complain("the connection was lost")
            await asyncio.sleep(0.1)

    async def _session(self) -> None:
        connection = None
        try:
            # In a task of its own, because aiormq reports some losses by cancelling the caller.
            opening = asyncio.create_task(self._open())
            connection = await opening
            self.up.set()
            self._complaint = ""
            await self._lost.wait()
        except (Exception, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            self._complain(str(error) or type(error).__name__)
            raise BrokerUnavailable from error
        finally:
            self.up.clear()
            if connection:
                await _close(connection)

    async def _open(self) -> AbstractConnection:
        connection = await self.broker.connect(self._purpose)
        try:
            async with asyncio.timeout(3 * TIMEOUT):
                await self.greet(connection)
                channel = await connection.channel(on_return_raises=True)
                lost = self._lost = asyncio.Event()
                channel.close_callbacks.add(lambda *_: lost.set())
                underlay = await channel.get_underlay_channel()
                underlay.on_consumer_cancel_callbacks.add(lambda _: lost.set())
                await self.broker.declare(channel)
                await self.prepare(channel)
        except BaseException:
            await _close(connection)
            raise
        return connection

    def _complain(self, cause: str) -> None:
        if cause != self._complaint:
            extra = {"event": "broker_unavailable", "link": self._purpose}
            log.warning("RabbitMQ is unavailable: %s", cause, extra=extra)
        self._complaint = cause


async def _close(connection: AbstractConnection) -> None:
    with suppress(Exception):
        await asyncio.wait_for(connection.close(), 2)
