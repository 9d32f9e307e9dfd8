"""Shows a helpdesk agent that looks up advice, checks a printer and restarts it once approved."""

from pathlib import Path

CONFIG = Path(__file__).with_name("handrail.yaml")
STARTER = Path(__file__).with_name("starter")
"""A smaller version of this project with Python tools, which `handrail init` copies."""

TICKET = "My printer PRN-001 will not connect."
