"""Provides a tool that fetches text from the hosts that you list."""

from collections.abc import Sequence
from typing import Any

import aiohttp
from yarl import URL

import handrail

_MAX_REDIRECTS = 5
_TEXT_CONTENT_TYPES = ("text/", "json", "xml", "yaml", "javascript")


def fetcher(hosts: Sequence[str], max_bytes: int = 200_000, **settings: Any) -> handrail.Tool:
    """Returns a tool that fetches text from `hosts` and from nowhere else.

    A host looks like `example.com`, `*.example.com` or `wiki.internal:8080`.
    The other settings are those of `handrail.tool`.
    """
    if isinstance(hosts, str) or not hosts:
        raise ValueError("hosts must be a list such as ['example.com']")
    allowed = [_parse_host(entry) for entry in hosts]

    def require_allowed(url: URL) -> URL:
        if url.scheme not in ("http", "https") or url.user or url.password:
            raise handrail.ToolError("the URL must start with http:// or https://, with no login")
        if not any(_matches(url, entry) for entry in allowed):
            raise handrail.ToolError(f"only these hosts may be fetched: {', '.join(hosts)}")
        return url

    async def fetch(url: str) -> object:
        """Fetch a web page or other text.

        Args:
            url: The whole URL, starting with https:// or http://.
        """
        try:
            target = require_allowed(URL(url))
            async with aiohttp.ClientSession() as session:
                for _ in range(_MAX_REDIRECTS + 1):
                    async with session.get(target, allow_redirects=False) as response:
                        if response.status // 100 != 3 or "Location" not in response.headers:
                            return await _read_page(response, max_bytes)
                        target = require_allowed(
                            _redirect_target(target, response.headers["Location"])
                        )
        except ValueError:
            raise handrail.ToolError("that is not a URL, or it redirects to none") from None
        except aiohttp.ClientError as error:
            raise handrail.TryAgain(f"it could not be fetched ({type(error).__name__})") from None
        raise handrail.ToolError(f"it redirects more than {_MAX_REDIRECTS} times")

    defaults: Any = {"level": "read"}
    return handrail.tool(fetch, **defaults | settings)


def _parse_host(entry: str) -> URL:
    if "/" in entry or "@" in entry or "*" in entry.removeprefix("*.") or not entry.strip("*."):
        raise ValueError(f"{entry!r} is not a host such as example.com or *.example.com")
    return URL(f"//{entry}")


def _matches(url: URL, entry: URL) -> bool:
    host, wanted = url.raw_host or "", entry.raw_host or ""
    on_port = url.port == entry.explicit_port if entry.explicit_port else url.is_default_port()
    return on_port and (host.endswith(wanted[1:]) if wanted.startswith("*.") else host == wanted)


def _redirect_target(origin: URL, location: str) -> URL:
    """Returns where a redirect leads. Raises ToolError if it changes the host or drops TLS."""
    target = origin.join(URL(location))
    if target.raw_host != origin.raw_host or (origin.scheme, target.scheme) == ("https", "http"):
        raise handrail.ToolError(f"it redirects to {target}, which is not followed")
    return target


async def _read_page(response: aiohttp.ClientResponse, max_bytes: int) -> object:
    if response.status in (408, 429) or response.status >= 500:
        raise handrail.TryAgain(f"HTTP {response.status}")
    if response.status >= 300:
        raise handrail.ToolError(f"HTTP {response.status}")
    if not any(kind in response.content_type for kind in _TEXT_CONTENT_TYPES):
        raise handrail.ToolError(f"it is {response.content_type}, not text")
    data = b""  # `max_bytes` limits the size after decompression.
    while len(data) <= max_bytes and (chunk := await response.content.read(1 << 16)):
        data += chunk
    try:
        text = data[:max_bytes].decode(response.charset or "utf-8", errors="replace")
    except LookupError:
        raise handrail.ToolError(f"its encoding {response.charset!r} is unknown") from None
    return {"text": text, "truncated": len(data) > max_bytes}
