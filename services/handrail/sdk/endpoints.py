"""Where a tool that is not a function is reached: an HTTP endpoint or an MCP server."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import field
from functools import cached_property
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from handrail.sdk.fields import definition
from handrail.sdk.placeholders import is_tenants, names_in, require_url_template
from handrail.sdk.routing import as_json
from handrail.util.json import MAX_PAYLOAD_BYTES, Json, JsonObject

FRAMING_HEADERS = ("host", "content-length", "transfer-encoding", "connection")


def _sendable(headers: Mapping[str, str]) -> Mapping[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ValueError("a header's name may have only letters, digits and signs such as -")
        if not value.isprintable():
            raise ValueError(f"{name} has a line break or another control character")
        if name.lower() in FRAMING_HEADERS and not all(map(is_tenants, names_in(value))):
            raise ValueError(f"an argument cannot choose {name}")
    return headers


UrlTemplate = Annotated[str, AfterValidator(require_url_template)]
Headers = Annotated[Mapping[str, str], AfterValidator(_sendable)]
ErrorStatus = Annotated[int, Field(ge=400, le=599)]
Method = Annotated[
    Literal["GET", "POST", "PUT", "PATCH", "DELETE"], BeforeValidator(lambda m: str(m).upper())
]


@definition
class Http:
    url: UrlTemplate = field(repr=False)
    method: Method = "POST"
    headers: Headers = field(default_factory=dict, repr=False)
    query: Mapping[str, str] | None = field(default=None, repr=False)
    """By default, for a GET or DELETE, the arguments that no placeholder uses."""
    body: Annotated[Json, AfterValidator(as_json)] = field(default=None, repr=False)
    """By default, for the other methods, the arguments that no placeholder uses."""
    encoding: Literal["json", "form"] = "json"
    max_bytes: Annotated[int, Field(ge=1, le=MAX_PAYLOAD_BYTES)] = MAX_PAYLOAD_BYTES
    """Of the reply."""
    envelope: bool = False
    """The reply is `{"state_updates", "next_step", "why"}`."""
    succeeds_if: Annotated[JsonObject, AfterValidator(as_json)] = field(default_factory=dict)
    """Values that fields of a 2xx reply must have. With another value the service has refused."""
    not_found: Sequence[ErrorStatus] = ()
    """Statuses that mean an empty result."""
    not_executed: Sequence[ErrorStatus] = ()
    """Statuses by which the service promises that it did nothing, and that a retry may work."""

    def __post_init__(self) -> None:
        if any("{{" in text for text in (self.url, *self.headers.values())):
            raise ValueError("a placeholder here has single braces, as in {secrets.name}")
        if self.method == "GET" and self.body is not None:
            raise ValueError("a GET has no body; use query")
        if self.encoding == "form" and not isinstance(self.body, dict | None):
            raise ValueError("the body of a form is a mapping")

    @cached_property
    def placeholders(self) -> dict[str, set[str]]:
        parts = ("url", "headers", "query", "body")
        return {part: used for part in parts if (used := names_in(getattr(self, part)))}


@definition
class McpServer:
    command: Sequence[str] = field(default=(), repr=False)
    """A program and its arguments, spoken to over stdio."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    url: UrlTemplate | None = field(default=None, repr=False)
    """Spoken to over streamable HTTP."""
    headers: Headers = field(default_factory=dict, repr=False)
    shared: bool = False
    """Tenants share a connection or process, and with it whatever the server remembers."""

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError("needs either `command` or `url`")
        if self.env if self.url else self.headers:
            raise ValueError("env goes with command, and headers with url")
        if any(map(is_tenants, names_in(list(self.command)))):
            raise ValueError("a tenant's values go in env, not in the command")
        if not all(map(is_tenants, self.placeholders)):
            raise ValueError("only {settings.name} and {secrets.name} can be filled in here")

    @cached_property
    def placeholders(self) -> set[str]:
        return names_in([self.url, self.headers, self.env])


@definition
class Mcp:
    server: McpServer
    tool: str
    """The server's name for it."""
    arguments: Annotated[JsonObject | None, AfterValidator(as_json)] = None
    """By default, those of the call."""
    atomic: bool = False
    """When the tool reports an error, it has done nothing."""

    @cached_property
    def placeholders(self) -> dict[str, set[str]]:
        return {"server": self.server.placeholders, "arguments": names_in(self.arguments)}
