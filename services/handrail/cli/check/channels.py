"""Checks that each channel can be loaded. With `--send-test`, also sends it a test card."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from handrail.api.responses import RequestView
from handrail.channels import Card, Channel, ChannelError, TryLater, Undeliverable, open_channel
from handrail.channels.i18n import PHRASES
from handrail.channels.interface import adapter_of
from handrail.cli.check.finding import Finding
from handrail.config import Project
from handrail.config.channels import Language
from handrail.engine.context import AppContext, ServiceSettings
from handrail.http_client import HttpClient
from handrail.intervention.console import link_to
from handrail.intervention.delivery.channel_host import ChannelHost
from handrail.store import StoreUnavailable, UnsafeStore

TIMEOUT_SECONDS = 30
_MAX_RETRY_DELAY_MS = 2000  # A send is retried only if the channel asks for at most this delay.


def examine(project: Project) -> list[Finding]:
    findings = []
    for name, settings in project.channels.items():
        try:
            adapter_of(settings)
        except ValueError as error:
            findings.append(Finding(False, f"channel {name}", str(error)))
    return findings


async def send_tests(
    project: Project, fleet: ServiceSettings, public_url: str | None
) -> list[Finding]:
    """Sends a test card through each channel, to each tenant that the channel can reach."""
    if not project.channels:
        return [Finding(False, "test card", "the configuration has no channels")]
    app, http_client = AppContext(project, fleet), HttpClient()
    try:
        await app.store.open()
        hosts = (ChannelHost(app, name, http_client) for name in project.channels)
        found = await asyncio.gather(*(_test_channel(project, host, public_url) for host in hosts))
        return [finding for findings in found for finding in findings]
    except (StoreUnavailable, UnsafeStore):
        return [Finding(False, "test card", "none was sent, because channels need Redis")]
    finally:
        await http_client.close()
        await app.store.close()


async def _test_channel(
    project: Project, host: ChannelHost, public_url: str | None
) -> list[Finding]:
    settings, subject = project.channels[host.name], f"test card in {host.name}"
    tenants = [t for t in project.tenants if t in settings.tenants or host.accounts(t)]
    if not tenants:
        return [Finding(False, subject, "no operator has an account in it, and no tenant a group")]
    cards = [_card(host, tenant, settings.language, public_url) for tenant in tenants]
    try:
        async with _connected(open_channel(settings, host), host) as channel:
            return await asyncio.gather(*(_send(channel, card, subject) for card in cards))
    except (ValueError, ChannelError) as error:
        return [Finding(False, subject, str(error))]


@asynccontextmanager
async def _connected(channel: Channel[Any], host: ChannelHost) -> AsyncIterator[Channel[Any]]:
    """Yields a channel that is ready to send, and closes it afterwards.

    Some channels allow only one connection. Raises Undeliverable if a running intervention service
    holds that connection, because opening another would disconnect the service.
    """
    replica, listening = secrets.token_urlsafe(12), None
    if channel.only_leader_sends:
        if not await host.store.lead(replica, 2 * TIMEOUT_SECONDS * 1000):
            raise Undeliverable(
                "it allows one connection, which an intervention service holds; stop that"
            )
        listening = asyncio.create_task(channel.listen())
    try:
        yield channel
    finally:
        await channel.close()
        if listening:
            listening.cancel()
            await asyncio.wait([listening])
            await host.store.resign(replica)


async def _send(channel: Channel[Any], card: Card, subject: str) -> Finding:
    subject, problem = f"{subject} for {card.tenant}", f"no reply within {TIMEOUT_SECONDS} s"
    with suppress(TimeoutError):
        async with asyncio.timeout(TIMEOUT_SECONDS):
            for _ in range(10):
                try:
                    unreached = (await channel.send(card)).unreached
                except ChannelError as error:
                    problem = str(error)
                    if not (isinstance(error, TryLater) and error.delay <= _MAX_RETRY_DELAY_MS):
                        break
                    await asyncio.sleep(error.delay / 1000)
                else:
                    whom = "its group" if card.tenant in channel.settings.tenants else None
                    problems = "; ".join(f"{who}: {why}" for who, why in unreached.items())
                    sent = f"sent to {whom or ', '.join(card.recipients)}"
                    return Finding(not problems, subject, problems or sent)
    return Finding(False, subject, problem)


def _card(host: ChannelHost, tenant: str, language: Language, public_url: str | None) -> Card:
    """Returns a test card. Its task does not exist, so a click on it decides nothing."""
    task_id, phrases = f"test-{secrets.token_hex(8)}", PHRASES[language]
    request = RequestView(
        request_id=task_id,
        kind="approval",
        tool="handrail check",
        arguments={},
        expires_at=None,
        step="check",
        text=phrases.test.format(answer=phrases.refusals["unknown_task"]),
        decisions=["approve"],
        approvers=[],
        required=1,
        approved_by=[],
    )
    return Card(
        tenant=tenant,
        task_id=task_id,
        agent="check",
        request=request,
        recipients=host.accounts(tenant),
        link=public_url and link_to(public_url, task_id, task_id, language),
    )
