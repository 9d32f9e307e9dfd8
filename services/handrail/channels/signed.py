"""Sends Standard Webhooks, to the URLs that a tenant allows and to no other."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime

import standardwebhooks
from yarl import URL

from handrail.channels.api import exchange
from handrail.channels.interface import TryLater, Undeliverable
from handrail.config.channels import Webhooks
from handrail.http_client import HttpClient

TIMEOUT = 15_000

# What servers disagree about, and so could lead out of an allowed path or to another host.
_AMBIGUOUS = re.compile(r"[\\;]|%(2f|5c|25|3b|[01])|[^!-~]", re.IGNORECASE)


def allows(webhooks: Webhooks, url: str) -> bool:
    return is_under(webhooks.allow, url)


def is_under(prefixes: Iterable[str], url: str) -> bool:
    try:
        target = URL(url)
        if _AMBIGUOUS.search(url.partition("?")[0]) or "@" in target.raw_authority:
            return False
        return any(_is_within(target, URL(allowed)) for allowed in prefixes)
    except ValueError:
        return False


def _is_within(url: URL, allowed: URL) -> bool:
    return (
        (url.scheme, url.host, url.port) == (allowed.scheme, allowed.host, allowed.port)
        and f"{url.path}/".startswith(f"{allowed.path.rstrip('/')}/")
        and (not allowed.query or url.query == allowed.query)
    )


def headers_for(secret: str, message_id: str, body: bytes, now: datetime) -> dict[str, str]:
    return {
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": standardwebhooks.Webhook(secret).sign(message_id, now, body),
    }


async def send_webhook(
    http_client: HttpClient, webhooks: Webhooks, url: str, message_id: str, body: bytes
) -> None:
    """One attempt; use the same id, with no dot, for the next. Raises TryLater or Undeliverable."""
    if not allows(webhooks, url):
        raise Undeliverable("the URL is not among those that the tenant allows for webhooks")
    target, headers = URL(url), headers_for(webhooks.secret, message_id, body, datetime.now(UTC))
    reply = await exchange(http_client, "POST", target, body, headers, TIMEOUT)
    if reply.status >= 300:
        error = Undeliverable if reply.status == 410 else TryLater
        raise error(f"{target.host} answered HTTP {reply.status}")
