"""Defines the Prometheus metrics. Label values come from a fixed set or from the configuration."""

from functools import cache

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.metrics import disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

SUBMISSIONS = Counter("handrail_submissions", "Task messages, by what became of them.", ["result"])
FINISHED = Counter("handrail_tasks_finished", "Tasks that ended.", ["status"])
VERDICTS = Counter("handrail_interventions", "Verdicts given.", ["type", "result"])
DECISIONS = Counter("handrail_decisions", "Commits that workers tried.")
CONFLICTS = Counter("handrail_commit_conflicts", "Commits that met an unexpected state.")
COST = Counter("handrail_cost", "What calls cost, by model or tool.", ["kind", "name"])
LEASES_LOST = Counter("handrail_leases_lost", "Tasks that were taken from this worker.")
THROTTLED = Counter("handrail_throttled", "Calls that were held back at a gate.", ["why"])
BREAKERS_OPENED = Counter("handrail_breakers_opened", "Breakers that opened.")
BUDGETS_SPENT = Counter("handrail_budgets_spent", "Budgets that ran out.", ["unit"])
RELOADS = Counter("handrail_config_reloads", "Changes of the configuration.", ["result"])
WRONG_KEYS = Counter("handrail_wrong_keys", "Wrong API keys and console sign-ins.", ["result"])
RUNNING = Gauge("handrail_tasks_running", "Tasks that this worker holds.")

_KINDS = ("model", "tool")
_RESULTS = ("succeeded", "failed")
_BUCKETS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 120)
_steps = Counter("handrail_steps", "Attempts at a model or tool call.", ["kind", "result"])
_seconds = Histogram(
    "handrail_step_seconds", "How long model and tool calls took.", ["kind"], buckets=_BUCKETS
)
_tokens = Counter("handrail_tokens", "Tokens to and from models.", ["model", "direction"])
STEPS = {(kind, result): _steps.labels(kind, result) for kind in _KINDS for result in _RESULTS}
STEP_SECONDS = {kind: _seconds.labels(kind) for kind in _KINDS}

# These gauges describe the whole fleet, so every replica reports the same values.
FLEET_GAUGES = {
    name: Gauge(f"handrail_{name}", meaning)
    for name, meaning in {
        "demand": "Tasks that run, or could if a worker had a free slot.",
        "capacity": "The slots of all live workers.",
        "open_requests": "Tasks that wait for a person.",
        # "Letters" in this name are outbox messages.
        "outbox_letters": "Results that the broker has not confirmed yet.",
        "redis_memory_ratio": "The share of its memory that Redis uses.",
    }.items()
}


@cache
def tokens(model: str, direction: str) -> Counter:
    return _tokens.labels(model, direction)
