"""Defines `Chat`, the base class of the built-in channels."""

import asyncio
import logging
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, ClassVar, TypeVar, cast

from msgspec import Struct, convert, field, to_builtins

from handrail.api.messages import Refusal
from handrail.api.responses import Verdict
from handrail.channels.card_content import (
    CardContent,
    SizeLimits,
    clip,
    closing_status,
    render,
    visible,
)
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
_LIFETIME_WITHOUT_DEADLINE: Millis = 13 * WEEK
_MAX_CONCURRENT_SENDS = 8
_REASONS_REQUEST_ENDED = ("expired", "no_open_request", "finished", "unknown_task")


class ChatAddress(Struct, frozen=True):
    """Identifies a chat: a person's account, or a group."""

    id: str
    group: bool = False


class PostedCard(Struct, frozen=True):
    """Identifies the copy of a card that was posted in one chat."""

    to: ChatAddress
    ref: Json  # What `Chat.post` returned, such as the platform's message id.


class StoredCard(Struct, frozen=True):
    """Maps a card's id to its request, because a button has no room for a task's id.

    It is stored under the key `ticket:<card id>`.
    """

    tenant: str
    task_id: str
    request_id: str
    required: int  # How many people must approve.
    content: CardContent = field(name="face")


class ButtonPress(Struct, frozen=True):
    """Holds a click as the platform reports it, before the card's request is looked up."""

    card_id: str
    account: str
    decision: str
    event_id: str
    context: Json = None  # Whatever the subclass needs to reply to the click.
    tenant: str | None = None  # If set, the click is valid only on this tenant's cards.


class ClickOutcome(Struct, frozen=True):
    """Holds the verdict on a click, and what to show to the person who clicked."""

    verdict: Verdict
    text: str  # The message for the person who clicked.
    content: CardContent | None = None
    clicker_is_done: bool = False  # Whether the clicker has nothing left to decide on this card.
    request_ended: bool = False  # Whether the request is closed for everyone.


class Chat(Channel[S]):
    """Renders cards, posts one copy in each chat, and answers clicks before the platform times out.

    A subclass sets `size_limits`, and implements `post` and `show_closing`. It may override
    `show_progress`, `notify_clicker`, `record_click` and `group_of`. It authenticates each click,
    and passes it to `handle_click`.
    """

    size_limits: ClassVar[SizeLimits]
    """How much text each part of a card can hold on this platform."""
    verdict_timeout_seconds: ClassVar[float] = 1.5
    """How long `handle_click` waits for a verdict. DingTalk needs a response within 2 seconds."""

    def __init__(self, settings: S, host: Host) -> None:
        super().__init__(settings, host)
        self.phrases = PHRASES[settings.language]
        self._send_slots = asyncio.Semaphore(_MAX_CONCURRENT_SENDS)
        self._background_tasks: set[asyncio.Task[Any]] = set()

    @abstractmethod
    async def post(self, to: ChatAddress, card: Card, content: CardContent) -> Json:
        """Posts the card in one chat, and returns what is needed to find that copy again."""

    @abstractmethod
    async def show_closing(
        self, copy: PostedCard, card: Card, content: CardContent, closing: Closing
    ) -> None:
        """Shows in one chat how the request ended."""

    async def show_progress(self, copy: PostedCard, card: Card, content: CardContent) -> None:
        """Shows in one chat how many have approved, and leaves the buttons as they are."""

    async def notify_clicker(self, press: ButtonPress, text: str) -> None:
        """Sends text to the person who clicked, separately from the response to the click."""

    async def record_click(self, press: ButtonPress) -> None:
        """Lets a subclass store details of a click that it needs when it updates the card.

        This runs before the click is submitted, and so before any update that the click causes.
        """

    def group_of(self, tenant: str) -> str | None:
        """Returns the tenant's group chat, or None if each approver gets a direct message."""
        if isinstance(self.settings, GroupedSettings):
            return self.settings.groups.get(tenant)
        return None

    def closing_status(self, closing: Closing) -> str:
        """Returns the line that says how a request ended, such as "Approved by Alice"."""
        return closing_status(closing, self.settings)

    async def send(self, card: Card) -> Receipt:
        if not (addresses := self._addresses(card)):
            raise Undeliverable(f"no approver has an account in the channel {self.host.name}")
        content = render(card, self.settings, self.size_limits)
        request = card.request
        stored_card = StoredCard(
            card.tenant, card.task_id, request.request_id, request.required, content
        )
        await self.host.store.set(
            f"ticket:{card.id}", to_builtins(stored_card), self._lifetime(card)
        )

        async def deliver(to: ChatAddress) -> Json:
            return to_builtins(PostedCard(to, await self.post(to, card, content)))

        copies, errors = await self._once_per_address("copy", card, addresses, deliver)
        if not copies:
            raise _combined_error(errors.values())
        recipients = ((name, ChatAddress(account)) for name, account in card.recipients.items())
        return Receipt(
            handle=copies, unreached={name: errors[to] for name, to in recipients if to in errors}
        )

    async def update(self, card: Card, handle: Json, closing: Closing) -> None:
        content = render(card, self.settings, self.size_limits)
        await self.host.store.set(f"closed:{card.id}", self.closing_status(closing), WEEK)
        await self._change_each(
            "amended", card, handle, lambda copy: self.show_closing(copy, card, content, closing)
        )

    async def progress(self, card: Card, handle: Json) -> None:
        content = render(card, self.settings, self.size_limits)
        operation = f"votes{len(card.request.approved_by)}"
        await self._change_each(
            operation, card, handle, lambda copy: self.show_progress(copy, card, content)
        )

    async def _change_each(
        self,
        operation: str,
        card: Card,
        handle: Json,
        change: Callable[[PostedCard], Awaitable[None]],
    ) -> None:
        """Applies a change once to every copy of the card."""
        store = self.host.store
        if handle is None:  # `send` never finished, but it may have reached some chats.
            handle = [
                await store.get(_result_key("copy", card, to)) for to in self._addresses(card)
            ]
        copies = {copy.to: copy for copy in convert(list(filter(None, handle)), list[PostedCard])}

        async def change_copy(to: ChatAddress) -> bool:
            await change(copies[to])
            return True

        _, errors = await self._once_per_address(operation, card, list(copies), change_copy)
        if errors:
            raise _combined_error(errors.values())

    async def handle_click(self, press: ButtonPress) -> ClickOutcome:
        """Submits a click, and returns its outcome within `verdict_timeout_seconds` seconds.

        If the verdict takes longer, the outcome is "pending", and `notify_clicker` sends the
        verdict later.
        """
        judging = self.spawn(self._judge(press))
        if (await asyncio.wait([judging], timeout=self.verdict_timeout_seconds))[0]:
            return judging.result()

        async def follow_up() -> None:
            await self._notify_once(press, (await judging).text)

        self.spawn(follow_up())
        return self._without_verdict("pending")

    def notify_in_background(self, press: ButtonPress, outcome: ClickOutcome) -> None:
        """Sends the outcome as a separate message. Use it if the click's response cannot show it.

        A "pending" outcome is not sent, because `handle_click` sends the verdict when it arrives.
        """
        if outcome.verdict.reason != "pending":
            self.spawn(self._notify_once(press, outcome.text))

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Starts a background task, which `close` waits for briefly and then cancels."""
        task = asyncio.create_task(work)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        return task

    async def close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                while self._background_tasks:
                    await asyncio.wait(self._background_tasks)
        for task in self._background_tasks:
            task.cancel()

    def _addresses(self, card: Card) -> list[ChatAddress]:
        if group := self.group_of(card.tenant):
            return [ChatAddress(group, group=True)]
        return [ChatAddress(account) for account in dict.fromkeys(card.recipients.values())]

    def _lifetime(self, card: Card) -> Millis:
        """Returns how long the shared store keeps the `StoredCard` and the record of each copy."""
        if deadline := card.request.expires_at:
            return max(to_instant(deadline) - self.host.now(), 0) + WEEK
        return _LIFETIME_WITHOUT_DEADLINE

    async def _once_per_address(
        self,
        operation: str,
        card: Card,
        addresses: list[ChatAddress],
        action: Callable[[ChatAddress], Awaitable[Json]],
    ) -> tuple[list[Json], dict[ChatAddress, str]]:
        """Runs the action for each address, skipping those for which it has already succeeded.

        Returns the results, and the error of each undeliverable address. Any other error, such as
        TryLater, is raised after all addresses have been tried. Results are stored under the name
        `operation`, so that a retry on any replica sends no duplicates.
        """

        async def once(to: ChatAddress) -> Json:
            async with self._send_slots:
                key = _result_key(operation, card, to)
                result = await self.host.store.get(key)
                if result is None:
                    result = await action(to)
                    await self.host.store.set(key, result, self._lifetime(card))
                return result

        results = await asyncio.gather(*map(once, addresses), return_exceptions=True)
        done = []
        errors = {}
        for to, result in zip(addresses, results, strict=True):
            if isinstance(result, Undeliverable):
                errors[to] = str(result)
            elif isinstance(result, BaseException):
                raise result
            else:
                done.append(result)
        return done, errors

    async def _judge(self, press: ButtonPress) -> ClickOutcome:
        """Returns the click's outcome. After any error, it asks the person to click again."""
        log_fields = {"channel": self.host.name, "account": press.account}
        try:
            outcome = await self._submit_click(press)
        except TryLater:
            outcome = self._without_verdict("unconfirmed")
        except Exception:
            log.exception(
                "a click could not be judged", extra={"event": "click_failed", **log_fields}
            )
            outcome = self._without_verdict("unconfirmed")
        if reason := outcome.verdict.reason:
            extra = {"event": "click_not_applied", "reason": reason, **log_fields}
            log.info("a click by %r was not applied: %s", press.account, reason, extra=extra)
        return outcome

    async def _submit_click(self, press: ButtonPress) -> ClickOutcome:
        """Looks up the card's request, checks the button, and submits the click to the host."""
        stored = await self.host.store.get(f"ticket:{press.card_id}")
        stored_card = convert(stored, StoredCard) if stored else None
        if stored_card is None or press.tenant not in (None, stored_card.tenant):
            return self._without_verdict("unknown_card")
        if press.decision not in stored_card.content.buttons:
            refusal = Refusal("wrong_decision", "the card has no such button")
            return await self._outcome_of(press, stored_card, refusal.verdict())
        await self.record_click(press)
        click = Click(
            tenant=stored_card.tenant,
            task_id=stored_card.task_id,
            request_id=stored_card.request_id,
            account=press.account,
            decision=cast(Decision, press.decision),
            event_id=digest(self.host.name, press.event_id),
        )
        try:
            verdict = await self.host.click(click)
        except Refusal as refusal:
            verdict = refusal.verdict()
        return await self._outcome_of(press, stored_card, verdict)

    async def _outcome_of(
        self, press: ButtonPress, stored_card: StoredCard, verdict: Verdict
    ) -> ClickOutcome:
        """Returns the message for a verdict, and says who still needs the card's buttons."""
        phrases = self.phrases
        content = stored_card.content
        reason = verdict.reason or ""
        if verdict.applied:
            text = phrases.recorded.format(decision=content.buttons[press.decision])
            ended = press.decision != "approve" or stored_card.required == 1
            return ClickOutcome(verdict, text, content, clicker_is_done=True, request_ended=ended)
        detail = clip(visible(verdict.detail or reason), 200)
        text = phrases.refusals.get(reason) or phrases.refused.format(why=detail)
        if ended := reason in _REASONS_REQUEST_ENDED:
            with suppress(TryLater):
                if status := await self.host.store.get(f"closed:{press.card_id}"):
                    text = phrases.refused.format(why=status)
        is_done = ended or reason == "already_approved"
        return ClickOutcome(verdict, text, content, clicker_is_done=is_done, request_ended=ended)

    def _without_verdict(self, reason: str) -> ClickOutcome:
        return ClickOutcome(Verdict(applied=False, reason=reason), self.phrases.refusals[reason])

    async def _notify_once(self, press: ButtonPress, text: str) -> None:
        """Sends the text to the person who clicked, unless it was sent for this click already."""
        with suppress(TryLater):  # If the store is down, a duplicate is better than silence.
            if not await self.host.store.add(f"told:{digest(press.event_id, text)}", 1, 600_000):
                return
        try:
            await self.notify_clicker(press, text)
        except ChannelError as error:
            extra = {"event": "clicker_not_told", "channel": self.host.name}
            log.warning("%r could not be told the verdict: %s", press.account, error, extra=extra)


def _result_key(operation: str, card: Card, to: ChatAddress) -> str:
    return f"{operation}:{digest(card.id, to.id)}"


def _combined_error(errors: Iterable[str]) -> Undeliverable:
    """Combines several error messages into one error."""
    return Undeliverable(clip("; ".join(dict.fromkeys(errors)), 500))
