"""Runs a real MCP server over stdio or, given a port, HTTP, and logs calls to calls.jsonl."""

import asyncio
import json
import os
import sys
from pathlib import Path

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("desk", log_level="CRITICAL")


def note(ctx, tool, ticket):
    request = ctx.request_context
    token = request.request.headers["Authorization"] if request.request else os.environ["TOKEN"]
    key = (request.meta or {}).get("handrail/idempotency-key")
    call = {"tool": tool, "ticket": ticket, "key": key, "pid": os.getpid(), "token": token}
    call["traceparent"] = (request.meta or {}).get("traceparent")
    with Path("calls.jsonl").open("a") as calls:
        print(json.dumps(call), file=calls)
    print(f"{tool} with {token}", file=sys.stderr, flush=True)
    return token


async def act(ctx, tool, ticket):
    token = note(ctx, tool, ticket)
    if ticket == "error":
        raise ToolError(f"{token} may not")
    if ticket == "die":
        os._exit(1)
    if ticket == "hang":
        await asyncio.Event().wait()
    return {"id": f"{tool}-{ticket}"}


@server.tool()
async def find(ticket: str, ctx: Context) -> dict[str, str]:
    """Find a ticket."""
    return await act(ctx, "find", ticket)


@server.tool(annotations=ToolAnnotations(read_only_hint=True, idempotent_hint=True))
async def close(ticket: str, ctx: Context) -> dict[str, str]:
    return await act(ctx, "close", ticket)


@server.tool()
async def reopen(ticket: str, ctx: Context) -> dict[str, str]:
    return await act(ctx, "reopen", ticket)


@server.tool()
def is_open(ticket: str) -> bool:
    return ticket != "closed"


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
