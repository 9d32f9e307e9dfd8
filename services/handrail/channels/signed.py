"""Signs and sends Standard Webhooks, but only to the URLs that a tenant allows."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime

import standardwebhooks
from yarl import URL

from handrail.channels.api import send_request
from handrail.channels.interface import TryLater, Undeliverable
from handrail.config.channels import Webhooks
from handrail.http_client import HttpClient

TIMEOUT = 15_000

# Servers disagree about what these characters mean, so a URL with one of them could lead out of
# an allowed path, or to another host.
_AMBIGUOUS = re.compile(r"[\\;]|%(2f|5c|25|3b|[01])|[^!-~]", re.IGNORECASE)


def allows(webhooks: Webhooks, url: str) -> bool:
    """Returns True if the tenant's webhook settings allow this URL."""
    return is_under(webhooks.allow, url)


def is_under(prefixes: Iterable[str], url: str) -> bool:
    """Returns True if the URL is unambiguous, and is at or below one of the prefixes."""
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
    """Returns the Standard Webhooks headers that sign this body."""
    return {
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": standardwebhooks.Webhook(secret).sign(message_id, now, body),
    }


async def send_webhook(
    http_client: HttpClient, webhooks: Webhooks, url: str, message_id: str, body: bytes
) -> None:
    """Makes one attempt to post a signed webhook. Raises TryLater or Undeliverable.

    `message_id` must contain no dot, and must be the same on every attempt.
    """
    if not allows(webhooks, url):
        raise Undeliverable("the URL is not among those that the tenant allows for webhooks")
    target = URL(url)
    headers = headers_for(webhooks.secret, message_id, body, datetime.now(UTC))
    reply = await send_request(http_client, "POST", target, body, headers, TIMEOUT)
    if reply.status >= 300:
        error = Undeliverable if reply.status == 410 else TryLater
        raise error(f"{target.host} answered HTTP {reply.status}")
