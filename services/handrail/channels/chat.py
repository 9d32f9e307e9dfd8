"""What the built-in channels share: a copy of the card for each chat, and one answer to a click."""

import asyncio
import logging
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, ClassVar, TypeVar, cast

from msgspec import Struct, convert, to_builtins

from handrail.api.messages import Refusal
from handrail.api.responses import Verdict
from handrail.channels.card_content import CardContent, SizeLimits, clip, render, status_of, visible
from handrail.channels.i18n import PHRASES
from handrail.channels.interface import (
    Card,
    Channel,
    ChannelError,
    Click,
    Closing,
    Host,
    Receipt,
    S,
    TryLater,
    Undeliverable,
)
from handrail.config.channels import GroupedSettings
from handrail.core.model.events import Decision
from handrail.util.hashing import digest
from handrail.util.json import Json
from handrail.util.time import Millis, to_instant

log = logging.getLogger(__name__)

T = TypeVar("T")

WEEK: Millis = 7 * 86_400_000
_WITHOUT_DEADLINE: Millis = 13 * WEEK
_CALLS_AT_ONCE = 8
_ENDED = ("expired", "no_open_request", "finished", "unknown_task")


class Address(Struct, frozen=True):
    id: str
    group: bool = False


class Copy(Struct, frozen=True):
    """A card in one chat."""

    to: Address
    ref: Json  # What the platform needs to find it again.


class Ticket(Struct, frozen=True):
    """What a card's id stands for. Platforms have no room for a task's own."""

    tenant: str
    task_id: str
    request_id: str
    required: int
    face: CardContent


class Press(Struct, frozen=True):
    """A click as the platform reports it."""

    card_id: str
    account: str
    decision: str
    event_id: str
    context: Json = None  # What the platform needs to answer it.
    tenant: str | None = None  # Set if the sender speaks for one tenant only.


class Outcome(Struct, frozen=True):
    verdict: Verdict
    text: str  # For the clicker.
    face: CardContent | None = None
    spent: bool = False  # The buttons are of no more use to the clicker,
    ended: bool = False  # or to anyone.


class Chat(Channel[S]):
    room: ClassVar[SizeLimits]
    patience: ClassVar[float] = 1.5  # Seconds for a verdict; DingTalk allows two in all.

    def __init__(self, settings: S, host: Host) -> None:
        super().__init__(settings, host)
        self.phrases = PHRASES[settings.language]
        self._calls = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._background_tasks: set[asyncio.Task[Any]] = set()

    @abstractmethod
    async def post(self, to: Address, card: Card, face: CardContent) -> Json:
        """Show the card in one chat, and return the copy's `ref`."""

    @abstractmethod
    async def amend(self, copy: Copy, card: Card, face: CardContent, closing: Closing) -> None:
        """Show in one chat how the request ended."""

    async def recount(self, copy: Copy, card: Card, face: CardContent) -> None:
        """Show in one chat how many have approved, and leave the buttons as they are."""

    async def tell(self, press: Press, text: str) -> None:
        """Write to a clicker, outside the answer to the click."""

    async def note(self, press: Press) -> None:
        """Runs before a click is judged, and so before the update that it may cause."""

    def group_of(self, tenant: str) -> str | None:
        return (
            self.settings.groups.get(tenant) if isinstance(self.settings, GroupedSettings) else None
        )

    def status(self, closing: Closing) -> str:
        return status_of(closing, self.settings)

    async def send(self, card: Card) -> Receipt:
        if not (addresses := self._addresses(card)):
            raise Undeliverable(f"no approver has an account in the channel {self.host.name}")
        face, request = render(card, self.settings, self.room), card.request
        ticket = Ticket(card.tenant, card.task_id, request.request_id, request.required, face)
        await self.host.store.set(f"ticket:{card.id}", to_builtins(ticket), self._lifetime(card))

        async def deliver(to: Address) -> Json:
            return to_builtins(Copy(to, await self.post(to, card, face)))

        copies, faults = await self._once_each("copy", card, addresses, deliver)
        if not copies:
            raise _all_of(faults.values())
        recipients = ((name, Address(account)) for name, account in card.recipients.items())
        return Receipt(
            handle=copies, unreached={name: faults[to] for name, to in recipients if to in faults}
        )

    async def update(self, card: Card, handle: Json, closing: Closing) -> None:
        face = render(card, self.settings, self.room)
        await self.host.store.set(f"closed:{card.id}", self.status(closing), WEEK)
        await self._change_each(
            "amended", card, handle, lambda copy: self.amend(copy, card, face, closing)
        )

    async def progress(self, card: Card, handle: Json) -> None:
        face, step = render(card, self.settings, self.room), f"votes{len(card.request.approved_by)}"
        await self._change_each(step, card, handle, lambda copy: self.recount(copy, card, face))

    async def _change_each(
        self, step: str, card: Card, handle: Json, change: Callable[[Copy], Awaitable[None]]
    ) -> None:
        store = self.host.store
        if handle is None:  # The sending never finished, but some may have the card.
            handle = [await store.get(_key("copy", card, to)) for to in self._addresses(card)]
        copies = {copy.to: copy for copy in convert(list(filter(None, handle)), list[Copy])}

        async def amend(to: Address) -> bool:
            await change(copies[to])
            return True

        _, faults = await self._once_each(step, card, list(copies), amend)
        if faults:
            raise _all_of(faults.values())

    async def answer(self, press: Press) -> Outcome:
        """Returns in time whatever the host does. A verdict that comes later is told to them."""
        judging = self.spawn(self._judge(press))
        if (await asyncio.wait([judging], timeout=self.patience))[0]:
            return judging.result()

        async def follow_up() -> None:
            await self._tell_once(press, (await judging).text)

        self.spawn(follow_up())
        return self._without_verdict("pending")

    def write_back(self, press: Press, outcome: Outcome) -> None:
        """For an outcome that the answer to the click cannot carry."""
        if outcome.verdict.reason != "pending":
            self.spawn(self._tell_once(press, outcome.text))

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        chore = asyncio.create_task(work)
        self._background_tasks.add(chore)
        chore.add_done_callback(self._background_tasks.discard)
        return chore

    async def close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                while self._background_tasks:
                    await asyncio.wait(self._background_tasks)
        for chore in self._background_tasks:
            chore.cancel()

    def _addresses(self, card: Card) -> list[Address]:
        if group := self.group_of(card.tenant):
            return [Address(group, group=True)]
        return [Address(account) for account in dict.fromkeys(card.recipients.values())]

    def _lifetime(self, card: Card) -> Millis:
        if deadline := card.request.expires_at:
            return max(to_instant(deadline) - self.host.now(), 0) + WEEK
        return _WITHOUT_DEADLINE

    async def _once_each(
        self,
        step: str,
        card: Card,
        addresses: list[Address],
        action: Callable[[Address], Awaitable[Json]],
    ) -> tuple[list[Json], dict[Address, str]]:
        """Tries every address. After TryLater, those that were served are not served again."""

        async def once(to: Address) -> Json:
            async with self._calls:
                if (result := await self.host.store.get(key := _key(step, card, to))) is None:
                    result = await action(to)
                    await self.host.store.set(key, result, self._lifetime(card))
                return result

        results = await asyncio.gather(*map(once, addresses), return_exceptions=True)
        done, faults = [], {}
        for to, result in zip(addresses, results, strict=True):
            if isinstance(result, Undeliverable):
                faults[to] = str(result)
            elif isinstance(result, BaseException):
                raise result
            else:
                done.append(result)
        return done, faults

    async def _judge(self, press: Press) -> Outcome:
        about = {"channel": self.host.name, "account": press.account}
        try:
            outcome = await self._ask_host(press)
        except TryLater:
            outcome = self._without_verdict("unconfirmed")
        except Exception:
            log.exception("a click could not be judged", extra={"event": "click_failed", **about})
            outcome = self._without_verdict("unconfirmed")
        if reason := outcome.verdict.reason:
            extra = {"event": "click_not_applied", "reason": reason, **about}
            log.info("a click by %r was not applied: %s", press.account, reason, extra=extra)
        return outcome

    async def _ask_host(self, press: Press) -> Outcome:
        stored = await self.host.store.get(f"ticket:{press.card_id}")
        ticket = convert(stored, Ticket) if stored else None
        if ticket is None or press.tenant not in (None, ticket.tenant):
            return self._without_verdict("unknown_card")
        if press.decision not in ticket.face.buttons:
            refusal = Refusal("wrong_decision", "the card has no such button")
            return await self._explain(press, ticket, refusal.verdict())
        await self.note(press)
        click = Click(
            tenant=ticket.tenant,
            task_id=ticket.task_id,
            request_id=ticket.request_id,
            account=press.account,
            decision=cast(Decision, press.decision),
            event_id=digest(self.host.name, press.event_id),
        )
        try:
            verdict = await self.host.click(click)
        except Refusal as refusal:
            verdict = refusal.verdict()
        return await self._explain(press, ticket, verdict)

    async def _explain(self, press: Press, ticket: Ticket, verdict: Verdict) -> Outcome:
        phrases, face, reason = self.phrases, ticket.face, verdict.reason or ""
        if verdict.applied:
            text = phrases.recorded.format(decision=face.buttons[press.decision])
            ended = press.decision != "approve" or ticket.required == 1
            return Outcome(verdict, text, face, spent=True, ended=ended)
        why = clip(visible(verdict.detail or reason), 200)
        text = phrases.refusals.get(reason) or phrases.refused.format(why=why)
        if ended := reason in _ENDED:
            with suppress(TryLater):
                if status := await self.host.store.get(f"closed:{press.card_id}"):
                    text = phrases.refused.format(why=status)
        return Outcome(verdict, text, face, ended or reason == "already_approved", ended)

    def _without_verdict(self, reason: str) -> Outcome:
        return Outcome(Verdict(applied=False, reason=reason), self.phrases.refusals[reason])

    async def _tell_once(self, press: Press, text: str) -> None:
        with suppress(TryLater):  # Without the store, twice is better than never.
            if not await self.host.store.add(f"told:{digest(press.event_id, text)}", 1, 600_000):
                return
        try:
            await self.tell(press, text)
        except ChannelError as error:
            extra = {"event": "clicker_not_told", "channel": self.host.name}
            log.warning("%r could not be told the verdict: %s", press.account, error, extra=extra)


def _key(step: str, card: Card, to: Address) -> str:
    return f"{step}:{digest(card.id, to.id)}"


def _all_of(faults: Iterable[str]) -> Undeliverable:
    return Undeliverable(clip("; ".join(dict.fromkeys(faults)), 500))
