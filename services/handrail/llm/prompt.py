"""Builds an agent's prompt. It depends only on the journal, so any prompt can be rebuilt later."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import lru_cache

from msgspec import Struct

from handrail.core.drivers import builtins
from handrail.core.drivers.agent import visible_parameters
from handrail.core.fold import apply, replay
from handrail.core.model import events as ev
from handrail.core.model.flow import Agent, AgentStep, Flow
from handrail.core.model.state import TaskState
from handrail.llm.protocols import PROTOCOLS, ProtocolOptions, ToolProtocol
from handrail.llm.protocols.base import message
from handrail.llm.server_kinds import parse_style
from handrail.llm.transcript import transcript_of_example, transcript_of_task
from handrail.llm.wire import Constraints, Prompt
from handrail.util import jinja
from handrail.util.json import JsonObject, as_text, encode, parse
from handrail.util.text import shorten


class PromptPrefix(Struct, frozen=True):
    """Holds the part of a prompt that is the same for all of an agent's tasks."""

    protocol: ToolProtocol
    guidance: str
    examples: list[JsonObject]
    constraints: dict[bool, Constraints]  # The key says whether tools may be called.


class _StepKey:
    """Identifies an agent's step in a cache, comparing flows by identity.

    The hash of the flow snapshot would not do. After a reload, `core.tightening` applies stricter
    safety settings to a flow without changing that hash, and may do so differently for each tenant.
    """

    def __init__(self, flow: Flow, name: str, agent: Agent) -> None:
        self.flow, self.agent = flow, agent  # Holding the flow keeps its id from being reused.
        self._key = id(flow), name

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StepKey) and self._key == other._key


def build(flow: Flow, task: TaskState, agent: Agent, style: str) -> tuple[ToolProtocol, Prompt]:
    """Returns the protocol that parses the reply, and the prompt for the task's next turn.

    `style` names the protocol and the kind of server, as in `json/tgi`. Raises ValueError if the
    template in the agent's instructions fails.
    """
    transcript = transcript_of_task(flow, task, agent)
    condensed = task.loop.condensed
    has_truncated = condensed.briefed > 0 or any(
        c.truncated for turn in transcript.past_turns for c in turn.calls
    )
    offered = builtins.offered(flow, task, agent)
    prefix = _build_prefix(_StepKey(flow, task.visit.step, agent), style, offered, has_truncated)
    protocol = prefix.protocol
    system = "\n".join(filter(None, [_instructions(task, agent).strip(), prefix.guidance]))
    messages = [message("system", system), *prefix.examples] if system else [*prefix.examples]
    for exchange in (task.history or ())[condensed.forgotten :]:
        messages.append(message("user", jinja.escape_tokens(as_text(exchange.input))))
        messages.append(
            message("assistant", jinja.escape_tokens(protocol.format_answer(exchange.output)))
        )
    messages += protocol.render(transcript)
    constraints = prefix.constraints[not task.loop.stopped]
    return protocol, Prompt(encode(protocol.arrange(messages)), constraints)


def fingerprint(prompt: Prompt) -> str:
    """Returns the hash of the prompt that the journal stores with the reply."""
    data = prompt.messages + bytes(prompt.constraints.encoded_tools)
    return hashlib.sha256(data).hexdigest()[:16]


def replay_prompts(
    flow: Flow, journal: Sequence[ev.AnyEvent], masked: Sequence[ev.AnyEvent] | None = None
) -> Iterator[JsonObject]:
    """Yields the prompt of each turn in the journal, as `replay_prompt` returns it.

    `masked` is the same journal with its sensitive values masked.
    """
    masked = masked or journal
    task, masked_task = replay(journal[:1]), replay(masked[:1])
    for event, masked_event in zip(journal[1:], masked[1:], strict=True):
        if isinstance(event, ev.ModelReplied) and (
            rebuilt := replay_prompt(flow, task, masked_task, event)
        ):
            yield rebuilt
        task = apply(task, event)
        masked_task = task if masked is journal else apply(masked_task, masked_event)


def replay_prompt(
    flow: Flow, task: TaskState, masked: TaskState, reply: ev.ModelReplied
) -> JsonObject | None:
    """Rebuilds the prompt for a reply, from the task's state just before that reply.

    Returns None if an intervention made the reply obsolete before it was recorded. In the result,
    `exact` says whether the rebuilt prompt has the hash that the journal recorded.

    The prompt is built from `masked`, which is `task` with its sensitive values masked. Masking the
    finished prompt instead would miss a sensitive value that the prompt has truncated.
    """
    if reply.turn != task.next_turn:
        return None
    rebuilt = _rebuild(flow, task, reply)
    if masked is task or not task.accepted.sensitive:
        return rebuilt
    try:
        return _rebuild(flow, masked, reply) | {"exact": rebuilt["exact"]}
    except ValueError:  # The instructions' template computes with a value that is masked.
        return rebuilt | {"messages": []}


def _rebuild(flow: Flow, task: TaskState, reply: ev.ModelReplied) -> JsonObject:
    step = flow.steps[task.visit.step]
    assert isinstance(step, AgentStep)
    prompt = build(flow, task, step.agent, reply.style)[1]
    return {
        "turn": reply.turn,
        "model": reply.model,
        "messages": parse(prompt.messages),
        "tools": prompt.constraints.tools,
        "schema": prompt.constraints.schema,
        "exact": fingerprint(prompt) == reply.prompt,
    }


@lru_cache(1024)
def _build_prefix(
    step: _StepKey, style: str, offered: tuple[str, ...], has_truncated: bool
) -> PromptPrefix:
    """Builds the shared part of a prompt. `has_truncated` says that a result is not shown whole."""
    flow, agent = step.flow, step.agent

    def describe(name: str) -> JsonObject:
        parameters = {"type": "object"} | visible_parameters(flow, agent, name)
        return {"name": name, "description": flow.tools[name].description, "parameters": parameters}

    name, capabilities = parse_style(style)
    needs_pager = (
        has_truncated
        and builtins.READ_RESULT not in offered
        and builtins.is_read_result(flow, builtins.READ_RESULT)
    )
    pager = describe(builtins.READ_RESULT) if needs_pager else None
    tools = [describe(tool) for tool in offered]
    options = ProtocolOptions(tools, agent.output, capabilities, pager)
    # An agent without tools needs only a plain chat, which `native` gives. The exception is `json`
    # with a typed answer, because the server can then constrain that answer.
    needs_protocol = offered or (agent.output and name == "json")
    protocol = PROTOCOLS[name if needs_protocol else "native"](options)
    examples: list[JsonObject] = []
    for number, example in enumerate(agent.examples, 1):
        examples += protocol.render(transcript_of_example(example), number)
        examples.append(message("assistant", protocol.format_answer(example.answer)))
    constraints = {may_call: protocol.constraints(may_call) for may_call in (True, False)}
    return PromptPrefix(protocol, protocol.guidance(), examples, constraints)


def _instructions(task: TaskState, agent: Agent) -> str:
    """Returns the agent's instructions, rendered for this task if they are a template."""
    if not jinja.is_template(agent.instructions):
        return agent.instructions
    accepted = task.accepted
    state = {name: value for name, value in task.values.data.items() if name not in agent.pin}
    summary = (
        f"{name}: {shorten(as_text(v), 100)}" for name, v in state.items() if v not in (None, "")
    )
    variables = {
        "input": state.get("input"),
        "state": state,
        "summary": "\n".join(summary),
        "context": {fact.source: fact.data for fact in accepted.context},
        "requester": accepted.requester or "",
        "tenant": accepted.tenant,
    }
    return jinja.render(agent.instructions, variables)
