"""Fakes the outside world: a scripted model and HTTP tools on loopback that record requests."""

import asyncio
import inspect
import json
from dataclasses import dataclass

from aiohttp import web

from handrail.dev.processes import free_port


def says(text):
    """Returns a model reply that is plain text."""
    return {"content": text}


def calls(tool, **arguments):
    """Returns a model reply that calls one tool. The call id is always "0", as it is with TGI."""
    function = {"name": tool, "arguments": json.dumps(arguments)}
    return {"content": None, "tool_calls": [{"id": "0", "type": "function", "function": function}]}


def both(*replies):
    """Merges replies from `calls` into one reply that makes the calls in parallel."""
    return {"content": None, "tool_calls": [c for reply in replies for c in reply["tool_calls"]]}


@dataclass
class ToolRequest:
    """One HTTP request that a tool received. `key` is its idempotency key."""

    tool: str
    body: object
    key: str | None
    task_id: str
    http: web.Request

    def drop(self):
        """Breaks the connection, so that the worker never gets the reply."""
        self.http.transport.abort()


class World:
    """Serves an OpenAI-compatible model, and a tool of any name at `/tools/<name>`.

    A test may set `model` to a function of the request body, and `tools[name]` to a function of a
    `ToolRequest`. Either may be async, and may return an aiohttp response. By default the model
    says "Done." and a tool returns `{"ok": true}`. An exception in a handler fails the test.

    `prompts` records the bodies of model requests, and `requests` the requests to tools.
    """

    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.model = lambda body: says("Done.")
        self.tools = {}
        self.prompts = []
        self.requests = []
        self.handler_errors = []

    def script(self, *replies):
        """Makes the model give `replies[n]` in turn n of every task, even if asked again."""
        self.model = lambda body: replies[sum(m["role"] == "assistant" for m in body["messages"])]

    def hold(self, tool, result=None):
        """Makes a tool block until the returned `asyncio.Event` is set."""
        release = asyncio.Event()

        async def handler(_):
            await release.wait()
            return result or {"ok": True}

        self.tools[tool] = handler
        return release

    def requests_to(self, tool):
        return [request for request in self.requests if request.tool == tool]

    @property
    def called(self):
        """Returns the tool name of each request so far, in order."""
        return [request.tool for request in self.requests]

    async def __aenter__(self):
        app = web.Application(client_max_size=1 << 26, middlewares=[self._record_errors])
        app.add_routes([web.post("/v1/chat/completions", self._chat)])
        app.add_routes([web.route("*", "/tools/{name}{rest:.*}", self._tool)])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=2048).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()
        assert self.handler_errors == []

    @web.middleware
    async def _record_errors(self, request, handler):
        try:
            return await handler(request)
        except (web.HTTPException, ConnectionError):
            raise
        except Exception as error:
            self.handler_errors.append(error)
            raise

    async def _chat(self, request):
        self.prompts.append(body := await request.json())
        require_paired(body["messages"])
        reply = await _resolved(self.model(body))
        if isinstance(reply, web.StreamResponse):
            return reply
        message = {"role": "assistant", **reply}
        choice = {"message": message, "finish_reason": message.pop("finish_reason", "stop")}
        return web.json_response({"choices": [choice]})

    async def _tool(self, request):
        name, headers = request.match_info["name"], request.headers
        body = await request.json() if request.can_read_body else dict(request.query)
        key, task_id = headers.get("Idempotency-Key"), headers.get("Handrail-Task-Id")
        self.requests.append(seen := ToolRequest(name, body, key, task_id, request))
        reply = await _resolved(self.tools.get(name, lambda _: {"ok": True})(seen))
        return reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)


def require_paired(messages):
    """Asserts that each tool call is directly followed by its one result, as strict servers do."""
    unanswered = []
    for message in messages:
        if message["role"] == "tool":
            assert message["tool_call_id"] == unanswered.pop(0)
        else:
            assert unanswered == []
            unanswered = [call["id"] for call in message.get("tool_calls") or ()]
    assert unanswered == []


async def _resolved(value):
    return await value if inspect.isawaitable(value) else value
