"""Validates broker URLs, because aiormq silently ignores unknown options, even TLS settings."""

from yarl import URL

TLS_FILES = ("cafile", "certfile", "keyfile")

_OPTIONS = {"amqp": ("heartbeat",), "amqps": ("heartbeat", *TLS_FILES, "auth")}


def parse_url(text: str) -> URL:
    """Parses an AMQP URL. Raises ValueError without quoting the URL, which may hold a password."""
    try:
        url = URL(text)
    except ValueError:
        raise ValueError(
            "must be amqp://USER:PASSWORD@HOST:PORT/VHOST, with the password percent-encoded"
        ) from None
    if url.scheme not in _OPTIONS:
        raise ValueError("must start with amqp:// or amqps://")
    if not url.host or "," in url.host:
        raise ValueError("must name one host; put a cluster behind one name")
    if unknown := [name for name in url.query if name not in _OPTIONS[url.scheme]]:
        known = ", ".join(_OPTIONS[url.scheme])
        raise ValueError(f"{url.scheme}:// has no option {unknown[0]!r}; it has {known}")
    if not url.query.get("heartbeat", "0").isdecimal():
        raise ValueError("heartbeat must be a whole number of seconds")
    if url.query.get("auth", "plain").lower() not in ("plain", "external"):
        raise ValueError("auth must be plain or external")
    return url
