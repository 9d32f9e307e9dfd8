"""Defines the endpoints that a tool can call instead of a function: HTTP and MCP."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import field
from functools import cached_property
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from handrail.sdk.fields import definition
from handrail.sdk.placeholders import is_tenant_value, names_in, require_url_template
from handrail.sdk.routing import as_json
from handrail.util.json import MAX_PAYLOAD_BYTES, Json, JsonObject

# These headers decide where an HTTP request goes and where it ends, so no argument may fill them.
FRAMING_HEADERS = ("host", "content-length", "transfer-encoding", "connection")


def _require_valid_headers(headers: Mapping[str, str]) -> Mapping[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ValueError("a header's name may have only letters, digits and signs such as -")
        if not value.isprintable():
            raise ValueError(f"{name} has a line break or another control character")
        if name.lower() in FRAMING_HEADERS and not all(map(is_tenant_value, names_in(value))):
            raise ValueError(f"the header {name} cannot be filled from an argument")
    return headers


UrlTemplate = Annotated[str, AfterValidator(require_url_template)]
Headers = Annotated[Mapping[str, str], AfterValidator(_require_valid_headers)]
ErrorStatus = Annotated[int, Field(ge=400, le=599)]
Method = Annotated[
    Literal["GET", "POST", "PUT", "PATCH", "DELETE"], BeforeValidator(lambda m: str(m).upper())
]


@definition
class Http:
    """Describes an HTTP request. Its url, headers, query and body may contain placeholders."""

    url: UrlTemplate = field(repr=False)
    method: Method = "POST"
    headers: Headers = field(default_factory=dict, repr=False)
    query: Mapping[str, str] | None = field(default=None, repr=False)
    """The query parameters. For a GET or DELETE, by default the arguments not used elsewhere."""
    body: Annotated[Json, AfterValidator(as_json)] = field(default=None, repr=False)
    """The body. For a POST, PUT or PATCH, by default the arguments not used elsewhere."""
    encoding: Literal["json", "form"] = "json"
    max_bytes: Annotated[int, Field(ge=1, le=MAX_PAYLOAD_BYTES)] = MAX_PAYLOAD_BYTES
    """The maximum size of the reply."""
    envelope: bool = False
    """The reply is an object with `state_updates`, `next_step` and `why`, like a `Next`."""
    succeeds_if: Annotated[JsonObject, AfterValidator(as_json)] = field(default_factory=dict)
    """Values that fields of a 2xx reply must have. Any other value means that the call failed."""
    not_found: Sequence[ErrorStatus] = ()
    """Statuses that mean an empty result."""
    not_executed: Sequence[ErrorStatus] = ()
    """Statuses by which the server promises that it did nothing, and that a retry may work."""

    def __post_init__(self) -> None:
        if any("{{" in text for text in (self.url, *self.headers.values())):
            raise ValueError("a placeholder here has single braces, as in {secrets.name}")
        if self.method == "GET" and self.body is not None:
            raise ValueError("a GET has no body; use query")
        if self.encoding == "form" and not isinstance(self.body, dict | None):
            raise ValueError("the body of a form is a mapping")

    @cached_property
    def placeholders(self) -> dict[str, set[str]]:
        """Returns the placeholder names in each part of the HTTP request that has any."""
        parts = ("url", "headers", "query", "body")
        return {part: used for part in parts if (used := names_in(getattr(self, part)))}


@definition
class McpServer:
    """Says how to start or reach an MCP server."""

    command: Sequence[str] = field(default=(), repr=False)
    """The program and arguments of a server that uses stdio."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    url: UrlTemplate | None = field(default=None, repr=False)
    """The address of a server that uses streamable HTTP."""
    headers: Headers = field(default_factory=dict, repr=False)
    shared: bool = False
    """If True, tenants share a connection or process, and so whatever the server remembers."""

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError("needs either `command` or `url`")
        if (self.url and self.env) or (self.command and self.headers):
            raise ValueError("env goes with command, and headers with url")
        if any(map(is_tenant_value, names_in(list(self.command)))):
            raise ValueError("a tenant's values go in env, not in the command")
        if not all(map(is_tenant_value, self.placeholders)):
            raise ValueError("only {settings.name} and {secrets.name} can be filled in here")

    @cached_property
    def placeholders(self) -> set[str]:
        return names_in([self.url, self.headers, self.env])


@definition
class Mcp:
    """Names one tool of an MCP server."""

    server: McpServer
    tool: str
    """The tool's name on the server."""
    arguments: Annotated[JsonObject | None, AfterValidator(as_json)] = None
    """The arguments to send, which may contain placeholders. By default the call's own."""
    atomic: bool = False
    """Set this if the tool changes nothing when it reports an error.

    Such a write then counts as failed. Otherwise its outcome is unknown.
    """

    @cached_property
    def placeholders(self) -> dict[str, set[str]]:
        return {"server": self.server.placeholders, "arguments": names_in(self.arguments)}
