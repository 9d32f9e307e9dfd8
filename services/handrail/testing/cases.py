"""Reads a file of cases, and checks each case against its project."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from msgspec import structs

from handrail.config import ConfigError, Project, checks
from handrail.config.program import Program
from handrail.core.model.flow import AgentStep
from handrail.sdk import Agent
from handrail.testing import casefile
from handrail.testing.casefile import CURRENT, CaseEntry, CaseFile, PromptEntry
from handrail.testing.expect import Expect
from handrail.testing.project import find_config, load, with_program
from handrail.testing.result import Result
from handrail.testing.runner import Scenario, ScenarioRunner
from handrail.testing.running import run_blocking
from handrail.testing.script import ScriptError, Stubs
from handrail.util.errors import suggest


@dataclass(frozen=True, repr=False)
class Case:
    """Holds one scenario and what is expected of it."""

    name: str
    path: str
    """Either "good" or "bad". A report gives separate figures for the two kinds of case."""
    scenario: Scenario
    expect: Expect
    prompts: Mapping[str, Project] = field(compare=False)
    """For each version of the prompt, the project that uses that version."""

    def __repr__(self) -> str:
        return self.name

    def replay(self) -> Result:
        """Runs the case with its scripted replies. Raises ScriptError if it does not pass."""
        __tracebackhide__ = True
        task, problems = run_blocking(lambda: self.run(CURRENT, real_model=False))
        if problems:
            raise ScriptError(task.failure_message(problems))
        return task

    async def run(self, prompt: str, *, real_model: bool) -> tuple[Result, list[str]]:
        """Runs the case under one version of the prompt, and returns the task and its problems."""
        task, problems = await self.make_runner(prompt, real_model=real_model).run()
        return task, problems or [task.masked(problem) for problem in self.expect.check(task)]

    def make_runner(self, prompt: str, *, real_model: bool) -> ScenarioRunner:
        scenario = replace(self.scenario, model="real") if real_model else self.scenario
        return ScenarioRunner(self.prompts[prompt], scenario)


def read_cases(path: str | Path, *, config: str | Path | None = None) -> list[Case]:
    """Returns the cases in a file. Raises ConfigError, with every problem that it finds.

    By default `config` is the handrail.yaml nearest to the file.
    """
    file = casefile.read(path := Path(path))
    project = load(Path(config) if config else find_config(path.parent))
    prompts = {CURRENT: project}
    cases = []
    problems = []
    for name, entry in file.prompts.items():
        try:
            prompts[name] = _with_prompt(project, entry, {_agent(file, c) for c in file.cases})
        except ValueError as error:
            problems.append(f"prompts.{name}: {error}")
    for index, given in enumerate(file.cases):
        try:
            case = Case(given.name, given.path, _scenario(file, given), given.expect, prompts)
            case.make_runner(CURRENT, real_model=False)  # This validates the scenario.
        except ValueError as error:
            problems.append(f"cases.{index} ({given.name}): {error}")
        else:
            cases.append(case)
            problems += (
                f"cases.{index}.expect.{problem}" for problem in _unknown_names(case, project)
            )
    if problems:
        raise ConfigError(path, problems)
    return cases


def _agent(file: CaseFile, case: CaseEntry) -> str:
    if name := case.agent or file.agent:
        return name
    raise ValueError("agent: name one, in the case or at the top of the file")


def _scenario(file: CaseFile, case: CaseEntry) -> Scenario:
    """Returns a case's scenario. The case's own entry for a tool replaces the file's."""
    tools = {name: each for name, each in file.tools.items() if name not in case.real}
    return Scenario(
        agent=_agent(file, case),
        input=case.input,
        model=[entry.reply for entry in case.model],
        tools={
            name: Stubs(tuple(e.stub for e in each))
            for name, each in {**tools, **case.tools}.items()
        },
        real={*file.real} - {*case.tools} | {*case.real},
        people=case.people,
        context=case.context,
        history=[(exchange.input, exchange.output) for exchange in case.history],
        requester=case.requester,
        tenant=case.tenant,
        role=case.role,
        task_id=case.task_id,
        dry_run=case.dry_run,
        now=case.now,
    )


def _unknown_names(case: Case, project: Project) -> Iterator[str]:
    """Yields a problem for each tool, argument or step under `expect` that the flow lacks.

    A misspelt name under `never` would otherwise make a check that cannot fail.
    """
    flow, expect = project.programs[case.scenario.agent].flow, case.expect
    for key in ("calls", "writes", "never"):
        for call in getattr(expect, key) or ():
            name, _, role = call.tool.partition(".")
            if name not in flow.tools:
                yield f"{key}: {flow.name} has no tool {name!r}; {suggest(name, flow.tools)}"
            elif role and not getattr(flow.tools[name], f"has_{role}", False):
                yield f"{key}: {name} has no {role}"
            elif known := flow.tools[name].parameters.get("properties"):
                yield from checks.unknown(f"{key}: {name} has no argument", call.arguments, known)
    yield from checks.unknown("steps: there is no step", expect.steps or (), flow.steps)


def _with_prompt(project: Project, entry: PromptEntry, names: set[str]) -> Project:
    """Returns the project with one agent's prompt replaced, in each flow that `names` lists.

    Raises ValueError if the entry does not identify an agent, or makes a flow invalid.
    """
    programs = [program for name, program in project.programs.items() if name in names]
    steps = (step for program in programs for step in program.flow.steps.values())
    agents = {step.agent.name for step in steps if isinstance(step, AgentStep)}
    if entry.agent not in agents and (entry.agent or len(agents) != 1):
        raise ValueError(
            f"agent: name one that the cases use; {suggest(entry.agent or '', agents)}"
        )
    agent_name = entry.agent or agents.pop()
    given = {key: value for key, value in vars(entry).items() if value is not None}
    given.pop("agent", None)
    compiled = Agent(agent_name, **given).compile()
    changes = {key: getattr(compiled, key) for key in given}
    for program in programs:
        changed = {
            name: structs.replace(step, agent=structs.replace(step.agent, **changes))
            for name, step in program.flow.steps.items()
            if isinstance(step, AgentStep) and step.agent.name == agent_name
        }
        flow = structs.replace(program.flow, steps=program.flow.steps | changed)
        for problem in checks.problems(flow, project.models):
            raise ValueError(problem)
        project = with_program(project, Program(flow, program.workflow, program.merge_within))
    return project
