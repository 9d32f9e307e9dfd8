"""Tools that something else describes: an OpenAPI document or an MCP server.

Both are read from files, so that loading needs no server and every replica loads the same.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from handrail.config.openapi import Document
from handrail.sdk import McpServer, Tool
from handrail.sdk.endpoints import Headers, UrlTemplate
from handrail.sdk.fields import definition
from handrail.util.errors import describe_errors, suggest
from handrail.util.json import JsonObject, parse


def _by_name(chosen: Any) -> Any:
    if isinstance(chosen, list):
        return {str(name): {} for name in chosen}
    if isinstance(chosen, dict):
        return {name: {} if settings is None else settings for name, settings in chosen.items()}
    return chosen


Chosen = Annotated[Mapping[str, JsonObject], Field(min_length=1), BeforeValidator(_by_name)]


@definition
class OpenApiSource:
    document: Path
    tools: Chosen
    """By `operationId`, or as `POST /orders`, with any settings to override."""
    url: UrlTemplate | None = field(default=None, repr=False)
    """By default, the document's first server."""
    headers: Headers = field(default_factory=dict, repr=False)


@definition
class McpSource(McpServer):
    tools: Chosen = field(kw_only=True)


def catalog_path(config: Path) -> Path:
    """Where `handrail mcp pull` keeps what the servers say of their tools."""
    return config.with_suffix(".mcp.json")


def tools(
    config: Path,
    openapi: Mapping[str, OpenApiSource],
    mcp: Mapping[str, McpSource],
    faults: list[str],
) -> Iterator[Tool]:
    for name, api in openapi.items():
        try:
            document = Document(config.parent / api.document)
        except ValueError as error:
            faults.append(f"openapi.{name}.document: {error}")
        else:
            yield from _each(f"openapi.{name}", api.tools, partial(_http, document, api), faults)
    for name, server in mcp.items():
        describe = partial(_mcp, catalog_path(config), name, server)
        yield from _each(f"mcp.{name}", server.tools, describe, faults)


def _each(
    place: str,
    chosen: Mapping[str, JsonObject],
    describe: Callable[[str, JsonObject], JsonObject],
    faults: list[str],
) -> Iterator[Tool]:
    for name, settings in chosen.items():
        plain = re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_")
        try:
            yield TypeAdapter(Tool).validate_python({"name": plain} | describe(name, settings))
        except ValueError as error:
            lines = describe_errors(error) if isinstance(error, ValidationError) else [str(error)]
            faults += (f"{place}.tools.{name}: {line}" for line in lines)


def _http(document: Document, api: OpenApiSource, name: str, settings: JsonObject) -> JsonObject:
    described = document.tool(name, api.url, api.headers)
    own = _mapping(settings, "http")
    headers = described["http"]["headers"] | _mapping(own, "headers")
    return described | settings | {"http": described["http"] | own | {"headers": headers}}


def needed(source: McpSource) -> list[str]:
    """A server's listed tools, and those that their companions call."""
    roles = ("undo", "guard", "reconcile")
    calls = (
        _mapping(_mapping(tool, role), "mcp") for tool in source.tools.values() for role in roles
    )
    return [*source.tools, *(call["tool"] for call in calls if "tool" in call)]


def _mcp(
    catalog: Path, source: str, server: McpServer, name: str, settings: JsonObject
) -> JsonObject:
    described = {} if "parameters" in settings else _pulled(catalog, source, name)
    tool = described | settings
    tool["mcp"] = {"server": server, "tool": name} | _mapping(settings, "mcp")
    for role in ("undo", "guard", "reconcile"):
        if call := _mapping(_mapping(settings, role), "mcp"):
            if described and "tool" in call:
                _pulled(catalog, source, call["tool"])  # Found now, and not when it is needed.
            tool[role] = settings[role] | {"mcp": {"server": server} | call}
    return tool


def _pulled(catalog: Path, source: str, name: str) -> JsonObject:
    """Only these two fields: what a server says of its own safety counts for nothing."""
    remedy = "run `handrail mcp pull`"
    try:
        offered = parse(catalog.read_bytes())[source]
        if name in offered:
            return {key: offered[name][key] for key in ("description", "parameters")}
    except (OSError, ValueError, LookupError, TypeError):
        raise ValueError(f"{catalog.name} does not describe this server; {remedy}") from None
    raise ValueError(f"{catalog.name} lacks it ({suggest(name, offered)}); {remedy}")


def _mapping(settings: JsonObject, key: str) -> JsonObject:
    if not isinstance(found := settings.get(key, {}), dict):
        raise ValueError(f"{key} must be a mapping")
    return found
