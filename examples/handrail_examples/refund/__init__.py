"""Shows a refund that a rule approves if the risk is low, and a person reviews if in doubt."""

from pathlib import Path

from handrail_examples.refund.cases import CASES

CONFIG = Path(__file__).with_name("handrail.yaml")

__all__ = ["CASES", "CONFIG"]
