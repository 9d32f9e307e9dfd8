"""Tests agents and workflows on the fleet's own engine, with no servers and no waiting."""

from handrail.testing.cases import Case, read_cases
from handrail.testing.people import (
    abort,
    answer,
    approve,
    escalate,
    happened,
    modify,
    override,
    reject,
    retry,
    silence,
    wait,
)
from handrail.testing.result import Result
from handrail.testing.running import run, run_async
from handrail.testing.script import (
    ScriptError,
    calls,
    fails,
    garbled,
    in_turn,
    no_reply,
    says,
    unavailable,
)

__all__ = [
    "Case",
    "Result",
    "ScriptError",
    "abort",
    "answer",
    "approve",
    "calls",
    "escalate",
    "fails",
    "garbled",
    "happened",
    "in_turn",
    "modify",
    "no_reply",
    "override",
    "read_cases",
    "reject",
    "retry",
    "run",
    "run_async",
    "says",
    "silence",
    "unavailable",
    "wait",
]
