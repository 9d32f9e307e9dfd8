"""Calls tools on MCP servers. It is imported on demand, as the MCP SDK takes a second to load."""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client import session as sdk_session
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from handrail.executor import processes
from handrail.executor.attempt import Attempt, json_or_text
from handrail.executor.pool import Pooled, ResourcePool, cause_of
from handrail.executor.secrets import Redactor
from handrail.http_client import NoReply, NotSent, StillRunning
from handrail.sdk import Mcp, McpServer, ToolError
from handrail.sdk.placeholders import Filler
from handrail.telemetry import spans
from handrail.util.hashing import digest
from handrail.util.json import Json

log = logging.getLogger(__name__)

# These libraries log URLs and replies, which may hold secrets. Handrail reports each failure
# itself, with the secrets redacted.
for _library in ("mcp", "httpx2"):
    logging.getLogger(_library).setLevel(logging.CRITICAL)
# The SDK's session module logs under the bare name "client". A user's module may have that name
# too, so only the records that come from the SDK's file are dropped.
logging.getLogger("client").addFilter(lambda record: record.pathname != sdk_session.__file__)

_MAX_PAGES = 100
_VARIABLE = "HANDRAIL_MCP_PROCESS"
_CLOSE_TIMEOUT_SECONDS = 6


@dataclass(frozen=True)
class McpConnection:
    client: Client
    # A random value of the environment variable `_VARIABLE`, by which a stdio server and its child
    # processes can be found.
    process: str


async def call(pool: ResourcePool, directory: Path, target: Mcp, attempt: Attempt) -> Json:
    """Calls an MCP tool over a pooled connection, and returns its result."""
    server, filler, ctx = target.server, attempt.filler, attempt.ctx
    arguments = attempt.arguments if target.arguments is None else filler.json(target.arguments)
    values = [filler.value(name) for name in sorted(server.placeholders)]
    owner = None if server.shared else ctx.tenant
    key = digest(server.command, server.env, server.url, server.headers, values, owner)
    use = partial(pool.use, key, partial(connect, server, filler, directory, attempt.redactor))
    try:
        for _ in range(2):
            async with use("its MCP server") as pooled:
                # A write tests the connection first. If the connection had died while idle, the
                # write would look as if its reply was lost, and its outcome would be unknown.
                problem = await _probe(pooled, target.tool, attempt) if attempt.write else None
                if problem is None:
                    attempt.require_on_time()
                    return await _call(pooled, target, arguments, attempt)
    except StillRunning as error:
        if attempt.write and server.command and await _has_ended(pooled):
            raise NoReply(f"{error}; its process has ended") from None
        raise
    raise NotSent(f"its MCP server is unavailable: {problem}")


async def _has_ended(pooled: Pooled[McpConnection]) -> bool:
    """Returns True if all the processes of a stdio server are gone.

    If the pool has retired the connection, the server is first given time to close.
    """
    if pooled.retired:
        await asyncio.wait([pooled.task], timeout=_CLOSE_TIMEOUT_SECONDS)
    name = pooled.resource.process
    return pooled.task.done() and not await asyncio.to_thread(
        processes.any_process_has, _VARIABLE, name
    )


@asynccontextmanager
async def connect(
    server: McpServer, filler: Filler, directory: Path, redactor: Redactor
) -> AsyncIterator[McpConnection]:
    """Connects to an HTTP server, or starts a stdio server. Raises NotSent if that fails."""
    # Holds the status of the last HTTP response, if that was an error.
    error_status: list[int] = []
    name = secrets.token_hex(8)

    async def note_status(response: httpx2.Response) -> None:
        error_status[:] = [response.status_code] if response.is_error else []

    async with AsyncExitStack() as stack:
        if server.url:
            http = httpx2.AsyncClient(
                headers=filler.headers(server.headers),
                timeout=httpx2.Timeout(None, connect=5),
                # The number of connections is unlimited, because a write that waited for one could
                # be sent after its `send_by` time.
                limits=httpx2.Limits(max_connections=None, keepalive_expiry=1),
                event_hooks={"response": [note_status]},
                trust_env=False,
            )
            transport = streamable_http_client(
                filler.url(server.url),
                http_client=await stack.enter_async_context(http),
                keep_open_on_network_error=True,
            )
        else:
            program, *args = server.command
            env = filler.texts(server.env) | {_VARIABLE: name}
            launch = StdioServerParameters(command=program, args=args, env=env, cwd=directory)
            transport = stdio_client(
                launch, await stack.enter_async_context(_stderr_to_log(redactor))
            )
        # Results are not validated, because a write with a malformed result still took place.
        client = Client(transport, cache=None, validate_tool_results=False)
        try:
            await stack.enter_async_context(client)
        except Exception as error:
            raise NotSent(f"HTTP {error_status[0]}" if error_status else cause_of(error)) from None
        yield McpConnection(client, name)


async def list_tools(client: Client) -> dict[str, types.Tool]:
    tools: dict[str, types.Tool] = {}
    cursor = None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools |= {tool.name: tool for tool in page.tools}
        if not (cursor := page.next_cursor):
            break
    return tools


async def _probe(pooled: Pooled[McpConnection], tool: str, attempt: Attempt) -> str | None:
    """Returns what is wrong with the connection, or None if it works.

    Raises ToolError if the server does not have the tool.
    """
    try:
        async with asyncio.timeout(attempt.timeout / 1000):
            tools = await list_tools(pooled.resource.client)
    except Exception as error:
        pooled.retire()
        return cause_of(error)
    if tool not in tools:
        raise ToolError(f"its MCP server has no tool {tool}")
    return None


async def _call(
    pooled: Pooled[McpConnection], target: Mcp, arguments: Json, attempt: Attempt
) -> Json:
    ctx = attempt.ctx
    meta: Any = {"handrail/tenant": ctx.tenant, "handrail/task-id": ctx.task_id}
    meta |= spans.headers()
    if attempt.sends_key:
        meta["handrail/idempotency-key"] = ctx.idempotency_key
    # MCP does not say whether a tool did part of its work before it reported an error. So the
    # outcome of a write is unknown, unless the tool is declared `atomic`.
    error_type = NoReply if attempt.write and not target.atomic else ToolError
    try:
        async with asyncio.timeout(attempt.timeout / 1000):
            result = await pooled.resource.client.call_tool(target.tool, arguments, meta=meta)
    except TimeoutError:
        pooled.retire()
        raise StillRunning(f"no reply within {attempt.timeout / 1000:g} s") from None
    except (ConnectionClosedError, SessionNotFoundError) as error:
        pooled.retire()
        # A server that has lost its client may well finish the call.
        raise StillRunning(f"the connection to its MCP server broke: {error}") from None
    except MCPError as error:
        refused = error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
        raise (error_type if refused else StillRunning)(
            f"MCP error {error.code}: {error}"
        ) from None
    text = "\n".join(map(_text, result.content))
    if result.is_error:
        raise error_type(text or "it reported an error")
    match result.structured_content:
        case None:
            return json_or_text(text.encode())
        case {"result": value, **others} if not others:  # Servers wrap a non-object in this way.
            return value
        case value:
            return value


def _text(block: types.ContentBlock) -> str:
    match block:
        case (
            types.TextContent(text=text)
            | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
        ):
            return text
        case types.ResourceLink(uri=uri):
            return str(uri)
    return f"[{block.type} left out]"


async def _whole_lines(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """Yields the reader's lines, and drops all of any line that is over the reader's limit.

    `readline` would return the end of such a line, in which half a secret would escape redaction.
    """
    is_too_long = False
    while not reader.at_eof():
        try:
            line = await reader.readuntil()
        except asyncio.IncompleteReadError as end:
            line = end.partial
        except asyncio.LimitOverrunError as overrun:
            await reader.readexactly(overrun.consumed)
            is_too_long = True
            continue
        if not is_too_long:
            yield line
        is_too_long = False


@asynccontextmanager
async def _stderr_to_log(redactor: Redactor) -> AsyncIterator[TextIO]:
    """Yields a pipe for a server's stderr, and logs each line from it with secrets redacted."""
    reading, writing = os.pipe()
    lines = asyncio.StreamReader(limit=1 << 20)
    pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(lines), os.fdopen(reading, "rb")
    )

    async def relay() -> None:
        async for line in _whole_lines(lines):
            if text := line.decode(errors="replace").rstrip():
                log.info("%s", redactor.text(text), extra={"event": "mcp_server_said"})

    relaying = asyncio.create_task(relay())
    try:
        with os.fdopen(writing, "w") as stream:
            yield stream
    finally:
        # Wait briefly for the server's last lines, because they often say why it died.
        await asyncio.wait([relaying], timeout=0.2)
        pipe.close()
