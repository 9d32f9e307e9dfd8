"""The intake service: accepts tasks over AMQP and HTTP, and lets callers read them."""

from handrail.intake.service import Intake

__all__ = ["Intake"]
