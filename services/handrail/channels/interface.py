"""What a channel does, and what it may ask of the service that hosts it."""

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
    """Its message is fit for a log and for the task: it holds no secret."""


class TryLater(ChannelError):
    """An outage or a rate limit. The same call is safe to make again after `delay`."""

    def __init__(self, reason: str, delay: Millis = 5000) -> None:
        super().__init__(reason)
        self.delay = delay


class Undeliverable(ChannelError):
    """Trying again will not help until someone changes something."""


class Card(Outgoing, frozen=True):
    """A request on its way to people."""

    tenant: str
    task_id: str
    agent: str
    request: RequestView
    recipients: dict[str, str]
    """Each operator's account in this channel."""
    buttons: dict[str, str] = Field(default_factory=dict)
    """Labels by decision, in place of the usual ones."""
    link: str | None = None
    """The request's page, which authenticates its visitor."""
    reminder: bool = False

    @property
    def id(self) -> str:
        return digest(self.tenant, self.task_id, self.request.request_id, self.reminder)


class Receipt(Outgoing, frozen=True):
    handle: Json = None
    """Whatever `update` will need."""
    unreached: dict[str, str] = Field(default_factory=dict)
    """The operators who did not get the card, and why."""


class Closing(Outgoing, frozen=True):
    """How a request ended."""

    how: Literal[Decision, "not_happened", "expired", "withdrawn"]
    by: list[str] = Field(default_factory=list)


class Click(Outgoing, frozen=True):
    """The platform vouches for the account. Whether it may decide is for the host to judge."""

    tenant: str
    task_id: str
    request_id: str
    account: str
    decision: Decision
    event_id: str
    """The same on every delivery of one click."""


class SharedStore(Protocol):
    """One channel's keys, seen by all replicas. Raises TryLater when it is unavailable."""

    async def get(self, key: str) -> Json:
        """None if the key is absent."""

    async def set(self, key: str, value: Json, lifetime: Millis) -> None: ...

    async def add(self, key: str, value: Json, lifetime: Millis) -> bool:
        """Set the key if it is absent, and say whether it was."""


class Host(Protocol):
    """The service, as one channel sees it."""

    @property
    def name(self) -> str:
        """The channel's name in the configuration."""

    @property
    def http_client(self) -> "HttpClient": ...

    @property
    def store(self) -> SharedStore: ...

    def now(self) -> Instant: ...

    async def click(self, click: Click) -> Verdict:
        """Raises TryLater if it is not known whether the click was recorded."""


class Channel(ABC, Generic[S]):
    """Every intervention replica has one instance of each channel."""

    listens = False
    """One replica at a time, the leader, must run `listen`."""
    only_leader_sends = False
    """On other replicas, `send` and `update` raise TryLater."""

    def __init__(self, settings: S, host: Host) -> None:
        self.settings, self.host = settings, host

    @abstractmethod
    async def send(self, card: Card) -> Receipt:
        """Called at least once per card. Raises TryLater, or Undeliverable if nobody got it."""

    @abstractmethod
    async def update(self, card: Card, handle: Json, closing: Closing) -> None:
        """Called at least once, and raises as `send` does. Without a receipt, `handle` is None."""

    async def progress(self, card: Card, handle: Json) -> None:
        """Someone has approved, and more must. Called and raises as `update` does."""
        return

    async def callback(self, request: "web.Request") -> "web.Response":
        """Answers any request to /v1/channels/<name>, and must authenticate it."""
        from aiohttp import web

        return web.Response(status=404, text="this channel takes no callbacks")

    async def listen(self) -> None:
        """Holds a connection, and reconnects, until it is cancelled."""
        return

    async def close(self) -> None:
        """Finishes with the clicks that are in hand."""
        return


def open_channel(settings: ChannelSettings, host: Host) -> Channel[Any]:
    """Does no I/O. Raises as `adapter_of` does."""
    return adapter_of(settings)(settings, host)


def adapter_of(settings: ChannelSettings) -> type[Channel[Any]]:
    """Raises ValueError if a user's own channel cannot be loaded."""
    try:
        adapter = resolve_name(settings.adapter)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot load {settings.adapter}: {error}") from None
    if not (isinstance(adapter, type) and issubclass(adapter, Channel)):
        raise ValueError(f"{settings.adapter} is not a subclass of handrail.channels.Channel")
    if missing := sorted(adapter.__abstractmethods__):
        raise ValueError(f"{settings.adapter} must define {' and '.join(missing)}")
    return adapter
