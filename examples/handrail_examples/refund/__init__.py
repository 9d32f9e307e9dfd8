"""A refund: paid by rule when all is well, and reviewed by a person when it is not."""

from pathlib import Path

from handrail_examples.refund.cases import CASES

CONFIG = Path(__file__).with_name("handrail.yaml")

__all__ = ["CASES", "CONFIG"]
