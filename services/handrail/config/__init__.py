"""Turns `handrail.yaml`, and the modules that it imports, into a checked `Project`."""

from handrail.config.file import ConfigError, Model, Tenant
from handrail.config.project import Project, load

__all__ = ["ConfigError", "Model", "Project", "Tenant", "load"]
