"""Defines what a channel must do, and what it may ask of its host, the intervention service."""

from abc import ABC, abstractmethod
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar

from pydantic import Field

from handrail.api.responses import Outgoing, RequestView, Verdict
from handrail.config.channels import ChannelSettings
from handrail.core.model.events import Decision
from handrail.util.hashing import digest
from handrail.util.json import Json
from handrail.util.time import Instant, Millis

if TYPE_CHECKING:
    from aiohttp import web

    from handrail.http_client import HttpClient

S = TypeVar("S", bound=ChannelSettings)


class ChannelError(Exception):
    """Reports a channel's failure. Put no secret in the message: it is logged and journalled."""


class TryLater(ChannelError):
    """Reports an outage or a rate limit. The same operation is safe to repeat after `delay`."""

    def __init__(self, reason: str, delay: Millis = 5000) -> None:
        super().__init__(reason)
        self.delay = delay


class Undeliverable(ChannelError):
    """Reports a failure that will recur until someone changes the set-up."""


class Card(Outgoing, frozen=True):
    """Holds a request, and what a channel needs to show it to the approvers."""

    tenant: str
    task_id: str
    agent: str
    request: RequestView
    recipients: dict[str, str]
    """The account in this channel of each operator who is to get the card, by operator."""
    buttons: dict[str, str] = Field(default_factory=dict)
    """Custom button labels, by decision. They replace the default labels."""
    link: str | None = None
    """The URL of the request's page in the console. A visitor must sign in there."""
    reminder: bool = False

    @property
    def id(self) -> str:
        """Returns an id that is the same on every attempt to send. A reminder has its own id."""
        return digest(self.tenant, self.task_id, self.request.request_id, self.reminder)


class Receipt(Outgoing, frozen=True):
    """Holds the result of sending a card."""

    handle: Json = None
    """Any JSON that the channel needs to find the card again. It is passed to `update`."""
    unreached: dict[str, str] = Field(default_factory=dict)
    """The operators who did not get the card, and why."""


class Closing(Outgoing, frozen=True):
    """Says how a request ended, and who decided it."""

    how: Literal[Decision, "not_happened", "expired", "withdrawn"]
    by: list[str] = Field(default_factory=list)


class Click(Outgoing, frozen=True):
    """Reports a click on a card's button.

    The platform has authenticated the account. The host checks whether that person may decide.
    """

    tenant: str
    task_id: str
    request_id: str
    account: str
    decision: Decision
    event_id: str
    """An id that stays the same when the platform reports one click several times."""


class SharedStore(Protocol):
    """Stores one channel's keys for all replicas. Each method raises TryLater in an outage."""

    async def get(self, key: str) -> Json:
        """Returns the key's value, or None if the key is absent."""

    async def set(self, key: str, value: Json, lifetime: Millis) -> None: ...

    async def add(self, key: str, value: Json, lifetime: Millis) -> bool:
        """Sets the key only if it is absent. Returns True if it set the key."""


class Host(Protocol):
    """Gives a channel access to the service that runs it."""

    @property
    def name(self) -> str:
        """Returns the channel's name in the configuration."""

    @property
    def http_client(self) -> "HttpClient": ...

    @property
    def store(self) -> SharedStore: ...

    def now(self) -> Instant: ...

    async def click(self, click: Click) -> Verdict:
        """Submits the click as an intervention, and returns the verdict.

        Raises TryLater if it is not known whether the click was recorded.
        """


class Channel(ABC, Generic[S]):
    """Adapts one chat service. Every intervention replica has its own instance of each channel."""

    listens = False
    """If True, one replica at a time (the leader) runs `listen`."""
    only_leader_sends = False
    """If True, `send` and `update` work only on the leader, and raise TryLater elsewhere."""

    def __init__(self, settings: S, host: Host) -> None:
        self.settings = settings
        self.host = host

    @abstractmethod
    async def send(self, card: Card) -> Receipt:
        """Sends the card to its recipients. It may be called more than once for a card.

        Raises TryLater, or Undeliverable if nobody can get the card.
        """

    @abstractmethod
    async def update(self, card: Card, handle: Json, closing: Closing) -> None:
        """Shows how the card's request ended. It may be repeated, and raises as `send` does.

        `handle` comes from the card's receipt, and is None if `send` never returned one.
        """

    async def progress(self, card: Card, handle: Json) -> None:
        """Shows that someone has approved, and that the request needs further approvals.

        Like `update`, it may be repeated, may get None as `handle`, and raises as `send` does.
        """
        return

    async def callback(self, request: "web.Request") -> "web.Response":
        """Answers an HTTP request to /v1/channels/<name>, which it must authenticate itself."""
        from aiohttp import web

        return web.Response(status=404, text="this channel takes no callbacks")

    async def listen(self) -> None:
        """Keeps a connection to the platform open, reconnecting as needed, until cancelled."""
        return

    async def close(self) -> None:
        """Finishes handling the clicks that are in progress."""
        return


def open_channel(settings: ChannelSettings, host: Host) -> Channel[Any]:
    """Creates the channel, without any I/O. Raises ValueError if its class cannot be loaded."""
    return adapter_of(settings)(settings, host)


def adapter_of(settings: ChannelSettings) -> type[Channel[Any]]:
    """Imports and returns the channel's class. Raises ValueError if it is missing or unsuitable."""
    try:
        adapter = resolve_name(settings.adapter)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot load {settings.adapter}: {error}") from None
    if not (isinstance(adapter, type) and issubclass(adapter, Channel)):
        raise ValueError(f"{settings.adapter} is not a subclass of handrail.channels.Channel")
    if missing := sorted(adapter.__abstractmethods__):
        raise ValueError(f"{settings.adapter} must define {' and '.join(missing)}")
    return adapter
