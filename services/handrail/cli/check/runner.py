"""Runs all the checks of `handrail check`. A problem in one does not stop the others."""

import asyncio
from pathlib import Path

from handrail.cli.check import approvers, channels, servers
from handrail.cli.check.finding import Finding
from handrail.config import ConfigError, Project, load
from handrail.engine.context import ServiceSettings


def run_checks(
    config: Path,
    fleet: ServiceSettings | None,
    send_test: bool = False,
    public_url: str | None = None,
) -> list[Finding]:
    """Returns the findings. If `fleet` is None, no server is contacted."""
    project: Project | None = None
    try:
        project = load(config)
    except ConfigError as error:
        findings = [Finding(False, "configuration", line) for line in str(error).splitlines()]
    else:
        defined = ", ".join(project.programs) or "no agent or workflow"
        findings = [Finding(True, "configuration", f"{config} defines {defined}")]
        findings += approvers.examine(project) + channels.examine(project)
    if fleet:
        findings += asyncio.run(servers.examine(project, fleet))
    if fleet and project and send_test:
        findings += asyncio.run(channels.send_tests(project, fleet, public_url))
    return findings
