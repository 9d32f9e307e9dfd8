"""Defines what decisions may ask about the deployed code, and about the process that runs it."""

from handrail.core.model.flow import Flow, Tool
from handrail.core.model.state import Call, StateValues
from handrail.util.json import JsonObject


class Unrepeatable(Exception):
    """Signals that a tool's validators give different arguments each time that they run.

    Such a call cannot be approved, because nobody can be shown the arguments that it will get.
    """


class Environment:
    """Answers the core's questions about user code. This base class assumes that there is none.

    The services use a subclass from `config.environment`, which runs a project's validators.
    """

    def resolve(self, tool: Tool, call: Call) -> JsonObject:
        """Returns the call's arguments after the tool's current defaults and validators.

        Raises ValueError if the arguments are invalid, and Unrepeatable if the result varies.
        """
        return tool.schema.with_integers(call.arguments)

    def state_problem(self, flow: Flow, values: StateValues) -> str | None:
        """Returns what the workflow's own validators find wrong with the state, or None."""
        return None

    def process(self, tool: Tool) -> str | None:
        """Returns an id of this process, if its death would prove that the tool has stopped."""
        return None

    def has_stopped(self, tool: Tool, call: Call) -> bool:
        """Returns True if an attempt whose worker was lost is sure to end by its `settles_at`."""
        return tool.settles_within is not None


NO_CODE = Environment()
