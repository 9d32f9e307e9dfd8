"""Cases from a file, checked against their project and ready to run."""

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
from handrail.testing.project import find_config, load, offering
from handrail.testing.result import Result
from handrail.testing.runner import Scenario, ScenarioRunner
from handrail.testing.running import blocking
from handrail.testing.script import ScriptError, Stubs
from handrail.util.errors import suggest


@dataclass(frozen=True, repr=False)
class Case:
    name: str
    path: str
    scenario: Scenario
    expect: Expect
    prompts: Mapping[str, Project] = field(compare=False)
    """The project under each version of the prompt."""

    def __repr__(self) -> str:
        return self.name

    def replay(self) -> Result:
        """Run it with the replies under `model`. Raises ScriptError if it does not pass."""
        __tracebackhide__ = True
        task, faults = blocking(lambda: self.play(CURRENT, real_model=False))
        if faults:
            raise ScriptError(task.error_about(faults))
        return task

    async def play(self, prompt: str, *, real_model: bool) -> tuple[Result, list[str]]:
        """The task, and what is wrong with it."""
        task, faults = await self.trial(prompt, real_model=real_model).play()
        return task, faults or [task.masked(fault) for fault in self.expect.faults(task)]

    def trial(self, prompt: str, *, real_model: bool) -> ScenarioRunner:
        scenario = replace(self.scenario, model="real") if real_model else self.scenario
        return ScenarioRunner(self.prompts[prompt], scenario)


def read_cases(path: str | Path, *, config: str | Path | None = None) -> list[Case]:
    """By default, `config` is the handrail.yaml nearest to the file. Raises ConfigError."""
    file = casefile.read(path := Path(path))
    project = load(Path(config) if config else find_config(path.parent))
    prompts, cases, faults = {CURRENT: project}, [], []
    for name, entry in file.prompts.items():
        try:
            prompts[name] = _reworded(project, entry, {_agent(file, c) for c in file.cases})
        except ValueError as error:
            faults.append(f"prompts.{name}: {error}")
    for number, given in enumerate(file.cases):
        try:
            case = Case(given.name, given.path, _scenario(file, given), given.expect, prompts)
            case.trial(CURRENT, real_model=False)
        except ValueError as error:
            faults.append(f"cases.{number} ({given.name}): {error}")
        else:
            cases.append(case)
            faults += (f"cases.{number}.expect.{fault}" for fault in _unknown_names(case, project))
    if faults:
        raise ConfigError(path, faults)
    return cases


def _agent(file: CaseFile, case: CaseEntry) -> str:
    if name := case.agent or file.agent:
        return name
    raise ValueError("agent: name one, in the case or at the top of the file")


def _scenario(file: CaseFile, case: CaseEntry) -> Scenario:
    """What a case says of a tool replaces what the file does."""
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
    """Misspelt under `never`, a name would make a check that cannot fail."""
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


def _reworded(project: Project, entry: PromptEntry, names: set[str]) -> Project:
    """The project, with the one agent that the entry means changed wherever the cases meet it."""
    programs = [program for name, program in project.programs.items() if name in names]
    steps = (step for program in programs for step in program.flow.steps.values())
    agents = {step.agent.name for step in steps if isinstance(step, AgentStep)}
    if entry.agent not in agents and (entry.agent or len(agents) != 1):
        raise ValueError(
            f"agent: name one that the cases use; {suggest(entry.agent or '', agents)}"
        )
    meant = entry.agent or agents.pop()
    given = {key: value for key, value in vars(entry).items() if value is not None}
    given.pop("agent", None)
    compiled = Agent(meant, **given).compile()
    changes = {key: getattr(compiled, key) for key in given}
    for program in programs:
        changed = {
            name: structs.replace(step, agent=structs.replace(step.agent, **changes))
            for name, step in program.flow.steps.items()
            if isinstance(step, AgentStep) and step.agent.name == meant
        }
        flow = structs.replace(program.flow, steps=program.flow.steps | changed)
        for fault in checks.faults(flow, project.models):
            raise ValueError(fault)
        project = offering(project, Program(flow, program.workflow, program.merge_within))
    return project
