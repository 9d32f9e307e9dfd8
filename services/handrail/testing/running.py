"""Provides `run` and `run_async`, with which a test runs one task."""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar, Unpack

from handrail.config import ConfigError, Project
from handrail.sdk import Agent, Workflow
from handrail.testing.model import Reply
from handrail.testing.people import ScriptedIntervention
from handrail.testing.project import Definition, find_config, load, minimal_project, with_program
from handrail.testing.result import Result
from handrail.testing.runner import Scenario, ScenarioRunner
from handrail.testing.script import ScriptError
from handrail.util.errors import suggest
from handrail.util.json import Json

T = TypeVar("T")


class RunOptions(TypedDict, total=False):
    """Lists the options of `run`. Those with no description are as in a task's submission."""

    model: Sequence[Reply] | Literal["real"]
    """The model's replies, in order. All must be used, and no more."""
    tools: Mapping[str, object]
    """The stub of each tool: a result, a function, `fails()` and the like, or `in_turn(...)`."""
    real: Collection[str]
    """The tools whose real code or endpoint is called. Any other tool needs a stub."""
    people: Sequence[ScriptedIntervention]
    """What people do, in order. A task that needs a person after the last act stays `waiting`."""
    context: Mapping[str, object]
    history: Sequence[tuple[Json, Json]]
    """The conversation so far, as (input, output)."""
    requester: str
    tenant: str
    role: str
    task_id: str
    dry_run: bool
    now: datetime
    """The time at which the task's clock starts."""


def run(
    agent: str | Definition,
    input: object,
    *,
    config: str | Path | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Runs a task until it ends, or needs a person whom `people` does not provide.

    If `agent` is a name, it is looked up in `config`, by default the nearest handrail.yaml. An
    `Agent` or `Workflow` object needs no configuration. Raises ScriptError if the task departs from
    the script.
    """
    __tracebackhide__ = True
    return _require_passed(*run_blocking(_make_runner(agent, input, config, options).run))


async def run_async(
    agent: str | Definition,
    input: object,
    *,
    config: str | Path | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Does the same as `run`, on the caller's event loop."""
    __tracebackhide__ = True
    return _require_passed(*await _make_runner(agent, input, config, options).run())


def _make_runner(
    agent: str | Definition, input: object, config: str | Path | None, options: RunOptions
) -> ScenarioRunner:
    __tracebackhide__ = True
    for key in options.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"unknown option {key!r}; {suggest(key, RunOptions.__optional_keys__)}")
    if not isinstance(agent, str | Agent | Workflow):
        raise TypeError(f"give an agent, a workflow or the name of one, not {type(agent).__name__}")
    name = agent if isinstance(agent, str) else agent.name
    try:
        return ScenarioRunner(_project(agent, config), Scenario(agent=name, input=input, **options))
    except (ValueError, ConfigError) as error:
        # The mistake is in the test, so Handrail's own frames are left out of the traceback.
        raise error.with_traceback(None) from error.__cause__


def _project(agent: str | Definition, config: str | Path | None) -> Project:
    if isinstance(agent, str):
        return load(Path(config) if config else find_config(Path()))
    project = load(Path(config), agent) if config else minimal_project(agent)
    if isinstance(agent, Workflow):
        return with_program(project, project.versions[agent.name, agent.version])
    return project


def _require_passed(task: Result, problems: list[str]) -> Result:
    __tracebackhide__ = True
    if problems:
        raise ScriptError(task.failure_message(problems))
    print(task)  # pytest shows the journal if one of the test's assertions then fails.
    return task


def run_blocking(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Runs a coroutine function on a new event loop. Raises RuntimeError in an async test."""
    if _is_async():
        raise RuntimeError("in an async test, use `await run_async(...)`")
    # Given a factory, the runner does not replace the thread's current event loop.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(work())


def _is_async() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
