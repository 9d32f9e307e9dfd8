"""A printer helpdesk: search the knowledge base, check the printer, restart it after approval."""

from pathlib import Path

CONFIG = Path(__file__).with_name("handrail.yaml")
STARTER = Path(__file__).with_name("starter")
"""A smaller one with Python tools, which `handrail init` copies."""

TICKET = "My printer PRN-001 will not connect."
