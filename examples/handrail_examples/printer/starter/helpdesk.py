"""Defines the agent's tools. The model sees each function's name, parameters and docstring."""

import handrail

# This dict replaces your real systems. It is in the worker's memory, so a restart resets it.
PRINTERS = {"PRN-001": "offline", "PRN-002": "online", "PRN-003": "offline"}


@handrail.tool(level="read")
def check_printer_status(printer_id: str) -> dict[str, str]:
    """Whether a printer is online."""
    return {"printer_id": printer_id, "status": PRINTERS.get(printer_id, "unknown")}


# A critical tool runs only after a person has approved its exact arguments.
@handrail.tool(level="critical", approval=handrail.Approval(expires_in="1h"))
def restart_printer(printer_id: str) -> dict[str, str]:
    """Restart a printer that is offline."""
    if printer_id not in PRINTERS:
        raise handrail.ToolError(f"there is no printer {printer_id}")
    PRINTERS[printer_id] = "online"
    return {"printer_id": printer_id, "result": "restarted", "status": "online"}
