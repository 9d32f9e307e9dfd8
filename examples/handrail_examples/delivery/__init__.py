"""Shows a delivery whose address a person can change until the courier has the parcel."""

from pathlib import Path

CONFIG = Path(__file__).with_name("handrail.yaml")
