"""One turn that is asked of a model. Its prompt is built once, to be measured and to be sent."""

from handrail.config import Project
from handrail.core.model.commands import AskModel
from handrail.core.model.flow import AgentStep, Flow
from handrail.core.model.state import TaskState
from handrail.llm import validators
from handrail.llm.prompt import build
from handrail.llm.protocols import Protocol
from handrail.llm.wire import Prompt
from handrail.telemetry import content, spans
from handrail.util.json import Json


class TemplateFailed(Exception):
    """No fault of a model, so no fallback helps."""


class ModelRequest:
    def __init__(
        self, flow: Flow, task: TaskState, work: AskModel, project: Project | None = None
    ) -> None:
        """`project` has the Python types whose validators check the answer."""
        self._project = project
        self.flow, self.task, self.agent, self.model = flow, task, work.agent, work.model
        self.intent = work.agent.intent if work.for_intent else None
        self._built: dict[str, tuple[Protocol, Prompt]] = {}

    @property
    def meant_for(self) -> str:
        """The agent's own model, which an open breaker may have replaced in the work."""
        step = self.flow.steps[self.task.visit.step]
        assert isinstance(step, AgentStep)
        return step.agent.model

    async def fault(self, answer: Json) -> str | None:
        """Says what the project's validators find wrong with an answer that fits its schema."""
        if self._project is None:
            return None
        find = validators.intent_fault if self.intent else validators.answer_fault
        return await find(self._project, self.flow, self.task, answer)

    def prompt(self, style: str) -> tuple[Protocol, Prompt]:
        """Raises TemplateFailed."""
        if style not in self._built:
            with spans.span("build prompt") as span:
                try:
                    self._built[style] = build(self.flow, self.task, self.agent, style)
                except ValueError as error:
                    why = f"the instructions of {self.agent.name}: {error}"
                    if span:
                        content.fail(span, self.task, why, "bad_template", "it failed")
                    raise TemplateFailed(why) from error
                if span:
                    size = self._built[style][1].size
                    span.attributes |= {"handrail.protocol": style, "handrail.prompt.bytes": size}
        return self._built[style]
