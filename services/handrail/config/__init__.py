"""Turns `handrail.yaml`, and the modules that it imports, into a checked `Project`."""

from handrail.config.file import ConfigError, Model
from handrail.config.project import Project, load
from handrail.config.tenants import Tenant

__all__ = ["ConfigError", "Model", "Project", "Tenant", "load"]
