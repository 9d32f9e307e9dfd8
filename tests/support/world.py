"""A scripted model server and a tool server, on loopback, that log what they are asked."""

import asyncio
import inspect
import json
from dataclasses import dataclass

from aiohttp import web

from handrail.dev.processes import free_port


def says(text):
    return {"content": text}


def calls(tool, **arguments):
    """Add two of these with `both` for parallel calls. The id never varies, as with TGI."""
    function = {"name": tool, "arguments": json.dumps(arguments)}
    return {"content": None, "tool_calls": [{"id": "0", "type": "function", "function": function}]}


def both(*replies):
    return {"content": None, "tool_calls": [c for reply in replies for c in reply["tool_calls"]]}


@dataclass
class ToolRequest:
    tool: str
    body: object
    key: str | None
    task_id: str
    http: web.Request

    def drop(self):
        """Lose the reply."""
        self.http.transport.abort()


class World:
    """`model(body)` and each of `tools[name](request)` may be async, and may return a Response."""

    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.model = lambda body: says("Done.")
        self.tools = {}
        self.prompts = []
        self.requests = []
        self.faults = []

    def script(self, *replies):
        """The model's reply to each turn of any task, so a turn asked twice gets the same."""
        self.model = lambda body: replies[sum(m["role"] == "assistant" for m in body["messages"])]

    def hold(self, tool, result=None):
        """Make a tool wait until the event that is returned is set."""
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
        return [request.tool for request in self.requests]

    async def __aenter__(self):
        app = web.Application(client_max_size=1 << 26, middlewares=[self._note_faults])
        app.add_routes([web.post("/v1/chat/completions", self._chat)])
        app.add_routes([web.route("*", "/tools/{name}{rest:.*}", self._tool)])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=2048).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()
        assert self.faults == []

    @web.middleware
    async def _note_faults(self, request, handler):
        try:
            return await handler(request)
        except (web.HTTPException, ConnectionError):
            raise
        except Exception as error:
            self.faults.append(error)
            raise

    async def _chat(self, request):
        self.prompts.append(body := await request.json())
        require_paired(body["messages"])
        reply = await _settled(self.model(body))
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
        reply = await _settled(self.tools.get(name, lambda _: {"ok": True})(seen))
        return reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)


def require_paired(messages):
    """As strict servers do: every call has exactly one result, right after it."""
    unanswered = []
    for message in messages:
        if message["role"] == "tool":
            assert message["tool_call_id"] == unanswered.pop(0)
        else:
            assert unanswered == []
            unanswered = [call["id"] for call in message.get("tool_calls") or ()]
    assert unanswered == []


async def _settled(value):
    return await value if inspect.isawaitable(value) else value
