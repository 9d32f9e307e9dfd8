"""Checks a model's answer with the validators of the project's Python types.

This happens here, before the reply enters the journal, because `handrail.core` runs no user code.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from anyio import CapacityLimiter, to_thread

from handrail.config import Project
from handrail.config.environment import ProjectEnvironment, validator_problem
from handrail.core.model.flow import Flow
from handrail.core.model.state import TaskState
from handrail.sdk.agents import Agent, AgentUse, TypedSchema
from handrail.util.json import Json, JsonObject, encode
from handrail.util.json_schema import Schema
from handrail.util.text import shorten

TIMEOUT_SECONDS = 30


async def answer_problem(project: Project, flow: Flow, task: TaskState, answer: Json) -> str | None:
    """Returns why the agent's `output` type or the workflow's state rejects the answer, or None."""
    agent, step = _find_agent(project, flow, task), flow.steps[task.visit.step]
    if agent and (problem := await _type_problem(agent.output, answer)):
        return problem
    if not step.into or (step.if_empty and answer in (None, "", [], {})):
        return None  # The answer does not enter the state.
    return await _run_in_thread(partial(_state_problem, project, flow, task, {step.into: answer}))


async def intent_problem(project: Project, flow: Flow, task: TaskState, intent: Json) -> str | None:
    """Returns why the type of the agent's intent rejects this value, or None."""
    agent = _find_agent(project, flow, task)
    return await _type_problem(agent.intent.output, intent) if agent and agent.intent else None


def _find_agent(project: Project, flow: Flow, task: TaskState) -> Agent | None:
    """Finds the Python definition of the agent that the task is running."""
    program = project.versions.get((flow.name, flow.version))
    if program and program.workflow:
        step = program.workflow.steps.get(task.visit.step)
        action = step.does if step else None
        if isinstance(action, AgentUse):
            return action.agent
        return action if isinstance(action, Agent) else None
    agents = (d for d in project.imported_definitions if isinstance(d, Agent) and not d.input)
    return next((agent for agent in agents if agent.name == flow.name), None)


async def _type_problem(schema: object, value: Json) -> str | None:
    """Returns why the Python type behind the schema rejects the value, or None."""
    if not isinstance(schema, TypedSchema):
        return None

    def check() -> str | None:
        try:
            schema.adapter.validate_json(encode(value))
        except BaseException as error:  # A user's validator may raise anything, even SystemExit.
            # If the value does not even fit the type's current schema, a deploy has changed the
            # type. Accept the value then, because the task follows its flow snapshot, whose schema
            # the value does fit.
            return None if Schema(schema).problem(value) else validator_problem(error)
        return None

    return await _run_in_thread(check)


def _state_problem(project: Project, flow: Flow, task: TaskState, update: JsonObject) -> str | None:
    """Returns only the state's problems that the update adds. The model cannot fix any others."""
    problems_of = partial(ProjectEnvironment(project).state_problem, flow)
    if not (problems := problems_of(task.values.updated(update, dict.fromkeys(update, "agent")))):
        return None
    earlier = (problems_of(task.values) or "").split("; ")
    return "; ".join(problem for problem in problems.split("; ") if problem not in earlier) or None


async def _run_in_thread(check: Callable[[], str | None]) -> str | None:
    """Runs a check off the event loop, so that a slow validator holds up no other task."""
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            problem = await to_thread.run_sync(
                check, abandon_on_cancel=True, limiter=CapacityLimiter(1)
            )
    except TimeoutError:
        return f"its validators did not finish in {TIMEOUT_SECONDS} s"
    return problem and shorten(problem, 1000)
