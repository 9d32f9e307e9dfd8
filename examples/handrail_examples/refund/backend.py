"""Serves the shop that the refund flow talks to. `GET /ledger` shows every effect.

Run it with `python -m handrail_examples.refund.backend PORT DATABASE`.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

import click
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, PositiveInt, ValidationError

_QUERIES = {
    "/orders/{id}": "SELECT * FROM balances WHERE order_id = ?",
    "/parcels/{id}": "SELECT * FROM parcels WHERE order_id = ?",
    "/customers/{id}/credit": "SELECT score FROM customers WHERE user_id = ?",
    "/customers/{id}/history": "SELECT earlier_refunds FROM customers WHERE user_id = ?",
    "/ledger/{id}": "SELECT * FROM ledger WHERE key = ?",
}


class Amount(BaseModel):
    cents: PositiveInt


class Shop:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        db.row_factory = sqlite3.Row
        db.executescript(Path(__file__).with_name("shop.sql").read_text())

    def app(self) -> web.Application:
        app = web.Application()
        app.add_routes(
            web.get(path, self._query_handler(query)) for path, query in _QUERIES.items()
        )
        app.router.add_post("/orders/{id}/{effect:hold|release|pay|mark|sms}", self._book)
        app.router.add_get("/ledger", self._ledger)
        app.router.add_get("/healthz", self._health)
        return app

    def _query_handler(self, query: str) -> Handler:
        async def handler(request: web.Request) -> web.Response:
            return web.json_response(dict(self._fetch_one(query, request.match_info["id"])))

        return handler

    async def _book(self, request: web.Request) -> web.Response:
        order_id, effect = request.match_info["id"], request.match_info["effect"]
        if not (key := request.headers.get("Idempotency-Key")):
            raise web.HTTPBadRequest(text="a write needs an Idempotency-Key")
        try:
            cents = Amount.model_validate_json(await request.read()).cents
        except ValidationError:
            raise web.HTTPBadRequest(text='the body must be like {"cents": 4990}') from None
        # Nothing is awaited from here on, so no other request comes between check and write.
        if not self._db.execute(_QUERIES["/ledger/{id}"], [key]).fetchone():
            refundable = self._fetch_one(_QUERIES["/orders/{id}"], order_id)["refundable"]
            if effect in ("hold", "pay") and cents > refundable:
                raise web.HTTPConflict(text=f"only {refundable} cents are refundable")
            with self._db:
                insert = "INSERT INTO ledger VALUES (NULL, ?, ?, ?, ?)"
                self._db.execute(insert, [key, effect, order_id, cents])
        entry = self._fetch_one(_QUERIES["/ledger/{id}"], key)
        if (entry["effect"], entry["order_id"], entry["cents"]) != (effect, order_id, cents):
            raise web.HTTPUnprocessableEntity(text="that key was used for another request")
        return web.json_response(dict(entry))

    async def _ledger(self, _: web.Request) -> web.Response:
        rows = self._db.execute("SELECT * FROM ledger ORDER BY entry")
        return web.json_response([dict(row) for row in rows])

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok")

    def _fetch_one(self, query: str, name: str) -> sqlite3.Row:
        row: sqlite3.Row | None = self._db.execute(query, [name]).fetchone()
        if row is None:
            raise web.HTTPNotFound(text=f"there is no record of {name}")
        return row


@click.command()
@click.argument("port", type=click.IntRange(1, 65535))
@click.argument("database", type=click.Path(dir_okay=False))
def main(port: int, database: str) -> None:
    """Serve the shop on loopback. A new DATABASE is seeded with orders A-1001 to A-1006."""
    try:
        with closing(sqlite3.connect(database)) as db:
            web.run_app(Shop(db).app(), host="127.0.0.1", port=port)
    except sqlite3.Error as error:
        raise click.ClickException(f"{database}: {error}") from None
    except OSError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
