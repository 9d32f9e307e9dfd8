"""What a Redis URL says: where the primary is, and what is asked of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

SENTINEL_FORM = "redis+sentinel://:PASSWORD@HOST:PORT,HOST:PORT/NAME"
TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")

# redis-py has many more, among them some that would resend commands or trust any certificate.
_COMMON = ("db", "replicas", "durability")
_SENTINEL = ("sentinel_username", "sentinel_password")
_OPTIONS = {
    "redis": _COMMON,
    "rediss": (*_COMMON, *TLS_FILES),
    "redis+sentinel": (*_COMMON, *_SENTINEL),
    "rediss+sentinel": (*_COMMON, *_SENTINEL, *TLS_FILES),
    "unix": _COMMON,
}


@dataclass(frozen=True)
class RedisAddress:
    place: str  # For people to read, so without secrets.
    primary: Mapping[str, Any] = field(repr=False)  # The arguments of a redis-py client.
    sentinels: list[Mapping[str, Any]] = field(repr=False)
    name: str  # The sentinels' name for the primary.
    replicas: int  # How many must have a commit before it is relied on.
    trusted: bool  # The operator vouches for persistence that the server does not show.

    @classmethod
    def parse(cls, url: str) -> "RedisAddress":
        """Raises ValueError, which never quotes the URL."""
        scheme, _, rest = url.partition("://")
        if (scheme := scheme.lower()) not in _OPTIONS:
            raise ValueError(f"must start with {', '.join(f'{s}://' for s in _OPTIONS)}")
        authority, _, query = rest.partition("?")
        authority, slash, path = authority.partition("/")
        if "@" in path or "#" in rest or ("@" in query and "@" not in authority):
            raise ValueError("must have any / ? # or @ in its password percent-encoded")
        login, _, hosts = authority.rpartition("@")
        username, _, password = map(unquote, login.partition(":"))
        options = _options(scheme, query)
        tls = {"ssl": True, **{name: options.get(name) for name in TLS_FILES}}
        tls = tls if scheme.startswith("rediss") else {}

        name, sentinels, where = "", list[Mapping[str, Any]](), dict[str, Any]()
        if scheme == "unix":
            hosts, path = unquote(slash + path), ""
            where = {"unix_socket_path": hosts}
        elif scheme.endswith("+sentinel"):
            name, _, path = unquote(path).partition("/")
            if not name:
                raise ValueError(f"must name the primary, as in {SENTINEL_FORM}")
            access = {
                "username": options.get("sentinel_username"),
                "password": options.get("sentinel_password", password) or None,
            }
            sentinels = [_host(host, 26379) | access | tls for host in hosts.split(",")]
        elif "," in hosts:
            raise ValueError(f"may list several hosts only as in {SENTINEL_FORM}")
        else:
            where = _host(hosts or "localhost", 6379)
        database = _number("the database", options.get("db") or path.strip("/") or "0")
        access = {"username": username or None, "password": password or None}
        return cls(
            f"{hosts}/{name}" if name else hosts,
            {**where, **access, **tls, "db": database},
            sentinels,
            name,
            # Sentinels will promote a replica, which must then know of every write that was sent.
            _number("replicas", options.get("replicas", "1" if sentinels else "0")),
            "durability" in options,
        )


def _options(scheme: str, query: str) -> dict[str, str]:
    # A plus sign in a password or path is not a space.
    options = dict(parse_qsl(query.replace("+", "%2B"), keep_blank_values=True))
    if unknown := [name for name in options if name not in _OPTIONS[scheme]]:
        known = ", ".join(_OPTIONS[scheme])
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
