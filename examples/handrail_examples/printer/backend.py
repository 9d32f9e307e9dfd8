"""Serves the helpdesk's systems: a knowledge base, and printers that count their restarts."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any

import click
from aiohttp import web

from handrail_examples.printer.tickets import FIRST_STATUS, printer_of

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

# Each article and its keywords. A search that matches no keyword returns the first article.
ARTICLES = {
    "Check the printer's status, and restart it if it is offline.": "connect offline respond",
    "Open the rear tray and pull the paper out slowly.": "jam jammed stuck paper",
    "Shake the toner cartridge, or replace it.": "toner faint faded streaks blank",
}


class Helpdesk:
    """Handles the HTTP requests of the agent's tools.

    With `stall`, it carries out the first read and the first restart but never answers them. That
    keeps a worker in the middle of a call until the demo kills the worker.
    """

    def __init__(self, stall: bool) -> None:
        self._status = dict(FIRST_STATUS)
        self._restarts = dict.fromkeys(FIRST_STATUS, 0)
        self._restart_requests = 0
        self._replies: dict[str, dict[str, str]] = {}
        self._to_stall = {"read", "write"} if stall else set()
        self._stalled: str | None = None

    def app(self) -> web.Application:
        app = web.Application()
        app.add_routes(
            [
                web.post("/search", self._stalling("read", self._search)),
                web.post("/status", self._stalling("read", self._check)),
                web.post("/restart", self._stalling("write", self._restart)),
                web.post("/may-restart", self._may_restart),
                web.get("/state", self._state),
            ]
        )
        return app

    async def _search(self, request: web.Request) -> web.Response:
        words = set(re.findall(r"\w+", str((await _body(request)).get("query")).lower()))
        best = max(ARTICLES, key=lambda article: len(words & set(ARTICLES[article].split())))
        return web.json_response({"advice": best})

    async def _check(self, request: web.Request) -> web.Response:
        printer = printer_of(await _body(request))
        status = self._status.get(printer, "unknown")
        return web.json_response({"printer_id": printer, "status": status})

    async def _may_restart(self, request: web.Request) -> web.Response:
        """Answers the restart tool's guard with `true`, or with the reason for refusing."""
        printer = printer_of((await _body(request)).get("arguments"))
        status = self._status.get(printer, "unknown")
        return web.json_response(status == "offline" or f"{printer} is {status}, not offline")

    async def _restart(self, request: web.Request) -> web.Response:
        printer = printer_of(await _body(request))
        key = request.headers.get("Idempotency-Key")
        if not key:
            raise web.HTTPBadRequest(text="a restart needs an Idempotency-Key")
        if printer not in self._status:
            raise web.HTTPNotFound(text=f"there is no printer {printer}")
        self._restart_requests += 1
        if key not in self._replies:
            self._restarts[printer] += 1
            self._status[printer] = "online"
            self._replies[key] = {"printer_id": printer, "result": "restarted", "status": "online"}
        return web.json_response(self._replies[key])

    async def _state(self, _: web.Request) -> web.Response:
        return web.json_response(
            {
                "status": self._status,
                "restarts": self._restarts,
                "restart_requests": self._restart_requests,
                "stalled": self._stalled,
            }
        )

    def _stalling(self, kind: str, handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            response = await handler(request)
            if kind in self._to_stall:
                self._to_stall.remove(kind)
                self._stalled = kind
                try:
                    await asyncio.Future()  # aiohttp cancels this when the caller disconnects.
                finally:
                    self._stalled = None
            return response

        return handle


async def _body(request: web.Request) -> dict[str, Any]:
    try:
        return dict(await request.json())
    except (ValueError, TypeError):
        raise web.HTTPBadRequest(text="the body must be a JSON object") from None


@click.command()
@click.argument("port", type=click.IntRange(1, 65535))
@click.option("--stall", is_flag=True, help="Never answer the first read or the first restart.")
def main(port: int, stall: bool) -> None:
    """Serve the helpdesk on loopback."""
    try:
        web.run_app(Helpdesk(stall).app(), host="127.0.0.1", port=port, handler_cancellation=True)
    except OSError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
