"""Defines `Program`: an agent or a workflow that is ready to accept tasks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from msgspec.structs import replace
from pydantic import ValidationError

from handrail.api.lenient_input import DRY_RUN, dry_run_key, normalize_keys
from handrail.api.messages import Refusal
from handrail.config.flows import tools_within
from handrail.core.drivers.interpolation import PLACEHOLDER
from handrail.core.masking import Mask
from handrail.core.model import graph
from handrail.core.model.flow import AgentStep, AnyStep, Flow
from handrail.sdk import Workflow
from handrail.util.errors import describe_errors, suggest
from handrail.util.hashing import digest
from handrail.util.json import Json, JsonObject, encode
from handrail.util.text import normalize
from handrail.util.time import Millis


@dataclass(frozen=True)
class Program:
    """Pairs a flow with the code that turns a task's input into its first state."""

    flow: Flow
    workflow: Workflow[Any] | None  # None for an agent that runs by itself.
    merge_within: Millis | None
    # The cached results of `without`.
    _narrowed: dict[frozenset[str], "Program"] = field(default_factory=dict, compare=False)

    @cached_property
    def flow_hash(self) -> str:
        return digest(encode(self.flow).decode())

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """Returns the names of the state fields that a caller must give."""
        if self.workflow is None:
            return ("input",)
        fields = self.workflow.state.model_fields
        return tuple(name for name, field in fields.items() if field.is_required())

    @cached_property
    def _spellings(self) -> dict[str, str]:
        """Maps each input field's exact and normalised names to its exact name."""
        return {normalize(name): name for name in self.inputs} | {
            name: name for name in self.inputs
        }

    @cached_property
    def own_tools(self) -> tuple[str, ...]:
        """Returns the names of the tools that are not built in."""
        return tuple(name for name, tool in self.flow.tools.items() if not tool.builtin)

    @cached_property
    def sensitive(self) -> tuple[str, ...]:
        """Returns the names to mask: tools' `sensitive` fields, and state fields passed to them."""
        names = {name for tool in self.flow.tools.values() for name in tool.sensitive}
        uses = (use for step in self.flow.steps.values() for use in graph.uses(step))
        is_field = Mask(names).is_field
        passed = {field for use in uses for name, field in use.args.items() if is_field(name)}
        return tuple(sorted(names | passed))

    @cached_property
    def _second_conversions(self) -> list[tuple[str, str, Callable[[Json], bool]]]:
        """Lists the input fields that share validators with a tool's parameter.

        Each entry has the tool, the field, and a test of whether validating again alters a value.
        """
        assert self.workflow
        hints = {t.name: t.python.hints for t in tools_within(self.workflow) if t.python}
        uses = (use for step in self.flow.steps.values() for use in graph.uses(step))
        return [
            (use.tool, name, alters)
            for use in uses
            for argument, name in use.args.items()
            if name in self.inputs and (hint := hints.get(use.tool, {}).get(argument))
            if (alters := self.workflow.schema.second_conversion(name, hint))
        ]

    @cached_property
    def _mentions_dry_runs(self) -> bool:
        """Returns True if a prompt or a tool's parameters mention dry runs.

        If so, a key such as `dry_run` in the input is taken to be meant for the agent. If not, it
        is refused as a misplaced attempt to set the task's own `dry_run`.
        """
        agents = [step.agent for step in self.flow.steps.values() if isinstance(step, AgentStep)]
        prompts = [(agent.instructions, agent.input) for agent in agents]
        parameters = [tool.parameters for tool in self.flow.tools.values()]
        return bool(DRY_RUN.search(encode([prompts, parameters]).decode()))

    def without(self, denied: frozenset[str]) -> "Program":
        """Returns the program with the denied tools hidden from its agents.

        Raises Refusal if a tool step needs one of them.
        """
        if denied and denied not in self._narrowed:
            steps = {name: _step_without(step, denied) for name, step in self.flow.steps.items()}
            tools = {name: tool for name, tool in self.flow.tools.items() if name not in denied}
            flow = replace(self.flow, steps=steps, tools=tools)
            self._narrowed[denied] = Program(flow, self.workflow, self.merge_within)
        return self._narrowed.get(denied, self)

    def first_state(self, given: Json, dry_run: bool = False) -> JsonObject:
        """Validates a task's input, and returns the state that it starts in. Raises Refusal."""
        if self.workflow is None:
            key = dry_run_key(given) if isinstance(given, dict) and not dry_run else None
            if key and not self._mentions_dry_runs:
                raise Refusal(
                    "invalid",
                    f"input.{key}: this does not make the task a dry run; set the task's dry_run",
                )
            return {"input": given}
        if not isinstance(given, dict):
            wanted = ", ".join(self.inputs)
            raise Refusal("invalid", f"input: {self.flow.name} takes an object with {wanted}")
        try:
            given = normalize_keys(given, self._spellings, self.inputs)
        except ValueError as error:
            raise Refusal("invalid", f"input.{error}") from None
        for name in given:
            if name not in self.inputs:
                hint = suggest(name, self.inputs)
                raise Refusal("invalid", f"input: {name!r} is not an input field; {hint}")
        if unknown := self.workflow.schema.unknown_fields(given):
            raise Refusal("invalid", "; ".join(f"input.{problem}" for problem in unknown))
        try:
            state = self.workflow.state.model_validate(given, by_name=True)
        except ValidationError as error:
            raise Refusal(
                "invalid", "; ".join(f"input.{f}" for f in describe_errors(error))
            ) from None
        dumped: JsonObject = state.model_dump(mode="json", by_alias=False, round_trip=True)
        for tool, name, alters in self._second_conversions:
            if alters(dumped[name]):
                cause = f"the state and the tool {tool} would each convert it by the same validator"
                raise Refusal("invalid", f"input.{name}: {cause}; keep that in only one of them")
        return dumped

    def conversation_idle(self) -> Millis:
        """Returns the idle time that restarts a conversation. Raises Refusal for a workflow."""
        step = self.flow.steps[self.flow.start]
        if self.workflow or not isinstance(step, AgentStep):
            raise Refusal("invalid", "conversation_id: only agents have conversations")
        return step.agent.conversation.idle

    def serial_key(self, state: JsonObject) -> str | None:
        """Returns the key of a task's serial queue, or None if there is no `one_at_a_time`."""
        key = self.workflow.one_at_a_time if self.workflow else None
        if key is None:
            return None
        return digest(self.flow.name, [state[m["field"]] for m in PLACEHOLDER.finditer(key)])


def _step_without(step: AnyStep, denied: frozenset[str]) -> AnyStep:
    if needed := denied.intersection(use.tool for use in graph.uses(step)):
        raise Refusal("forbidden", f"this workflow needs {min(needed)}, which you may not use")
    if not isinstance(step, AgentStep):
        return step
    agent = step.agent
    tools = tuple(name for name in agent.tools if name not in denied)
    examples = tuple(e for e in agent.examples if denied.isdisjoint(c.tool for c in e.calls))
    return replace(step, agent=replace(agent, tools=tools, examples=examples))
