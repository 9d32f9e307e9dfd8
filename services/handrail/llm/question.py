"""One turn that is asked of a model. Its prompt is built once, to be measured and to be sent."""

from handrail.core.commands import AskModel
from handrail.core.flow import Flow
from handrail.core.state import TaskState
from handrail.llm.prompt import build
from handrail.llm.protocols import Protocol
from handrail.llm.wire import Prompt
from handrail.telemetry import content, spans


class Question:
    def __init__(self, flow: Flow, task: TaskState, work: AskModel) -> None:
        self.flow, self.task, self.agent, self.model = flow, task, work.agent, work.model
        self.intent = work.agent.intent if work.for_intent else None
        self._built: dict[str, tuple[Protocol, Prompt]] = {}

    def prompt(self, style: str) -> tuple[Protocol, Prompt]:
        """Raises ValueError if the agent's template fails."""
        if style not in self._built:
            with spans.span("build prompt") as span:
                try:
                    self._built[style] = build(self.flow, self.task, self.agent, style)
                except ValueError as error:
                    if span:
                        content.fail(span, self.task, str(error), "bad_template", "it failed")
                    raise
                if span:
                    size = self._built[style][1].size
                    span.attributes |= {"handrail.protocol": style, "handrail.prompt.bytes": size}
        return self._built[style]
