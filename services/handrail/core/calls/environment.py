"""What decisions need to know about the deployed code and the process that runs it."""

from handrail.core.model.flow import Flow, Tool
from handrail.core.model.state import Call, Values
from handrail.util.json import JsonObject


class Unrepeatable(Exception):
    """A tool's validators give other arguments each time, so nobody can be shown what will run."""


class Environment:
    """This base knows of no user code. `config.environment` has the one that services use."""

    def resolve(self, tool: Tool, call: Call) -> JsonObject:
        """Return the arguments that the tool would get now. Raises ValueError or Unrepeatable."""
        return tool.schema.with_integers(call.arguments)

    def state_fault(self, flow: Flow, values: Values) -> str | None:
        """Say what the workflow's own validators find wrong with a state, if anything."""
        return None

    def process(self, tool: Tool) -> str | None:
        """Name this process, if its death would show that a write by the tool has stopped."""
        return None

    def has_stopped(self, tool: Tool, call: Call) -> bool:
        """Say whether an attempt whose worker was lost is sure to be over by its `settles_at`."""
        return tool.settles_within is not None


NO_CODE = Environment()
