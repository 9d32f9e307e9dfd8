"""Declares the broker's exchanges and queues, and keeps a connection to the broker open."""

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

TIMEOUT_SECONDS = 10.0
# The client drops the connection after three missed heartbeats. Its default interval is a minute,
# so a shorter one is set to notice a dead broker sooner.
HEARTBEAT_SECONDS = 10
INBOUND_QUEUES = ("tasks", "interventions")
QUEUES = (*INBOUND_QUEUES, "rejected", "work", "store")

# A quorum queue drops a message after 20 deliveries by default, so the limit is set out of reach.
_QUORUM_ARGUMENTS: FieldTable = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}


class BrokerUnavailable(Exception):
    """The broker is unreachable, or did not confirm a message that it may still have received."""


@dataclass(frozen=True)
class Broker:
    """Holds a broker's URL, and the namespace that prefixes the fleet's queues and exchanges."""

    url: str
    namespace: str

    def name(self, part: str) -> str:
        """Returns the full name of a queue or exchange, such as `handrail.tasks` for `tasks`."""
        return f"{self.namespace}.{part}"

    async def connect(self, purpose: str) -> AbstractConnection:
        """Opens a connection, which RabbitMQ's tools list as `<namespace>.<purpose>`."""
        properties: FieldTable = {"connection_name": self.name(purpose)}
        url = URL(self.url)
        url = url.with_query({"heartbeat": HEARTBEAT_SECONDS, **url.query})
        return await aio_pika.connect(url, timeout=TIMEOUT_SECONDS, client_properties=properties)

    async def declare(self, channel: AbstractChannel) -> None:
        """Declares the exchanges, and the queues whose messages must not be lost.

        Every service declares all of them, so that the services can start in any order.
        """
        await channel.declare_exchange(self.name("events"), "topic", durable=True)
        await channel.declare_queue(
            self.name("rejected"), durable=True, arguments=_QUORUM_ARGUMENTS
        )
        for name in map(self.name, INBOUND_QUEUES):
            queue = await channel.declare_queue(name, durable=True, arguments=_QUORUM_ARGUMENTS)
            exchange = await channel.declare_exchange(name, "topic", durable=True)
            await queue.bind(exchange, "#")


class ReconnectingConnection:
    """Keeps one connection and one channel open, and reopens both after any failure.

    Publishing and consuming use separate connections. A broker that is short of memory stops
    reading from connections that publish, and would miss a consumer's acks on them.
    """

    def __init__(self, broker: Broker, purpose: str) -> None:
        self.broker = broker
        self.up = asyncio.Event()  # Set while the channel is ready for use.
        self._purpose = purpose
        self._lost = asyncio.Event()
        self._logged_cause = ""

    async def on_connect(self, connection: AbstractConnection) -> None:
        """Lets a subclass use each new connection before the channel is opened."""

    async def on_channel_open(self, channel: AbstractChannel) -> None:
        """Lets a subclass set up each new channel, after the queues have been declared."""

    def restart(self, *_: object) -> None:
        """Makes `run` reconnect, unless it is already doing so."""
        if self.up.is_set():
            self.up.clear()
            self._lost.set()

    async def run(self) -> NoReturn:
        """Keeps the connection open until cancelled, backing off while the broker is down."""
        wait = wait_random_exponential(0.1, max=2)
        while True:
            async for attempt in AsyncRetrying(
                retry=retry_if_exception_type(BrokerUnavailable), wait=wait
            ):
                with attempt:
                    await self._connect_until_lost()
            self._log_outage("the connection was lost")
            await asyncio.sleep(0.1)

    async def _connect_until_lost(self) -> None:
        """Connects, and returns when the connection is lost. Raises BrokerUnavailable."""
        connection = None
        try:
            # aiormq reports some failures by cancelling its caller, so `_open` gets its own task.
            opening = asyncio.create_task(self._open())
            connection = await opening
            self.up.set()
            self._logged_cause = ""
            await self._lost.wait()
        except (Exception, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            self._log_outage(str(error) or type(error).__name__)
            raise BrokerUnavailable from error
        finally:
            self.up.clear()
            if connection:
                await _close(connection)

    async def _open(self) -> AbstractConnection:
        connection = await self.broker.connect(self._purpose)
        try:
            async with asyncio.timeout(3 * TIMEOUT_SECONDS):
                await self.on_connect(connection)
                channel = await connection.channel(on_return_raises=True)
                # Each channel gets its own event, so an old channel's callbacks cannot set it.
                lost = self._lost = asyncio.Event()
                channel.close_callbacks.add(lambda *_: lost.set())
                aiormq_channel = await channel.get_underlay_channel()
                aiormq_channel.on_consumer_cancel_callbacks.add(lambda _: lost.set())
                await self.broker.declare(channel)
                await self.on_channel_open(channel)
        except BaseException:
            await _close(connection)
            raise
        return connection

    def _log_outage(self, cause: str) -> None:
        """Logs why the broker is unavailable, unless the previous attempt had the same cause."""
        if cause != self._logged_cause:
            extra = {"event": "broker_unavailable", "link": self._purpose}
            log.warning("RabbitMQ is unavailable: %s", cause, extra=extra)
        self._logged_cause = cause


async def _close(connection: AbstractConnection) -> None:
    with suppress(Exception):
        await asyncio.wait_for(connection.close(), 2)
