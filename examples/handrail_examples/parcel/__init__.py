"""Answers a "where is my parcel" ticket. Models read and advise; customers get only templates."""

from pathlib import Path

CONFIG = Path(__file__).with_name("handrail.yaml")

__all__ = ["CONFIG"]
