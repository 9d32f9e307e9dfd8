"""Finds out whether a write that a lost worker had begun can still be running."""

from handrail.config.environment import ProjectEnvironment
from handrail.core.model.flow import Tool
from handrail.core.model.state import Call
from handrail.executor.processes import has_ended, this_process


class WorkerEnvironment(ProjectEnvironment):
    def process(self, tool: Tool) -> str | None:
        present = self.project.tools.get(tool.name)
        if present is None or present.function is None:
            return None
        return "isolated" if present.isolated else this_process()

    def has_stopped(self, tool: Tool, call: Call) -> bool:
        process = call.started.process if call.started else None
        if process is None:
            return super().has_stopped(tool, call)
        # An isolated function is killed at its timeout, whatever has become of its worker.
        return process == "isolated" or has_ended(process)
