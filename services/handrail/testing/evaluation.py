"""Runs cases many times over, and adds up how each version of the prompt did."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from handrail.http_client import HttpClient
from handrail.llm import Models
from handrail.testing.cases import Case
from handrail.testing.result import Result
from handrail.util.hashing import digest
from handrail.util.json import JsonObject


@dataclass(frozen=True)
class EvaluationRun:
    """Holds the result of one run of one case, under one version of the prompt."""

    prompt: str
    case: Case
    task: Result
    faults: list[str]


async def require_models(cases: Sequence[Case], prompts: Sequence[str]) -> None:
    """Raises ValueError if a model that the cases need cannot be used.

    Without this check, a server that is down would look like a prompt that fails every case.
    """
    runners = (case.make_runner(prompt, real_model=True) for case in cases for prompt in prompts)
    names = {name for runner in runners for name in runner.model_names()}
    http_client = HttpClient()
    try:
        models = Models(cases[0].prompts[prompts[0]].models, http_client)
        for name in sorted(names):
            if problems := await models.problems(name):
                raise ValueError(f"model {name} cannot be used: {'; '.join(problems)}")
    finally:
        await http_client.close()


async def evaluate(
    cases: Sequence[Case],
    prompts: Sequence[str],
    *,
    repeats: int,
    concurrency: int,
    real_model: bool,
    on_run: Callable[[EvaluationRun], None],
) -> list[EvaluationRun]:
    """Runs each case `repeats` times under each prompt, and calls `on_run` as each run ends."""
    slots = asyncio.Semaphore(concurrency)

    async def run_one(prompt: str, case: Case) -> EvaluationRun:
        async with slots:
            run = EvaluationRun(prompt, case, *await case.run(prompt, real_model=real_model))
        on_run(run)
        return run

    runs = (run_one(prompt, case) for prompt in prompts for case in cases for _ in range(repeats))
    return await asyncio.gather(*runs)


def report(runs: Sequence[EvaluationRun], min_pass: float) -> JsonObject:
    """Returns the report that `handrail eval --json` prints."""
    names = dict.fromkeys(run.prompt for run in runs)
    prompts = [_prompt_report([run for run in runs if run.prompt == name]) for name in names]
    return {"ok": all(each["pass_rate"] >= min_pass for each in prompts), "prompts": prompts}


def _prompt_report(runs: Sequence[EvaluationRun]) -> JsonObject:
    prompt = runs[0].prompt
    programs = runs[0].case.prompts[prompt].programs
    flows = sorted({programs[run.task.agent].flow_hash for run in runs})
    paths = {path: [run for run in runs if run.case.path == path] for path in ("good", "bad")}
    cases: dict[str, list[EvaluationRun]] = {}
    for run in runs:
        cases.setdefault(run.case.name, []).append(run)
    return {
        "name": prompt,
        "version": digest(flows)[:8],
        **_statistics(runs),
        "paths": {path: _statistics(group) for path, group in paths.items() if group},
        "cases": [_case_report(group) for group in cases.values()],
    }


def _case_report(runs: Sequence[EvaluationRun]) -> JsonObject:
    failures = [{"faults": run.faults, "story": str(run.task)} for run in runs if run.faults]
    case = runs[0].case
    return {"name": case.name, "path": case.path, **_statistics(runs), "failures": failures}


def _statistics(runs: Sequence[EvaluationRun]) -> JsonObject:
    passed = sum(not run.faults for run in runs)
    return {
        "runs": len(runs),
        "passed": passed,
        "pass_rate": passed / len(runs),
        "steps": round(fmean(run.task.turns for run in runs), 2),
        "tokens": round(fmean(run.task.tokens for run in runs)),
    }
