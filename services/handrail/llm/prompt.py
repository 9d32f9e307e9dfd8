"""Builds an agent's prompt. It is a function of the journal, so any prompt can be built again."""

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
from handrail.llm import transcript
from handrail.llm.protocols import PROTOCOLS, Protocol, ProtocolOptions
from handrail.llm.protocols.base import message
from handrail.llm.wire import Constraints, Prompt
from handrail.util import jinja
from handrail.util.json import JsonObject, as_text, encode, parse
from handrail.util.text import shorten


class Opening(Struct, frozen=True):
    """The part of a prompt that an agent's tasks share."""

    protocol: Protocol
    guidance: str
    examples: list[JsonObject]
    constraints: dict[bool, Constraints]  # By whether tools may be called.


class _Step:
    """An agent's step, as a cache key that compares flows by identity.

    A flow's hash will not do: a reload tightens the flow, and differently for each tenant.
    """

    def __init__(self, flow: Flow, name: str, agent: Agent) -> None:
        self.flow, self.agent = flow, agent  # Holding the flow keeps its id from being reused.
        self._key = id(flow), name

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Step) and self._key == other._key


def style_of(protocol: str, tgi: bool) -> str:
    return f"{protocol}/tgi" if tgi else protocol


def build(flow: Flow, task: TaskState, agent: Agent, style: str) -> tuple[Protocol, Prompt]:
    """Raises ValueError if the agent's template fails."""
    story, layout = transcript.of_task(flow, task, agent), task.loop.layout
    was_cut = layout.briefed > 0 or any(o.cut for r in story.rounds for o in r.outcomes)
    offered = builtins.offered(flow, task, agent)
    opening = _open(_Step(flow, task.visit.step, agent), style, offered, was_cut)
    protocol = opening.protocol
    system = "\n".join(filter(None, [_instructions(task, agent).strip(), opening.guidance]))
    messages = [message("system", system), *opening.examples] if system else [*opening.examples]
    for exchange in (task.history or ())[layout.forgotten :]:
        messages.append(message("user", jinja.defuse(as_text(exchange.input))))
        messages.append(message("assistant", jinja.defuse(protocol.spell_answer(exchange.output))))
    messages += protocol.render(story)
    constraints = opening.constraints[not task.loop.stopped]
    return protocol, Prompt(encode(protocol.arrange(messages)), constraints)


def fingerprint(prompt: Prompt) -> str:
    return hashlib.sha256(prompt.messages + bytes(prompt.constraints.encoded_tools)).hexdigest()[
        :16
    ]


def replay_prompts(
    flow: Flow, journal: Sequence[ev.AnyEvent], masked: Sequence[ev.AnyEvent] | None = None
) -> Iterator[JsonObject]:
    """What the model saw at each turn. `exact` is whether that has the hash in the journal."""
    masked = masked or journal
    task, shown = replay(journal[:1]), replay(masked[:1])
    for event, hidden in zip(journal[1:], masked[1:], strict=True):
        if isinstance(event, ev.ModelReplied) and (seen := replay_prompt(flow, task, shown, event)):
            yield seen
        task = apply(task, event)
        shown = task if masked is journal else apply(shown, hidden)


def replay_prompt(
    flow: Flow, task: TaskState, masked: TaskState, reply: ev.ModelReplied
) -> JsonObject | None:
    """What the model saw for a reply, from the state before it. None if a person overtook it.

    A prompt may cut a secret short, and then no mask would know it. So it is masked first.
    """
    if reply.turn != task.next_turn:
        return None
    seen = _rebuilt(flow, task, reply)
    if masked is task or not task.accepted.sensitive:
        return seen
    try:
        return _rebuilt(flow, masked, reply) | {"exact": seen["exact"]}
    except ValueError:  # Its template computes with a value that is now stars.
        return seen | {"messages": []}


def _rebuilt(flow: Flow, task: TaskState, reply: ev.ModelReplied) -> JsonObject:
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
def _open(step: _Step, style: str, offered: tuple[str, ...], was_cut: bool) -> Opening:
    flow, agent = step.flow, step.agent

    def described(name: str) -> JsonObject:
        parameters = {"type": "object"} | visible_parameters(flow, agent, name)
        return {"name": name, "description": flow.tools[name].description, "parameters": parameters}

    name, _, tgi = style.partition("/")
    pages = (
        was_cut
        and builtins.READ_RESULT not in offered
        and builtins.is_pager(flow, builtins.READ_RESULT)
    )
    pager = described(builtins.READ_RESULT) if pages else None
    setting = ProtocolOptions([described(name) for name in offered], agent.output, bool(tgi), pager)
    needs_protocol = offered or (agent.output and name == "json")
    protocol = PROTOCOLS[name if needs_protocol else "native"](setting)
    examples: list[JsonObject] = []
    for number, example in enumerate(agent.examples, 1):
        examples += protocol.render(transcript.of_example(example), number)
        examples.append(message("assistant", protocol.spell_answer(example.answer)))
    constraints = {may_call: protocol.constraints(may_call) for may_call in (True, False)}
    return Opening(protocol, protocol.guidance(), examples, constraints)


def _instructions(task: TaskState, agent: Agent) -> str:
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
