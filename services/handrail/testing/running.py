"""`run`, for plain tests, and `run_async`."""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar, Unpack

from handrail.config import ConfigError, Project
from handrail.sdk import Agent, Workflow
from handrail.testing.model import Reply
from handrail.testing.people import ScriptedIntervention
from handrail.testing.project import Definition, around, find_config, load, offering
from handrail.testing.result import Result
from handrail.testing.runner import Scenario, ScenarioRunner
from handrail.testing.script import ScriptError
from handrail.util.errors import suggest
from handrail.util.json import Json

T = TypeVar("T")


class RunOptions(TypedDict, total=False):
    model: Sequence[Reply] | Literal["real"]
    """The model's replies, in order. All must be used, and no more."""
    tools: Mapping[str, object]
    """For each tool: a result, a function, `fails()` and the like, or `in_turn(...)`."""
    real: Collection[str]
    """The tools that really run. No other does."""
    people: Sequence[ScriptedIntervention]
    """What people do, in order. After the last, a task that needs one stays `waiting`."""
    context: Mapping[str, object]
    history: Sequence[tuple[Json, Json]]
    """The conversation so far, as (input, output)."""
    requester: str
    tenant: str
    role: str
    task_id: str
    dry_run: bool
    now: datetime


def run(
    agent: str | Definition,
    input: object,
    *,
    config: str | Path | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Run a task until it ends, or needs a person whom `people` does not provide.

    A name is looked up in `config`, by default the nearest handrail.yaml. An object needs none.
    Raises ScriptError if the task and the script part ways.
    """
    __tracebackhide__ = True
    return _passed(*blocking(_trial(agent, input, config, options).play))


async def run_async(
    agent: str | Definition,
    input: object,
    *,
    config: str | Path | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """`run`, on the caller's event loop."""
    __tracebackhide__ = True
    return _passed(*await _trial(agent, input, config, options).play())


def _trial(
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
    except (ValueError, ConfigError) as mistake:  # It is in the test, so only that is shown.
        raise mistake.with_traceback(None) from mistake.__cause__


def _project(agent: str | Definition, config: str | Path | None) -> Project:
    if isinstance(agent, str):
        return load(Path(config) if config else find_config(Path()))
    project = load(Path(config), agent) if config else around(agent)
    if isinstance(agent, Workflow):
        return offering(project, project.versions[agent.name, agent.version])
    return project


def _passed(task: Result, faults: list[str]) -> Result:
    __tracebackhide__ = True
    if faults:
        raise ScriptError(task.error_about(faults))
    print(task)  # pytest shows it if an assertion then fails.
    return task


def blocking(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    if _is_async():
        raise RuntimeError("in an async test, use `await run_async(...)`")
    # With a factory, the runner leaves the thread's own loop alone.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(work())


def _is_async() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
