"""Finds out whether a write that a lost worker had begun can still be running."""

from handrail.config.environment import ProjectEnvironment
from handrail.core.model.flow import Tool
from handrail.core.model.state import Call
from handrail.executor.processes import has_ended, this_process


class WorkerEnvironment(ProjectEnvironment):
    """A ProjectEnvironment that can also tell whether the process that ran a write has ended."""

    def process(self, tool: Tool) -> str | None:
        """Returns the name of the process that will run a Python tool, for its start record."""
        current = self.project.tools.get(tool.name)
        if current is None or current.function is None:
            return None
        return "isolated" if current.isolated else this_process()

    def has_stopped(self, tool: Tool, call: Call) -> bool:
        """Returns True if a lost worker's write is sure not to run on past its timeout."""
        process = call.started.process if call.started else None
        if process is None:
            return super().has_stopped(tool, call)
        # An isolated function is killed at its timeout, whatever has become of its worker.
        return process == "isolated" or has_ended(process)
