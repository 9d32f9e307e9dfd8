"""Asks MCP servers to describe their tools, and keeps the answers beside the configuration."""

import asyncio
import json
from functools import partial
from pathlib import Path

from handrail.config import ConfigError, Tenant
from handrail.config.file import read
from handrail.config.sources import McpSource, catalog_path, needed
from handrail.executor import mcp
from handrail.executor.pool import OPEN_WITHIN, ResourcePool, cause_of
from handrail.executor.secrets import Redactor, configured
from handrail.sdk import Mcp, Tool
from handrail.sdk.placeholders import Filler
from handrail.util.errors import suggest
from handrail.util.json import JsonObject


async def pull(config: Path) -> dict[str, JsonObject]:
    """Writes the catalog, and returns it. Raises ConfigError, and then changes nothing."""
    file = read(config)
    if not file.mcp:
        raise ConfigError(config, ["it names no server under `mcp`"])
    catalog, faults = {}, []
    for name, source in file.mcp.items():
        able = (t for t in file.tenants.values() if source.placeholders <= _names(t))
        tenant = next(able, Tenant())
        written = configured([Tool(mcp=Mcp(source, name))])
        redactor = Redactor([*written, *tenant.secrets.values()])
        try:
            catalog[name] = redactor.json(await _ask(source, tenant, config.parent, redactor))
        except Exception as error:
            faults.append(f"mcp.{name}: {redactor.text(cause_of(error))}")
    if faults:
        raise ConfigError(config, faults)
    _replace(catalog_path(config), json.dumps(catalog, indent=2, ensure_ascii=False) + "\n")
    return catalog


async def _ask(source: McpSource, tenant: Tenant, folder: Path, redactor: Redactor) -> JsonObject:
    filler = Filler({}, tenant.settings, tenant.secrets)
    opener = partial(mcp.connect, source, filler, folder, redactor)
    pool = ResourcePool()
    try:
        async with pool.use(None, opener, "it") as kept, asyncio.timeout(OPEN_WITHIN):
            tools = await mcp.offered(kept.resource.client)
    finally:
        await pool.close()
    if missing := set(needed(source)) - tools.keys():
        raise ValueError(f"it has no tool {min(missing)!r}; {suggest(min(missing), tools)}")
    return {
        name: {"description": tools[name].description or "", "parameters": tools[name].input_schema}
        for name in needed(source)
    }


def _names(tenant: Tenant) -> set[str]:
    return {f"{kind}.{name}" for kind in ("settings", "secrets") for name in getattr(tenant, kind)}


def _replace(path: Path, text: str) -> None:
    """In one step, because a service may be reading it."""
    draft = path.with_suffix(".tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise ConfigError(path, [f"cannot write it: {error.strerror}"]) from None
