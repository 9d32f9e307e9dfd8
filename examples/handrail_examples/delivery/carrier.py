"""Keeps a carrier's records in SQLite. Writes with the same idempotency key are recorded once."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from handrail import Context


def print_label(ctx: Context, order_id: str, address: str) -> None:
    """Give the carrier the parcel's address."""
    _book(ctx, "label", order_id, address)


def void_label(ctx: Context, order_id: str, address: str) -> None:
    _book(ctx, "void", order_id, address)


def hand_over(ctx: Context, order_id: str, address: str) -> None:
    """Give the courier the parcel."""
    _book(ctx, "hand_over", order_id, address)


def history(order_id: str) -> list[tuple[str, str]]:
    """Returns each effect on an order, with its address, oldest first."""
    with _records() as db:
        query = "SELECT effect, address FROM ledger WHERE order_id = ? ORDER BY rowid"
        return db.execute(query, [order_id]).fetchall()


def _book(ctx: Context, effect: str, order_id: str, address: str) -> None:
    with _records() as db:
        entry = [ctx.idempotency_key, effect, order_id, address]
        db.execute("INSERT OR IGNORE INTO ledger VALUES (?, ?, ?, ?)", entry)


@contextmanager
def _records() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(os.environ.get("CARRIER_DATABASE", "carrier.db"))) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS ledger (key UNIQUE, effect, order_id, address)")
        yield db
