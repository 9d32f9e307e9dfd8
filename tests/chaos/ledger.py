"""Serves the model and the tools on loopback, and records every request and effect by task."""

import asyncio
import json
import random
import time
from dataclasses import dataclass, field
from itertools import count

from aiohttp import web

from chaos.project import TOOLS
from chaos.scenarios import Scenario
from handrail.dev.processes import LOOPBACK, free_port
from support.world import calls, says

# This share of writes fails without effect. The same share takes effect and loses its reply.
FAILURE_RATE = 0.01


@dataclass(slots=True)
class LedgerEntry:
    """One HTTP request to the model or a tool. It arrived `at` and was served `until`."""

    role: str  # One of "model", "call", "undo" and "reconcile".
    tool: str | None  # For a model request, this is the tool that the reply will call.
    sender: str  # The name of the worker replica.
    at: float
    tenant: str | None = None
    key: str | None = None
    arguments: dict | None = None
    of: str | None = None  # For an undo, the key of the write.
    effect: bool = False  # True if the write or the undo took effect.
    until: float | None = None
    sender_connected: bool = False  # True if the connection was still open for the reply.


@dataclass(slots=True)
class SentIntervention:
    """One intervention, with the request that its sender saw and every verdict that came back."""

    message: dict
    request: dict | None
    at: float
    verdicts: list = field(default_factory=list)

    @property
    def applied(self):
        return any(verdict["applied"] for verdict in self.verdicts)


@dataclass(slots=True)
class TaskRecord:
    """Everything that is known about a task without reading its journal."""

    scenario: Scenario
    began: float = field(default_factory=time.time)
    entries: list[LedgerEntry] = field(default_factory=list)
    interventions: list[SentIntervention] = field(default_factory=list)
    results: list[dict] = field(default_factory=list)

    def effects(self, role):
        return [entry for entry in self.entries if entry.effect and entry.role == role]


class Ledger:
    """Plays the model and the tools for each task. `records` is keyed by scenario number."""

    def __init__(self, seed):
        self.port = free_port()
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.records = {}
        self.down = set()  # The names of the tools that are down, and "model" if the model is.
        self.on_entry = lambda record: None
        self._rng, self._serials = random.Random(seed), count()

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
        scenario, turn = record.scenario, sum(m["role"] == "assistant" for m in messages[start:])
        tool = scenario.steps[turn] if turn < len(scenario.steps) else None
        await self._record_and_delay(
            request, record, LedgerEntry("model", tool, _sender(request), time.time())
        )
        if "model" in self.down:
            return web.Response(status=502)
        if tool is None and scenario.fails:
            return web.Response(status=400)
        # A turn that is asked twice gets other arguments, as it may from a real model.
        arguments = {"scenario": scenario.number, "serial": next(self._serials), "amount": 10}
        reply = calls(tool, **arguments) if tool else says(f"Done with {scenario.number}.")
        choice = {"message": {"role": "assistant", **reply}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 100, "completion_tokens": 20}
        return web.json_response({"choices": [choice], "usage": usage})

    async def _tool(self, request):
        role, tool = request.match_info["role"], request.match_info["tool"]
        body, headers = await _body(request), request.headers
        arguments = body if role == "call" else body["arguments"]
        record, key = self.records[arguments["scenario"]], headers.get("Idempotency-Key")
        entry = LedgerEntry(
            role, tool, _sender(request), time.time(), headers["Handrail-Tenant"], key
        )
        entry.arguments, entry.of = arguments, (body.get("result") or {}).get("receipt")
        already_done = any(other.effect and other.key == key for other in record.entries)
        writes = key is not None and role != "reconcile"
        draw = self._rng.random() if writes else 1
        refused = tool in self.down and role == "call"
        deduplicated = already_done and TOOLS[tool].get("idempotent", False)
        entry.effect = writes and draw >= FAILURE_RATE and not refused and not deduplicated
        await self._record_and_delay(request, record, entry)
        if refused:
            return web.Response(status=503, headers={"Handrail-Executed": "false"})
        if draw < FAILURE_RATE:
            return web.Response(status=500)
        if draw < 2 * FAILURE_RATE and request.transport:
            request.transport.abort()
        result = {"receipt": key}
        return web.json_response(
            {"happened": already_done, "result": result} if key and not writes else result
        )

    async def _record_and_delay(self, request, record, entry):
        record.entries.append(entry)
        self.on_entry(record)
        await asyncio.sleep(record.scenario.latency)
        entry.until, entry.sender_connected = time.time(), request.transport is not None


async def _body(request):
    try:
        return json.loads(await request.read())
    except ConnectionError:
        raise web.HTTPBadRequest from None  # The sender died between the headers and the body.


def _sender(request):
    """Returns the name of the replica that sent the request, which it uses as its API key."""
    return request.headers["Authorization"].removeprefix("Bearer ")
