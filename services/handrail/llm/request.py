"""Defines the request for one model turn."""

from handrail.config import Project
from handrail.core.model.commands import AskModel
from handrail.core.model.flow import AgentStep, Flow
from handrail.core.model.state import TaskState
from handrail.llm import validators
from handrail.llm.prompt import build
from handrail.llm.protocols import ToolProtocol
from handrail.llm.wire import Prompt
from handrail.telemetry import content, spans
from handrail.util.json import Json


class TemplateFailed(Exception):
    """Says that an agent's instructions could not be rendered, which no fallback model can fix."""


class ModelRequest:
    """Describes a request for one model turn.

    It caches the prompt, which is needed twice: to estimate its tokens, and to send it.
    """

    def __init__(
        self, flow: Flow, task: TaskState, work: AskModel, project: Project | None = None
    ) -> None:
        """Creates the request. If `project` is given, its Python types validate the answer."""
        self._project = project
        self.flow = flow
        self.task = task
        self.agent = work.agent
        self.model = work.model
        self.intent = work.agent.intent if work.for_intent else None
        self._prompts: dict[str, tuple[ToolProtocol, Prompt]] = {}

    @property
    def agent_model(self) -> str:
        """Returns the agent's own model. `model` differs if an open breaker chose a fallback."""
        step = self.flow.steps[self.task.visit.step]
        assert isinstance(step, AgentStep)
        return step.agent.model

    async def validate(self, answer: Json) -> str | None:
        """Returns why the project's validators reject an answer that fits its schema, or None."""
        if self._project is None:
            return None
        validator = validators.intent_problem if self.intent else validators.answer_problem
        return await validator(self._project, self.flow, self.task, answer)

    def prompt(self, style: str) -> tuple[ToolProtocol, Prompt]:
        """Returns the protocol and the prompt. Raises TemplateFailed.

        `style` names the protocol and the kind of server, as in `json/tgi`.
        """
        if style not in self._prompts:
            with spans.span("build prompt") as span:
                try:
                    self._prompts[style] = build(self.flow, self.task, self.agent, style)
                except ValueError as error:
                    detail = f"the instructions of {self.agent.name}: {error}"
                    if span:
                        content.fail(span, self.task, detail, "bad_template", "it failed")
                    raise TemplateFailed(detail) from error
                if span:
                    size = self._prompts[style][1].size
                    span.attributes |= {"handrail.protocol": style, "handrail.prompt.bytes": size}
        return self._prompts[style]
