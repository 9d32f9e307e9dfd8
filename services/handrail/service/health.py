"""Serves `/healthz`, `/readyz` and `/metrics`, which every service has."""

import math
from collections.abc import Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from handrail.store import Store, StoreUnavailable
from handrail.telemetry.metrics import FLEET_GAUGES
from handrail.util.json import encode


def routes(store: Store, readiness: Callable[[], dict[str, bool]]) -> list[web.RouteDef]:
    async def healthz(_: web.Request) -> web.Response:
        return web.json_response({"alive": True})

    async def readyz(request: web.Request) -> web.Response:
        checks = readiness()
        # The HTTP API works without the broker, so a load balancer can ask with `?only=redis`.
        ready = checks.get(only) if (only := request.query.get("only")) else all(checks.values())
        return web.json_response(body=encode(checks), status=200 if ready else 503)

    async def metrics(_: web.Request) -> web.Response:
        figures = await _fleet_figures(store)
        for name, gauge in FLEET_GAUGES.items():
            # An unknown figure is NaN, because a zero would make an autoscaler remove the workers.
            gauge.set(figures.get(name, math.nan))
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    return [web.get(f"/{handler.__name__}", handler) for handler in (healthz, readyz, metrics)]


async def _fleet_figures(store: Store) -> dict[str, float]:
    try:
        load, workers = await store.fleet.load(), await store.fleet.workers()
    except StoreUnavailable:
        return {}
    return {
        "demand": load.demand,
        "capacity": sum(worker.concurrency for worker in workers),
        "open_requests": load.open_requests,
        "outbox_letters": load.outbox_messages,
        "redis_memory_ratio": load.memory_used / load.memory_allowed,
    }
