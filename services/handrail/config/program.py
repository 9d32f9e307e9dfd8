"""An agent or workflow as intake offers it: its flow, and how input becomes a task's state."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from handrail.core.flow import AgentStep, Flow
from handrail.core.messages import Refusal
from handrail.core.templates import PLACEHOLDER
from handrail.core.values import Json, JsonObject, Millis, digest, encode, explain, suggest
from handrail.sdk import Workflow


@dataclass(frozen=True)
class Program:
    flow: Flow
    workflow: Workflow[Any] | None
    merge_within: Millis | None

    @cached_property
    def flow_hash(self) -> str:
        return digest(encode(self.flow).decode())

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        if self.workflow is None:
            return ("input",)
        fields = self.workflow.state.model_fields
        return tuple(name for name, field in fields.items() if field.is_required())

    def first_state(self, given: Json) -> JsonObject:
        """Raises Refusal."""
        if self.workflow is None:
            return {"input": given}
        if not isinstance(given, dict):
            wanted = ", ".join(self.inputs)
            raise Refusal("invalid", f"input: {self.flow.name} takes an object with {wanted}")
        for name in given:
            if name not in self.inputs:
                hint = suggest(name, self.inputs)
                raise Refusal("invalid", f"input: {name!r} is not an input field; {hint}")
        try:
            state = self.workflow.state.model_validate(given, by_name=True)
        except ValidationError as error:
            raise Refusal("invalid", "; ".join(f"input.{f}" for f in explain(error))) from None
        dumped: JsonObject = state.model_dump(mode="json", by_alias=False, round_trip=True)
        return dumped

    def conversation_idle(self) -> Millis:
        """Raises Refusal."""
        step = self.flow.steps[self.flow.start]
        if self.workflow or not isinstance(step, AgentStep):
            raise Refusal("invalid", "conversation_id: only agents have conversations")
        return step.agent.conversation.idle

    def lane(self, state: JsonObject) -> str | None:
        """Tasks of one tenant in one lane run one at a time."""
        key = self.workflow.one_at_a_time if self.workflow else None
        if key is None:
            return None
        return digest(self.flow.name, [state[m["field"]] for m in PLACEHOLDER.finditer(key)])
