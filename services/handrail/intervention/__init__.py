"""The intervention service: takes people's messages over AMQP and HTTP, and gives verdicts."""

from handrail.intervention.service import InterventionService

__all__ = ["InterventionService"]
