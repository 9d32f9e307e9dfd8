"""Builds tools from an OpenAPI document, or from an MCP server's catalog.

Both are read from files, so loading needs no server and every replica gets the same tools.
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


def _by_name(selected: Any) -> Any:
    """Turns a list of tool names into a mapping, and blank settings into empty ones."""
    if isinstance(selected, list):
        return {str(name): {} for name in selected}
    if isinstance(selected, dict):
        return {name: {} if settings is None else settings for name, settings in selected.items()}
    return selected


SelectedTools = Annotated[Mapping[str, JsonObject], Field(min_length=1), BeforeValidator(_by_name)]


@definition
class OpenApiSource:
    """Selects operations of an OpenAPI document as tools."""

    document: Path
    tools: SelectedTools
    """The operations, by `operationId` or as `POST /orders`, each with any settings to override."""
    url: UrlTemplate | None = field(default=None, repr=False)
    """The base URL. By default the document's first server."""
    headers: Headers = field(default_factory=dict, repr=False)


@definition
class McpSource(McpServer):
    """Selects tools of an MCP server."""

    tools: SelectedTools = field(kw_only=True)


def catalog_path(config: Path) -> Path:
    """Returns the file in which `handrail mcp pull` stores the servers' tool descriptions."""
    return config.with_suffix(".mcp.json")


def tools(
    config: Path,
    openapi: Mapping[str, OpenApiSource],
    mcp: Mapping[str, McpSource],
    problems: list[str],
) -> Iterator[Tool]:
    """Yields the selected tools of all sources, and appends any errors to `problems`."""
    for name, api in openapi.items():
        try:
            document = Document(config.parent / api.document)
        except ValueError as error:
            problems.append(f"openapi.{name}.document: {error}")
        else:
            yield from _build_tools(
                f"openapi.{name}", api.tools, partial(_openapi_settings, document, api), problems
            )
    for name, server in mcp.items():
        describe = partial(_mcp_settings, catalog_path(config), name, server)
        yield from _build_tools(f"mcp.{name}", server.tools, describe, problems)


def _build_tools(
    place: str,
    selected: Mapping[str, JsonObject],
    describe: Callable[[str, JsonObject], JsonObject],
    problems: list[str],
) -> Iterator[Tool]:
    for name, settings in selected.items():
        tool_name = re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_")
        try:
            yield TypeAdapter(Tool).validate_python({"name": tool_name} | describe(name, settings))
        except ValueError as error:
            lines = describe_errors(error) if isinstance(error, ValidationError) else [str(error)]
            problems += (f"{place}.tools.{name}: {line}" for line in lines)


def _openapi_settings(
    document: Document, api: OpenApiSource, name: str, settings: JsonObject
) -> JsonObject:
    described = document.tool(name, api.url, api.headers)
    overrides = _mapping(settings, "http")
    headers = described["http"]["headers"] | _mapping(overrides, "headers")
    return described | settings | {"http": described["http"] | overrides | {"headers": headers}}


def needed(source: McpSource) -> list[str]:
    """Returns the names of a server's selected tools, and of those that their companions call."""
    roles = ("undo", "guard", "reconcile")
    calls = (
        _mapping(_mapping(tool, role), "mcp") for tool in source.tools.values() for role in roles
    )
    return [*source.tools, *(call["tool"] for call in calls if "tool" in call)]


def _mcp_settings(
    catalog: Path, source: str, server: McpServer, name: str, settings: JsonObject
) -> JsonObject:
    described = {} if "parameters" in settings else _catalog_entry(catalog, source, name)
    tool = described | settings
    tool["mcp"] = {"server": server, "tool": name} | _mapping(settings, "mcp")
    for role in ("undo", "guard", "reconcile"):
        if call := _mapping(_mapping(settings, role), "mcp"):
            if described and "tool" in call:
                # A missing companion must fail now, and not when a write needs undoing.
                _catalog_entry(catalog, source, call["tool"])
            tool[role] = settings[role] | {"mcp": {"server": server} | call}
    return tool


def _catalog_entry(catalog: Path, source: str, name: str) -> JsonObject:
    """Returns a tool's description and parameters from the catalog. Raises ValueError.

    Nothing else is read, because a server's claims about its own safety are not trusted.
    """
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
