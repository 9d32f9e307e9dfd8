"""Reads printer ids out of a ticket, and judges how the ticket was handled."""

import re
from collections.abc import Sequence
from typing import Any

from handrail import RequestView, TaskView

FIRST_STATUS = {"PRN-001": "offline", "PRN-002": "online", "PRN-003": "offline"}

# Not \b, which finds no boundary between Chinese and Latin letters.
_PRINTER_ID = re.compile(r"(?<![A-Z0-9])[A-Z]{2,5}-[0-9]+")


def printers_in(ticket: str) -> list[str]:
    return list(dict.fromkeys(_PRINTER_ID.findall(ticket.upper())))


def verify(
    ticket: str,
    view: TaskView,
    decisions: Sequence[tuple[RequestView, str]],
    restarts: dict[str, int],
) -> str | None:
    """Returns what went wrong, if anything, by comparing the approvals with the restarts."""
    if view.status != "succeeded":
        return f"the task {view.status}: {view.error.detail if view.error else 'no reason given'}"
    asked = [(printer_of(request.arguments), decision) for request, decision in decisions]
    for printer, count in restarts.items():
        if count != (approvals := asked.count((printer, "approve"))):
            return f"{printer} had {count} restarts for {approvals} approvals"
    for printer in printers_in(ticket):
        if FIRST_STATUS.get(printer) == "offline" and printer not in dict(asked):
            return f"{printer} is offline, and the agent never asked to restart it"
    # Small models make things up. Only the plainest case is caught.
    if "I restarted" in view.output and not any(restarts.values()):
        return "the model says that it restarted a printer, and none was restarted"
    return None


def printer_of(arguments: dict[str, Any] | None) -> str:
    return str((arguments or {}).get("printer_id", "")).strip().upper()
