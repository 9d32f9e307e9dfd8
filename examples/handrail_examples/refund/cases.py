"""Defines three refunds to try, and what the shop's ledger must show after each."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import httpx

from handrail import TaskView

Decision: TypeAlias = Literal["approve", "reject"] | None

PAID = ["hold", "pay", "mark", "sms"]
RELEASED = ["hold", "release"]


@dataclass(frozen=True)
class Case:
    title: str
    input: dict[str, str]
    cents: int
    decision: Decision
    """What the reviewer is meant to say, or None where no review is due."""

    def verify(self, shop_url: str, view: TaskView, decision: Decision) -> str | None:
        """Returns what went wrong, if anything, given the reviewer's actual `decision`."""
        if (decision is None) != (self.decision is None):
            return "it went to a reviewer needlessly" if decision else "nobody reviewed it"
        outcome = "declined" if decision == "reject" else "refunded"
        effects = RELEASED if decision == "reject" else PAID
        ledger = httpx.get(f"{shop_url}/ledger", trust_env=False).raise_for_status().json()
        found = [
            (e["effect"], e["cents"]) for e in ledger if e["order_id"] == self.input["order_id"]
        ]
        if found != [(effect, self.cents) for effect in effects]:
            actual = ", ".join(f"{effect} {cents}" for effect, cents in found) or "nothing"
            return f"the ledger shows {actual}; expected {', '.join(effects)} of {self.cents} cents"
        if view.outcome != outcome:
            return f"the task is {view.outcome or view.status}; expected {outcome}"
        return None


CASES = (
    Case(
        "A good credit score: paid unattended",
        {"order_id": "A-1001", "reason": "The shoes are too small"},
        cents=4990,
        decision=None,
    ),
    Case(
        "A borderline score: paid once a person approves",
        {"order_id": "A-1002", "reason": "The lamp is not the colour in the picture"},
        cents=12900,
        decision="approve",
    ),
    Case(
        "A stuck parcel: rejected, and the hold is released",
        {"order_id": "A-1003", "reason": "The laptop never arrived"},
        cents=89900,
        decision="reject",
    ),
)
