"""Parses a Redis URL into where the primary is, and what is required of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

SENTINEL_FORM = "redis+sentinel://:PASSWORD@HOST:PORT,HOST:PORT/NAME"
TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")

# redis-py takes many more options. They are refused, because some of them would resend commands or
# trust any certificate.
_COMMON_OPTIONS = ("db", "replicas", "durability")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
_OPTIONS_BY_SCHEME = {
    "redis": _COMMON_OPTIONS,
    "rediss": (*_COMMON_OPTIONS, *TLS_FILES),
    "redis+sentinel": (*_COMMON_OPTIONS, *_SENTINEL_OPTIONS),
    "rediss+sentinel": (*_COMMON_OPTIONS, *_SENTINEL_OPTIONS, *TLS_FILES),
    "unix": _COMMON_OPTIONS,
}


@dataclass(frozen=True)
class RedisAddress:
    place: str  # The address without its secrets, for messages to people.
    primary: Mapping[str, Any] = field(repr=False)  # The arguments for redis-py's client.
    sentinels: list[Mapping[str, Any]] = field(repr=False)  # The same, for each sentinel.
    name: str  # The sentinels' name for the primary.
    replicas: int  # How many Redis replicas must have a commit before anyone acts on it.
    trusted: bool  # The URL has `durability=trusted`, so persistence is not checked.

    @classmethod
    def parse(cls, url: str) -> "RedisAddress":
        """Parses a URL. Raises ValueError, whose text never quotes the URL or its password."""
        scheme, _, rest = url.partition("://")
        if (scheme := scheme.lower()) not in _OPTIONS_BY_SCHEME:
            raise ValueError(f"must start with {', '.join(f'{s}://' for s in _OPTIONS_BY_SCHEME)}")
        authority, _, query = rest.partition("?")
        authority, slash, path = authority.partition("/")
        if "@" in path or "#" in rest or ("@" in query and "@" not in authority):
            raise ValueError("must have any / ? # or @ in its password percent-encoded")
        login, _, hosts = authority.rpartition("@")
        username, _, password = map(unquote, login.partition(":"))
        options = _options(scheme, query)
        tls = {"ssl": True, **{name: options.get(name) for name in TLS_FILES}}
        tls = tls if scheme.startswith("rediss") else {}

        name, sentinels, location = "", list[Mapping[str, Any]](), dict[str, Any]()
        if scheme == "unix":
            hosts, path = unquote(slash + path), ""
            location = {"unix_socket_path": hosts}
        elif scheme.endswith("+sentinel"):
            name, _, path = unquote(path).partition("/")
            if not name:
                raise ValueError(f"must name the primary, as in {SENTINEL_FORM}")
            credentials = {
                "username": options.get("sentinel_username"),
                "password": options.get("sentinel_password", password) or None,
            }
            sentinels = [_host(host, 26379) | credentials | tls for host in hosts.split(",")]
        elif "," in hosts:
            raise ValueError(f"may list several hosts only as in {SENTINEL_FORM}")
        else:
            location = _host(hosts or "localhost", 6379)
        database = _number("the database", options.get("db") or path.strip("/") or "0")
        credentials = {"username": username or None, "password": password or None}
        return cls(
            place=f"{hosts}/{name}" if name else hosts,
            primary={**location, **credentials, **tls, "db": database},
            sentinels=sentinels,
            name=name,
            # In a failover, sentinels promote a Redis replica, which must have the start record of
            # every write that was sent. So with sentinels the default is to wait for one Redis
            # replica.
            replicas=_number("replicas", options.get("replicas", "1" if sentinels else "0")),
            trusted="durability" in options,
        )


def _options(scheme: str, query: str) -> dict[str, str]:
    # `parse_qsl` would turn a plus sign in a password or a path into a space.
    options = dict(parse_qsl(query.replace("+", "%2B"), keep_blank_values=True))
    if unknown := [name for name in options if name not in _OPTIONS_BY_SCHEME[scheme]]:
        known = ", ".join(_OPTIONS_BY_SCHEME[scheme])
        raise ValueError(f"{scheme}:// has no option {unknown[0]!r}; it has {known}")
    if options.get("durability", "trusted") != "trusted":
        raise ValueError("durability must be `trusted`, or left out")
    return options


def _host(text: str, default_port: int) -> dict[str, Any]:
    try:
        parts = urlsplit(f"//{text.strip()}")
        if parts.hostname:
            return {"host": parts.hostname, "port": parts.port or default_port}
    except ValueError:
        pass
    raise ValueError("must give each server as HOST or HOST:PORT")


def _number(what: str, text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"{what} must be a whole number")
    return int(text)
