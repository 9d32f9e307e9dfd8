"""Answers the engine's questions about the code that a project has deployed."""

from pydantic import ValidationError

from handrail.config.project import Project
from handrail.core.calls.environment import Environment, Unrepeatable
from handrail.core.model.flow import Flow, Tool
from handrail.core.model.state import Call, StateValues
from handrail.sdk.functions import Function
from handrail.util.errors import describe_errors
from handrail.util.json import JsonObject


class ProjectEnvironment(Environment):
    """Runs the validators of a project's tools and workflow states for the engine."""

    def __init__(self, project: Project) -> None:
        self.project = project

    def resolve(self, tool: Tool, call: Call) -> JsonObject:
        arguments = super().resolve(tool, call)
        current = self.project.tools.get(tool.name)
        if current is None or not self.project.has(tool):
            # This worker lacks the tool. The dispatcher holds the call for a worker that has it.
            return call.effective
        is_checked = tool.level != "read" or tool.has_guard or tool.allow or tool.blocked_words
        if current.python is None or not is_checked:
            return arguments
        if self.project.dropped_argument(tool, arguments):
            return call.effective  # The call waits for a worker whose tool has these arguments.
        try:
            return _resolve_arguments(current.python, call)
        except Unrepeatable:
            raise
        except BaseException as error:  # Validators are users' code, and may raise anything.
            raise ValueError(validator_problem(error)) from None

    def state_problem(self, flow: Flow, values: StateValues) -> str | None:
        program = self.project.versions.get((flow.name, flow.version))
        try:
            if program and program.workflow:
                program.workflow.typed_state(values)
        except BaseException as error:
            return validator_problem(error)
        return None


def _resolve_arguments(function: Function, call: Call) -> JsonObject:
    """Returns a call's arguments after defaults and validators.

    An earlier result, `call.resolved`, is reused if the current defaults and validators can still
    produce exactly it. Raises Unrepeatable if validating again would give different arguments.
    """
    if call.resolved is not None and function.input_for(call.arguments, call.resolved) is not None:
        return call.resolved
    resolved = function.resolve(call.arguments)
    if resolved != call.arguments and function.input_for(call.arguments, resolved) is None:
        raise Unrepeatable
    return resolved


def validator_problem(error: BaseException) -> str:
    """Returns a message for an error that a user's validator raised."""
    if isinstance(error, ValidationError):
        return "; ".join(describe_errors(error))
    return f"a validator raised {type(error).__name__}"
