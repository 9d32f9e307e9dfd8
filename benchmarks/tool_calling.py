"""Scores each way of calling tools on cases of the Berkeley Function Calling Leaderboard.

DATA is the folder with BFCL_v4_*.json and possible_answer/. The table goes to standard output,
and each case, with the model's replies, to standard error as a line of JSON.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

import bfcl
from handrail.config import Model
from handrail.dev.model import ServedModel, local_model
from handrail.dev.processes import StackError
from handrail.http_client import HttpClient
from tool_callers import AgentCaller, CaseResponse, ModelCardCaller, ServerError

# Each default is SIZE@OFFSET. The cases before each offset were used to tune the prompts.
DEFAULT_SAMPLES = {"simple": "18@72", "multiple": "12@30", "irrelevance": "12@25", "parallel": "0"}
MAX_TOKENS = 256


@dataclass(frozen=True)
class Score:
    id: str
    category: str
    right: bool
    seconds: float
    attempt: CaseResponse


async def score(caller: AgentCaller | ModelCardCaller, case: bfcl.Case) -> Score:
    started = time.monotonic()
    attempt = await caller.attempt(case)
    right = attempt.calls is not None and case.is_right(attempt.calls)
    result = Score(case.id, case.category, right, time.monotonic() - started, attempt)
    print(json.dumps(asdict(result)), file=sys.stderr, flush=True)
    return result


def summary(scores: list[Score]) -> dict[str, str]:
    """Returns one row of the results table, keyed by column heading."""
    usable = [s for s in scores if s.attempt.calls is not None]
    categories = {s.category: [t for t in scores if t.category == s.category] for s in scores}
    usable_first_time = sum(len(s.attempt.replies) == 1 for s in usable)
    right = sum(s.right for s in scores)
    return {
        "Well-formed at once": f"{usable_first_time / len(scores):.1%}",
        "In the end": f"{len(usable) / len(scores):.1%}",
        **{c.title(): f"{sum(s.right for s in of)}/{len(of)}" for c, of in categories.items()},
        "Right": f"{right / len(scores):.0%} ({right}/{len(scores)})",
        "s/case": f"{sum(s.seconds for s in scores) / len(scores):.1f}",
    }


async def compare(options: argparse.Namespace, cases: list[bfcl.Case], served: ServedModel) -> None:
    """Scores each of the chosen ways on all cases, and prints a Markdown table."""
    http_client = HttpClient()
    try:
        for number, way in enumerate(options.ways):
            protocol = None if way == "card" else way
            model = Model("openai", served.url, served.name, None, protocol, max_tokens=MAX_TOKENS)
            caller = (
                AgentCaller(model, http_client)
                if protocol
                else ModelCardCaller(model, options.card)
            )
            row = {"Way": way} | summary([await score(caller, case) for case in cases])
            if number == 0:
                print("|", " | ".join(row), "|\n" + "|---" * len(row) + "|")
            print("|", " | ".join(row.values()), "|", flush=True)
    finally:
        await http_client.close()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--url", help="an OpenAI-compatible /v1; by default the demo's local model")
    parser.add_argument("--model", help="the model's name at --url")
    parser.add_argument("--card", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", metavar="REPO")
    ways = ["card", "screened", "json", "tagged", "actions", "native"]
    in_text = [way for way in ways if way != "native"]  # The local model has no native calls.
    parser.add_argument("--ways", nargs="+", choices=ways, default=in_text)
    for category, default in DEFAULT_SAMPLES.items():
        help_text = f"how many cases, after how many (default: {default})"
        parser.add_argument(
            f"--{category}", type=sample, default=default, metavar="SIZE[@OFFSET]", help=help_text
        )
    return parser.parse_args()


def sample(text: str) -> range:
    """Parses `SIZE[@OFFSET]` into a range of case numbers."""
    size, _, offset = text.partition("@")
    if not (size + offset).isdecimal():
        raise ValueError(text)
    start = int(offset or 0)
    return range(start, start + int(size))


def main() -> None:
    options = parse_options()
    samples = {
        category: chosen for category in DEFAULT_SAMPLES if (chosen := getattr(options, category))
    }
    cases = [case for c, chosen in samples.items() for case in bfcl.load(options.data, c, chosen)]
    if not cases:
        raise ValueError("the sample is empty")
    with tempfile.TemporaryDirectory() as logs:
        given = options.url and nullcontext(ServedModel(options.url.rstrip("/"), options.model))
        with given or local_model(Path(logs)) as served:
            asyncio.run(compare(options, cases, served))


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError, ServerError, StackError) as error:
        sys.exit(f"error: {error}")
