"""How many tokens to reserve for a request before it is made."""

from handrail.config import Model
from handrail.core.flow import Agent, Flow
from handrail.core.state import TaskState
from handrail.llm.prompt import build, style_of
from handrail.llm.server import estimate


def prompt_tokens(flow: Flow, task: TaskState, agent: Agent, model: Model) -> int:
    try:
        prompt = build(flow, task, agent, style_of(model.protocol or "json", model.kind == "tgi"))[
            1
        ]
    except ValueError:
        return 0  # Asking will fail the same way, and say why.
    return estimate(prompt)
