"""Intake: takes tasks over AMQP and HTTP, and shows them to their callers."""

from handrail.intake.service import Intake

__all__ = ["Intake"]
