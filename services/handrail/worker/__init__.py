"""The worker: claims tasks while it has free slots, and runs them."""

from handrail.worker.service import Worker

__all__ = ["Worker"]
