"""What `/metrics` reports. Each figure is of this replica alone."""

from prometheus_client import Counter, Gauge

SUBMISSIONS = Counter("handrail_submissions", "Task messages, by what became of them.", ["result"])
FINISHED = Counter("handrail_tasks_finished", "Tasks that ended.", ["status"])
VERDICTS = Counter("handrail_interventions", "Verdicts given.", ["type", "result"])
CONFLICTS = Counter("handrail_commit_conflicts", "Commits that met events they had not seen.")
LEASES_LOST = Counter("handrail_leases_lost", "Tasks that were taken from this worker.")
THROTTLED = Counter("handrail_throttled", "Calls that were held back at a gate.", ["why"])
BREAKERS_OPENED = Counter("handrail_breakers_opened", "Breakers that opened.")
BUDGETS_SPENT = Counter("handrail_budgets_spent", "Budgets that ran out.", ["unit"])
RELOADS = Counter("handrail_config_reloads", "Changes of the configuration.", ["result"])
RUNNING = Gauge("handrail_tasks_running", "Tasks that this worker holds.")
