"""The outside world: a model and tools on loopback, which write down all that is done to them."""

import asyncio
import json
import random
import time
from dataclasses import dataclass, field
from itertools import count

from aiohttp import web

from chaos.stories import TOOLS, Story
from handrail.dev.processes import LOOPBACK, free_port
from support.world import calls, says

MISHAPS = 0.01  # The share of writes that fail before their effect, and again after it.


@dataclass(slots=True)
class Visit:
    """One request to the model or a tool."""

    role: str  # model, call, undo or reconcile
    tool: str | None  # For the model, the one that it is about to ask for.
    sender: str
    at: float
    tenant: str | None = None
    key: str | None = None
    arguments: dict | None = None
    of: str | None = None  # For an undo, the key of the write.
    effect: bool = False
    until: float | None = None
    heard: bool = False  # Its sender was still there for the reply.


@dataclass(slots=True)
class Say:
    """One intervention, with the request that its sender saw and every verdict that came back."""

    message: dict
    request: dict | None
    at: float
    verdicts: list = field(default_factory=list)

    @property
    def applied(self):
        return any(verdict["applied"] for verdict in self.verdicts)


@dataclass(slots=True)
class Record:
    """All that is known of a task without asking Handrail."""

    story: Story
    began: float = field(default_factory=time.time)
    visits: list[Visit] = field(default_factory=list)
    says: list[Say] = field(default_factory=list)
    results: list[dict] = field(default_factory=list)

    def effects(self, role):
        return [visit for visit in self.visits if visit.effect and visit.role == role]


class Ledger:
    def __init__(self, seed):
        self.port = free_port()
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.records = {}
        self.down = set()  # Tools, or "model".
        self.on_visit = lambda record: None
        self._dice, self._serials = random.Random(seed), count()

    async def __aenter__(self):
        app = web.Application()
        app.add_routes([web.post("/v1/chat/completions", self._model)])
        app.add_routes([web.post("/{role}/{tool}", self._tool)])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, self.port, backlog=2048).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _model(self, request):
        messages = (await _body(request))["messages"]
        start = max(n for n, message in enumerate(messages) if message["role"] == "user")
        record = self.records[int(messages[start]["content"])]
        story, turn = record.story, sum(m["role"] == "assistant" for m in messages[start:])
        tool = story.steps[turn] if turn < len(story.steps) else None
        await self._attend(request, record, Visit("model", tool, _sender(request), time.time()))
        if "model" in self.down:
            return web.Response(status=502)
        if tool is None and story.fails:
            return web.Response(status=400)
        # A turn that is asked twice gets other arguments, as it may from a real model.
        arguments = {"story": story.number, "serial": next(self._serials), "amount": 10}
        reply = calls(tool, **arguments) if tool else says(f"Done with {story.number}.")
        choice = {"message": {"role": "assistant", **reply}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 100, "completion_tokens": 20}
        return web.json_response({"choices": [choice], "usage": usage})

    async def _tool(self, request):
        role, tool = request.match_info["role"], request.match_info["tool"]
        body, headers = await _body(request), request.headers
        arguments = body if role == "call" else body["arguments"]
        record, key = self.records[arguments["story"]], headers.get("Idempotency-Key")
        visit = Visit(role, tool, _sender(request), time.time(), headers["Handrail-Tenant"], key)
        visit.arguments, visit.of = arguments, (body.get("result") or {}).get("receipt")
        known = any(other.effect and other.key == key for other in record.visits)
        writes = key is not None and role != "reconcile"
        luck = self._dice.random() if writes else 1
        refused = tool in self.down and role == "call"
        honours_key = known and TOOLS[tool].get("idempotent", False)
        visit.effect = writes and luck >= MISHAPS and not refused and not honours_key
        await self._attend(request, record, visit)
        if refused:
            return web.Response(status=503, headers={"Handrail-Executed": "false"})
        if luck < MISHAPS:
            return web.Response(status=500)
        if luck < 2 * MISHAPS and request.transport:
            request.transport.abort()
        result = {"receipt": key}
        return web.json_response(
            {"happened": known, "result": result} if key and not writes else result
        )

    async def _attend(self, request, record, visit):
        record.visits.append(visit)
        self.on_visit(record)
        await asyncio.sleep(record.story.latency)
        visit.until, visit.heard = time.time(), request.transport is not None


async def _body(request):
    try:
        return json.loads(await request.read())
    except ConnectionError:
        raise web.HTTPBadRequest from None  # Its sender died between the head and the body.


def _sender(request):
    return request.headers["Authorization"].removeprefix("Bearer ")
