"""A "where is my parcel" ticket: models read and advise, and the customer gets only templates."""

from pathlib import Path

CONFIG = Path(__file__).with_name("handrail.yaml")

__all__ = ["CONFIG"]
