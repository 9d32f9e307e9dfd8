"""Checks a model's answer with the validators of the project's Python types.

The core runs no user code, so this happens before the reply enters the journal.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from anyio import CapacityLimiter, to_thread

from handrail.config import Project
from handrail.config.environment import ProjectEnvironment, validator_fault
from handrail.core.model.flow import Flow
from handrail.core.model.state import TaskState
from handrail.sdk.agents import Agent, AgentUse, TypedSchema
from handrail.util.json import Json, JsonObject, encode
from handrail.util.json_schema import Schema
from handrail.util.text import shorten

TIMEOUT_SECONDS = 30


async def answer_fault(project: Project, flow: Flow, task: TaskState, answer: Json) -> str | None:
    """Says why the agent's `output` type, or the state's field for the answer, refuses it."""
    agent, step = _definition(project, flow, task), flow.steps[task.visit.step]
    if agent and (fault := await _type_fault(agent.output, answer)):
        return fault
    if not step.into or (step.if_empty and answer in (None, "", [], {})):
        return None  # The answer does not enter the state.
    return await _in_thread(partial(_state_fault, project, flow, task, {step.into: answer}))


async def intent_fault(project: Project, flow: Flow, task: TaskState, intent: Json) -> str | None:
    """Says why the type of the agent's intent refuses this one."""
    agent = _definition(project, flow, task)
    return await _type_fault(agent.intent.output, intent) if agent and agent.intent else None


def _definition(project: Project, flow: Flow, task: TaskState) -> Agent | None:
    """Finds the Python definition of the agent that the task is running."""
    program = project.versions.get((flow.name, flow.version))
    if program and program.workflow:
        step = program.workflow.steps.get(task.visit.step)
        does = step.does if step else None
        return (
            does.agent if isinstance(does, AgentUse) else does if isinstance(does, Agent) else None
        )
    agents = (d for d in project.beyond_file if isinstance(d, Agent) and not d.input)
    return next((agent for agent in agents if agent.name == flow.name), None)


async def _type_fault(schema: object, value: Json) -> str | None:
    if not isinstance(schema, TypedSchema):
        return None

    def check() -> str | None:
        try:
            schema.adapter.validate_json(encode(value))
        except BaseException as error:  # Validators are users' code.
            # After a deploy has changed the type's shape, a task keeps the schema that it pinned.
            return None if Schema(schema).fault(value) else validator_fault(error)
        return None

    return await _in_thread(check)


def _state_fault(project: Project, flow: Flow, task: TaskState, update: JsonObject) -> str | None:
    """Returns the faults that the update adds, because the model cannot mend any others."""
    fault_of = partial(ProjectEnvironment(project).state_fault, flow)
    if not (faults := fault_of(task.values.updated(update, dict.fromkeys(update, "agent")))):
        return None
    earlier = (fault_of(task.values) or "").split("; ")
    return "; ".join(fault for fault in faults.split("; ") if fault not in earlier) or None


async def _in_thread(check: Callable[[], str | None]) -> str | None:
    """Runs a check off the event loop, so that a slow validator holds up no other task."""
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            fault = await to_thread.run_sync(
                check, abandon_on_cancel=True, limiter=CapacityLimiter(1)
            )
    except TimeoutError:
        return f"its validators did not finish in {TIMEOUT_SECONDS} s"
    return fault and shorten(fault, 1000)
