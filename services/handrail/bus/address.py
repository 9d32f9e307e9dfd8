"""What a broker URL may say. aiormq ignores what it does not understand, TLS settings included."""

from yarl import URL

TLS_FILES = ("cafile", "certfile", "keyfile")

_OPTIONS = {"amqp": ("heartbeat",), "amqps": ("heartbeat", *TLS_FILES, "auth")}


def parse_url(text: str) -> URL:
    """Raises ValueError, which never quotes the URL."""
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
