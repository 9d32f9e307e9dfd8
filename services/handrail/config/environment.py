"""Answers the engine's questions about the code that a project has deployed."""

from pydantic import ValidationError

from handrail.config.project import Project
from handrail.core.calls.environment import Environment, Unrepeatable
from handrail.core.model.flow import Flow, Tool
from handrail.core.model.state import Call, Values
from handrail.sdk.functions import Function
from handrail.util.errors import describe_errors
from handrail.util.json import JsonObject


class ProjectEnvironment(Environment):
    def __init__(self, project: Project) -> None:
        self.project = project

    def resolve(self, tool: Tool, call: Call) -> JsonObject:
        given = super().resolve(tool, call)
        present = self.project.tools.get(tool.name)
        if present is None or not self.project.has(tool):
            return call.effective  # The call waits for a worker that has its tool.
        is_checked = tool.level != "read" or tool.has_guard or tool.allow or tool.blocked_words
        if present.python is None or not is_checked:
            return given
        if self.project.dropped_argument(tool, given):
            return call.effective  # It waits for a worker whose tool has these arguments.
        try:
            return _resolved(present.python, call)
        except Unrepeatable:
            raise
        except BaseException as error:  # Validators are users' code.
            raise ValueError(validator_fault(error)) from None

    def state_fault(self, flow: Flow, values: Values) -> str | None:
        program = self.project.versions.get((flow.name, flow.version))
        try:
            if program and program.workflow:
                program.workflow.typed_state(values)
        except BaseException as error:
            return validator_fault(error)
        return None


def _resolved(function: Function, call: Call) -> JsonObject:
    """Keep to the arguments on record for as long as the function can be given exactly those."""
    if call.resolved is not None and function.input_for(call.arguments, call.resolved) is not None:
        return call.resolved
    resolved = function.resolve(call.arguments)
    if resolved != call.arguments and function.input_for(call.arguments, resolved) is None:
        raise Unrepeatable
    return resolved


def validator_fault(error: BaseException) -> str:
    if isinstance(error, ValidationError):
        return "; ".join(describe_errors(error))
    return f"a validator raised {type(error).__name__}"
