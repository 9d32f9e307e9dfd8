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
    prompt: str
    case: Case
    task: Result
    faults: list[str]


async def require_models(cases: Sequence[Case], prompts: Sequence[str]) -> None:
    """Raises ValueError, since an absent server would pass for a bad prompt."""
    names = {n for c in cases for p in prompts for n in c.trial(p, real_model=True).models()}
    http_client = HttpClient()
    try:
        models = Models(cases[0].prompts[prompts[0]].models, http_client)
        for name in sorted(names):
            if faults := await models.faults(name):
                raise ValueError(f"model {name} cannot be used: {'; '.join(faults)}")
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
    slots = asyncio.Semaphore(concurrency)

    async def one(prompt: str, case: Case) -> EvaluationRun:
        async with slots:
            run = EvaluationRun(prompt, case, *await case.play(prompt, real_model=real_model))
        on_run(run)
        return run

    each = (one(prompt, case) for prompt in prompts for case in cases for _ in range(repeats))
    return await asyncio.gather(*each)


def report(runs: Sequence[EvaluationRun], min_pass: float) -> JsonObject:
    names = dict.fromkeys(run.prompt for run in runs)
    prompts = [_prompt([run for run in runs if run.prompt == name]) for name in names]
    return {"ok": all(each["pass_rate"] >= min_pass for each in prompts), "prompts": prompts}


def _prompt(runs: Sequence[EvaluationRun]) -> JsonObject:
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
        **_figures(runs),
        "paths": {path: _figures(own) for path, own in paths.items() if own},
        "cases": [_case(own) for own in cases.values()],
    }


def _case(runs: Sequence[EvaluationRun]) -> JsonObject:
    failures = [{"faults": run.faults, "story": str(run.task)} for run in runs if run.faults]
    case = runs[0].case
    return {"name": case.name, "path": case.path, **_figures(runs), "failures": failures}


def _figures(runs: Sequence[EvaluationRun]) -> JsonObject:
    passed = sum(not run.faults for run in runs)
    return {
        "runs": len(runs),
        "passed": passed,
        "pass_rate": passed / len(runs),
        "steps": round(fmean(run.task.turns for run in runs), 2),
        "tokens": round(fmean(run.task.tokens for run in runs)),
    }
