"""Serves an in-memory help desk for the parcel flow. `GET /tickets/ID` shows every effect.

Run it with `python -m handrail_examples.parcel.backend PORT`.
"""

from collections import defaultdict
from typing import Literal, TypeVar

import click
from aiohttp import web
from pydantic import BaseModel, ValidationError

CUSTOMERS = {"A-1001": "alice", "A-1002": "alice", "A-1003": "alice", "A-1004": "bob"}
PARCELS = {
    "A-1001": {"status": "on_its_way", "place": "Leeds", "quiet_hours": 3},
    "A-1002": {"status": "on_its_way", "place": "Dover", "quiet_hours": 70},
    "A-1003": {"status": "not_shipped", "place": "our warehouse", "quiet_hours": 1},
    "A-1004": {"status": "delivered", "place": "the front desk", "quiet_hours": 50},
}
TEMPLATES = {
    "not_shipped": "Order {order_id} has not left {place} yet.",
    "on_its_way": "Order {order_id} is on its way, and was last seen in {place}.",
    "delivered": "Order {order_id} was delivered to {place}.",
    "investigating": "We are looking into order {order_id}, and will be in touch.",
}


class Note(BaseModel):
    advice: str
    priority: Literal["normal", "high"]


class Message(BaseModel):
    template_id: str
    variables: dict[str, str]


Body = TypeVar("Body", bound=BaseModel)


class HelpDesk:
    def __init__(self) -> None:
        self._notes: dict[str, dict[str, str]] = {}
        # The messages that were sent, by ticket id and then by idempotency key.
        self._sent: defaultdict[str, dict[str, str]] = defaultdict(dict)

    def app(self) -> web.Application:
        app = web.Application()
        app.router.add_get("/orders/{id}", self._order)
        app.router.add_get("/orders/{id}/parcel", self._parcel)
        app.router.add_get("/tickets/{id}", self._ticket)
        app.router.add_put("/tickets/{id}", self._note)
        app.router.add_post("/tickets/{id}/messages", self._send)
        app.router.add_get("/healthz", self._health)
        return app

    async def _order(self, request: web.Request) -> web.Response:
        return web.json_response({"customer": CUSTOMERS[_order_id(request)]})

    async def _parcel(self, request: web.Request) -> web.Response:
        return web.json_response(PARCELS[_order_id(request)])

    async def _ticket(self, request: web.Request) -> web.Response:
        ticket = request.match_info["id"]
        messages = list(self._sent.get(ticket, {}).values())
        return web.json_response({**self._notes.get(ticket, {}), "messages": messages})

    async def _note(self, request: web.Request) -> web.Response:
        self._notes[request.match_info["id"]] = (await _read(request, Note)).model_dump()
        return await self._ticket(request)

    async def _send(self, request: web.Request) -> web.Response:
        message = await _read(request, Message)
        if not (key := request.headers.get("Idempotency-Key")):
            raise web.HTTPBadRequest(text="a message needs an Idempotency-Key")
        try:
            text = TEMPLATES[message.template_id].format_map(message.variables)
        except KeyError as error:
            raise web.HTTPBadRequest(text=f"there is no template or variable {error}") from None
        sent = self._sent[request.match_info["id"]].setdefault(key, text)
        return web.json_response({"sent": sent})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok")


def _order_id(request: web.Request) -> str:
    if (order_id := request.match_info["id"]) not in CUSTOMERS:
        raise web.HTTPNotFound(text=f"there is no order {order_id}")
    return order_id


async def _read(request: web.Request, model: type[Body]) -> Body:
    try:
        return model.model_validate_json(await request.read())
    except ValidationError:
        raise web.HTTPBadRequest(text=f"the body needs {', '.join(model.model_fields)}") from None


@click.command()
@click.argument("port", type=click.IntRange(1, 65535))
def main(port: int) -> None:
    """Serve the help desk on loopback. Orders A-1001 to A-1003 are alice's, and A-1004 is bob's."""
    try:
        web.run_app(HelpDesk().app(), host="127.0.0.1", port=port)
    except OSError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
