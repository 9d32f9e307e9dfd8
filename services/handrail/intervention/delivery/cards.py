"""Sends and updates a task's cards in one channel, so that they match its journal."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from handrail.api.views import view
from handrail.channels import Card, Channel, ChannelError, Closing, TryLater, Undeliverable
from handrail.core import requests
from handrail.core.model import events as ev
from handrail.core.model.flow import REQUESTER
from handrail.engine.context import AppContext
from handrail.engine.task_handle import TaskHandle
from handrail.intervention.console import link_to
from handrail.intervention.delivery.card_history import CardHistory, histories
from handrail.intervention.delivery.channel_manager import ChannelManager
from handrail.store import retry_while_unavailable
from handrail.store.journal import JournalSlice
from handrail.telemetry.deliveries import CARD_UPDATES, CARDS
from handrail.util.text import shorten
from handrail.util.time import Millis

log = logging.getLogger(__name__)

T = TypeVar("T")

UPDATE_WINDOW: Millis = 6 * 3_600_000  # A closed request's card is updated for at most this long.
MAX_RECORDED_DELAYS = 10  # This caps the failed attempts that one card adds to a journal.


class Cards:
    """Delivers cards through the channel called `name`."""

    def __init__(
        self, app: AppContext, channels: ChannelManager, name: str, public_url: str | None
    ) -> None:
        self._app, self._channels, self._name, self._public_url = app, channels, name, public_url
        self._host = channels.host(name)

    async def sync(self, task: TaskHandle, journal: JournalSlice) -> None:
        """Sends the cards that are missing, and updates those that are out of date.

        One failure does not stop the others. At the end, raises TryLater if any should be retried.
        """
        delays: list[TryLater] = []
        for history in histories(journal.events, self._name):
            actions = [] if history.closing else [partial(self._send, task, history)]
            actions += (partial(self._update, history, r) for r in {False, history.task.reminded})
            for action in actions:
                try:
                    await action()
                except TryLater as delay:
                    delays.append(delay)
        if delays:
            raise min(delays, key=lambda error: error.delay)

    async def _send(self, task: TaskHandle, history: CardHistory) -> None:
        """Sends an open request's card, and records the outcome in the journal.

        Once a reminder is due, it is sent in place of a first card that has not been delivered.
        """
        request, reminder = history.request, history.task.reminded
        if history.receipt(reminder) or requests.has_expired(request, self._app.now()):
            return
        assert request.call
        current_approvers = requests.approvers(
            task.flow, history.task, history.task.calls[request.call]
        )
        named = self._expand_approvers(current_approvers, history)
        card = self._card(history, reminder, named)
        try:
            receipt = await self._call_channel(lambda channel: channel.send(card))
        except ChannelError as error:
            is_transient = isinstance(error, TryLater)
            CARDS.labels(self._name, "delayed" if is_transient else "undeliverable").inc()
            report = ev.CardSent(
                request_id=request.id,
                channel=self._name,
                reminder=reminder,
                handle=None,
                problem=shorten(str(error)),
                will_retry=is_transient,
            )
            await self._record(task, history, report)
            if is_transient:
                raise
            return
        unreached = self._without_account(card, named) | receipt.unreached
        CARDS.labels(self._name, "partial" if unreached else "sent").inc()
        problem = shorten("; ".join(f"{who}: {why}" for who, why in unreached.items()), 1000)
        report = ev.CardSent(request.id, self._name, reminder, receipt.handle, problem or None)
        await self._record(task, history, report)

    async def _record(self, task: TaskHandle, history: CardHistory, report: ev.CardSent) -> None:
        """Commits `report` to the journal.

        A failure that will be retried is left out if the same problem is already recorded, or if
        the card has `MAX_RECORDED_DELAYS` reports already.
        """
        earlier = [r.problem for r in history.reports if r.reminder == report.reminder]
        if report.will_retry and (report.problem in earlier or len(earlier) >= MAX_RECORDED_DELAYS):
            return
        if report.problem:
            self._warn("card_undelivered", task.ref, report.problem)
        events = [ev.stamp(report, self._app.now())]

        async def commit() -> None:
            # If Redis stored the report but its reply was lost, the retry sees a conflict and
            # commits again. So a report may be stored twice.
            while not await task.commit(events, "stay"):
                pass

        await retry_while_unavailable(commit)

    async def _update(self, history: CardHistory, reminder: bool) -> None:
        """Updates a card to show the approvals so far, or how its request was closed."""
        receipt, closing, votes = history.receipt(reminder), history.closing, history.approved_by
        if closing is None and not (votes and receipt):
            return
        if closing and self._app.now() > history.closed_at + UPDATE_WINDOW:
            return
        card = self._card(
            history, reminder, self._expand_approvers(history.request.approvers, history)
        )
        sent_key = f"updated:{card.id}:{'closed' if closing else len(votes)}"
        if await self._host.store.get(sent_key):
            return
        try:
            await self._call_channel(lambda channel: _send_update(channel, card, receipt, closing))
            CARD_UPDATES.labels(self._name, "sent").inc()
        except ChannelError as error:
            is_transient = isinstance(error, TryLater)
            CARD_UPDATES.labels(self._name, "delayed" if is_transient else "undeliverable").inc()
            self._warn("card_not_updated", f"{card.tenant}:{card.task_id}", str(error))
            if is_transient:
                raise
        await self._host.store.set(sent_key, True, 2 * UPDATE_WINDOW)

    async def _call_channel(self, call: Callable[[Channel[Any]], Awaitable[T]]) -> T:
        """Calls the channel, and turns any unexpected exception into TryLater."""
        try:
            return await call(self._channels.channel(self._name))
        except (TryLater, Undeliverable):
            raise
        except Exception as error:
            log.exception("channel %s failed", self._name, extra={"event": "channel_broke"})
            # The exception's message may hold a secret, so the journal gets only its type.
            raise TryLater(f"the channel raised {type(error).__name__}; see the log") from None

    def _expand_approvers(self, names: tuple[str, ...], history: CardHistory) -> list[str] | None:
        """Expands groups and the requester into people. Returns None if any operator may decide."""
        accepted = history.task.accepted
        tenant = self._app.project.tenants.get(accepted.tenant)
        groups = {**(tenant.groups if tenant else {}), REQUESTER: [accepted.requester or REQUESTER]}
        return [who for name in names for who in groups.get(name, [name])] if names else None

    def _card(self, history: CardHistory, reminder: bool, named: list[str] | None) -> Card:
        accepted, request = history.task.accepted, history.request
        accounts = self._host.accounts(accepted.tenant)
        settings = self._app.project.channels.get(self._name)
        (shown,) = view(history.task, "waiting").requests
        link = None
        if self._public_url and settings:
            link = link_to(self._public_url, accepted.task_id, request.id, settings.language)
        voted = history.approved_by if reminder and not history.closing else ()
        return Card(
            tenant=accepted.tenant,
            task_id=accepted.task_id,
            agent=accepted.agent,
            request=shown.model_copy(update={"request_id": request.id, "undelivered": None}),
            recipients={
                who: account
                for who, account in accounts.items()
                if (named is None or who in named) and who not in voted
            },
            buttons=request.buttons,
            link=link,
            reminder=reminder,
        )

    def _without_account(self, card: Card, named: list[str] | None) -> dict[str, str]:
        """Returns a problem for each named approver who has no account in this channel."""
        settings = self._app.project.channels.get(self._name)
        if settings and card.tenant in settings.tenants:  # A group chat needs no accounts.
            return {}
        accounts = self._host.accounts(card.tenant)
        return {
            who: f"has no account in {self._name}" for who in named or () if who not in accounts
        }

    def _warn(self, event: str, ref: str, problem: str) -> None:
        extra = {"event": event, "channel": self._name, "task": ref}
        log.warning("a card in %s: %s", self._name, problem, extra=extra)


def _send_update(
    channel: Channel[Any], card: Card, receipt: ev.CardSent | None, closing: Closing | None
) -> Awaitable[None]:
    handle = receipt.handle if receipt else None
    return channel.update(card, handle, closing) if closing else channel.progress(card, handle)
