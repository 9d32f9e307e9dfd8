"""Implements `handrail eval`: runs a file of cases, and prints the report."""

import asyncio
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from handrail.cli import local_model
from handrail.cli.commands.local import INTERRUPTED, local_stack
from handrail.cli.render.screen import BAD, GOOD, QUIET, Row, Screen
from handrail.cli.render.text import CommandError, echo_json
from handrail.config import ConfigError
from handrail.testing import Case, read_cases
from handrail.testing.evaluation import EvaluationRun, evaluate, report, require_models
from handrail.testing.project import find_config
from handrail.util.errors import suggest
from handrail.util.json import JsonObject


def run(
    file: Path,
    repeats: int,
    min_pass: float,
    names: Sequence[str],
    prompts: Sequence[str],
    replay: bool,
    model: str | None,
    model_name: str | None,
    concurrency: int,
    config: Path | None,
    as_json: bool,
) -> bool:
    """Returns whether every prompt reached `min_pass`."""
    if replay and model:
        raise click.UsageError("--replay uses no model, so it cannot be used with --model")
    if model_name and not model:
        raise click.UsageError("--model-name needs --model")
    progress, config = Screen(stderr=True), config or find_config(file.parent)
    cases = _read(file, config)  # This reports mistakes before the slow start of a model.
    names = _chosen(names, [case.name for case in cases], "--case")
    prompts = _chosen(prompts, cases[0].prompts, "--prompt")
    with ExitStack() as stack:
        if model:
            stack.enter_context(local_stack(exit_code_when_stopped=INTERRUPTED))
            stack.enter_context(_serving(model, model_name, config, progress))
            cases = _read(file, config)  # Read again, now that HANDRAIL_MODEL_* are set.
        cases = [case for case in cases if case.name in names]
        if not replay:
            try:
                asyncio.run(require_models(cases, prompts))
            except ValueError as error:
                raise CommandError(f"{error}\nChoose one with --model, or use --replay.") from None

        def on_run(run: EvaluationRun) -> None:
            verdict, colour = ("FAILED", BAD) if run.faults else ("passed", GOOD)
            prompt = f" ({run.prompt})" if len(prompts) > 1 else ""
            progress.rows([Row(verdict, run.case.name + prompt, colour)])

        running = evaluate(
            cases,
            prompts,
            repeats=repeats,
            concurrency=concurrency,
            real_model=not replay,
            on_run=on_run,
        )
        summary = report(asyncio.run(running), min_pass)
    if as_json:
        echo_json(summary)
    else:
        _print(summary["prompts"], min_pass)
    return bool(summary["ok"])


def _read(file: Path, config: Path) -> list[Case]:
    try:
        return read_cases(file, config=config)
    except ConfigError as error:
        raise CommandError(str(error)) from None


def _chosen(given: Sequence[str], known: Collection[str], flag: str) -> list[str]:
    """Returns the given names in the order of `known`, or all of them if none was given."""
    for name in (name for name in given if name not in known):
        raise click.BadParameter(f"there is no {name!r}; {suggest(name, known)}", param_hint=flag)
    return [name for name in known if name in given or not given]


@contextmanager
def _serving(choice: str, name: str | None, config: Path, screen: Screen) -> Iterator[None]:
    if not local_model.is_selectable(config):
        raise local_model.not_selectable(config)
    with TemporaryDirectory() as logs, local_model.serving(choice, name, Path(logs), screen) as env:
        os.environ.update(env)
        yield


def _print(prompts: list[JsonObject], min_pass: float) -> None:
    screen = Screen()
    for prompt in prompts:
        for case in (case for case in prompt["cases"] if case["failures"]):
            screen.heading(f"{case['name']} ({prompt['name']}) passed {_score(case)}")
            screen.say("\n".join(case["failures"][0]["faults"]), BAD)
            screen.say(f"\n{case['failures'][0]['story']}", QUIET)
    screen.say()
    screen.table(
        ["PROMPT", "VERSION", "PASS RATE", "GOOD PATH", "BAD PATH", "STEPS", "TOKENS"],
        [(_cells(each), GOOD if each["pass_rate"] >= min_pass else BAD) for each in prompts],
    )


def _cells(prompt: JsonObject) -> list[str]:
    paths = (_score(prompt["paths"].get(path)) for path in ("good", "bad"))
    # The rate is rounded down, so that 100% means that every run passed.
    rate = f"{prompt['passed'] * 100 // prompt['runs']}%"
    steps, tokens = f"{prompt['steps']:.1f}", str(prompt["tokens"])
    return [prompt["name"], prompt["version"], rate, *paths, steps, tokens]


def _score(figures: JsonObject | None) -> str:
    return f"{figures['passed']}/{figures['runs']}" if figures else "-"
