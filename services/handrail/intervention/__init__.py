"""The intervention service: judges interventions, delivers cards, and serves operators."""

from handrail.intervention.service import InterventionService

__all__ = ["InterventionService"]
