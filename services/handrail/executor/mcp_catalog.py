"""Asks MCP servers to describe their tools, and stores the answers beside the configuration."""

import asyncio
import json
from functools import partial
from pathlib import Path

from handrail.config import ConfigError, Tenant
from handrail.config.file import read
from handrail.config.sources import McpSource, catalog_path, needed
from handrail.executor import mcp
from handrail.executor.pool import OPEN_TIMEOUT_SECONDS, ResourcePool, cause_of
from handrail.executor.secrets import Redactor, in_tools
from handrail.sdk import Mcp, Tool
from handrail.sdk.placeholders import Filler
from handrail.util.errors import suggest
from handrail.util.json import JsonObject


async def pull(config: Path) -> dict[str, JsonObject]:
    """Writes the tools' descriptions to the catalog file, and returns them by server.

    Raises ConfigError, leaving the old file as it was.
    """
    file = read(config)
    if not file.mcp:
        raise ConfigError(config, ["it names no server under `mcp`"])
    catalog = {}
    problems = []
    for name, source in file.mcp.items():
        # Connect as the first tenant that has the settings and secrets that the server needs.
        eligible = (
            t for t in file.tenants.values() if source.placeholders <= _placeholder_names(t)
        )
        tenant = next(eligible, Tenant())
        own_secrets = in_tools([Tool(mcp=Mcp(source, name))])
        redactor = Redactor([*own_secrets, *tenant.secrets.values()])
        try:
            catalog[name] = redactor.json(
                await _describe_tools(source, tenant, config.parent, redactor)
            )
        except Exception as error:
            problems.append(f"mcp.{name}: {redactor.text(cause_of(error))}")
    if problems:
        raise ConfigError(config, problems)
    _replace(catalog_path(config), json.dumps(catalog, indent=2, ensure_ascii=False) + "\n")
    return catalog


async def _describe_tools(
    source: McpSource, tenant: Tenant, folder: Path, redactor: Redactor
) -> JsonObject:
    filler = Filler({}, tenant.settings, tenant.secrets)
    opener = partial(mcp.connect, source, filler, folder, redactor)
    pool = ResourcePool()
    try:
        async with pool.use(None, opener, "it") as pooled, asyncio.timeout(OPEN_TIMEOUT_SECONDS):
            tools = await mcp.list_tools(pooled.resource.client)
    finally:
        await pool.close()
    if missing := set(needed(source)) - tools.keys():
        raise ValueError(f"it has no tool {min(missing)!r}; {suggest(min(missing), tools)}")
    return {
        name: {"description": tools[name].description or "", "parameters": tools[name].input_schema}
        for name in needed(source)
    }


def _placeholder_names(tenant: Tenant) -> set[str]:
    return {f"{kind}.{name}" for kind in ("settings", "secrets") for name in getattr(tenant, kind)}


def _replace(path: Path, text: str) -> None:
    """Replaces the file atomically, because a service may be reading it."""
    temporary = path.with_suffix(".tmp")
    try:
        temporary.write_text(text, encoding="utf-8")
        temporary.replace(path)
    except OSError as error:
        raise ConfigError(path, [f"cannot write it: {error.strerror}"]) from None
