"""Runs the printer helpdesk example, and kills its workers in the middle of their calls."""

from datetime import UTC, datetime

import httpx
from prometheus_client.parser import text_string_to_metric_families

from handrail.cli.demo.harness import LEASE, Demo, ExampleFleet, NarratedTask
from handrail.cli.render.screen import BAD, GOOD, QUIET, Row
from handrail.config.project import DEFAULT_TENANT
from handrail.dev.fleet import Replica
from handrail.dev.python_server import python_server
from handrail.util.json import JsonObject
from handrail_examples.printer import CONFIG
from handrail_examples.printer.tickets import verify

_KILL_TIMES = {
    "read": "while it waits for a tool's answer",
    "write": "after it sent the restart, before it heard back",
}


def run(demo: Demo, ticket: str) -> list[str]:
    """Runs the agent on one helpdesk ticket, and returns what is wrong with the outcome."""
    demo.screen.heading("A printer helpdesk")
    demo.screen.say(
        "An agent works on a ticket. A restart needs approval, and workers get killed.\n", QUIET
    )
    with (
        python_server("handrail_examples.printer.backend", "--stall", logs=demo.directory) as url,
        httpx.Client(base_url=url, trust_env=False) as backend,
        demo.example(CONFIG, DEFAULT_TENANT, {"HELPDESK_URL": url}, workers=2) as example,
    ):
        task = _InterruptedTask(example, ticket, backend)
        view = task.run("approve")
        state = task.backend_state()
    problem = verify(ticket, view, task.decisions, state["restarts"])
    return demo.report_outcome(problem, _evidence(state))


class _InterruptedTask(NarratedTask):
    """A task whose worker is killed whenever the back end withholds its reply to a call.

    The worker is waiting for that reply, so it is certain to hold the task when it is killed.
    """

    def __init__(self, example: ExampleFleet, ticket: str, backend: httpx.Client) -> None:
        super().__init__(example, "printer", ticket)
        self._backend = backend

    def backend_state(self) -> JsonObject:
        return dict(self._backend.get("/state").json())

    def wait_for_progress(self) -> None:
        self.wait_until(lambda: self.has_new_events() or self.backend_state()["stalled"], "working")
        if stalled := self.backend_state()["stalled"]:
            self.print_new_events()
            self._kill_holder(_KILL_TIMES[stalled])

    def _kill_holder(self, moment: str) -> None:
        workers = self.example.workers
        if len(workers) == 1:
            with self.example.screen.busy("starting another worker"):
                workers.append(self.example.fleet.launch("worker").wait_until_ready())
        if not (holder := next(filter(_holds_a_task, workers), None)):
            return  # The call has timed out in the meantime.
        workers.remove(holder)
        holder.process.kill()
        self._print_row("SIGKILL", f"worker {holder.process.pid} is killed {moment}", BAD)
        self.wait_until(self.has_new_events, f"waiting for its {LEASE} lease to expire")
        (survivor,) = workers
        self._print_row("takeover", f"worker {survivor.process.pid} goes on from the journal", GOOD)

    def _print_row(self, label: str, text: str, colour: str) -> None:
        self.example.screen.rows([Row(label, text, colour, colour)], datetime.now(UTC))


def _holds_a_task(worker: Replica) -> bool:
    metrics = text_string_to_metric_families(worker.get("/metrics").text)
    return any(m.name == "handrail_tasks_running" and m.samples[0].value for m in metrics)


def _evidence(state: JsonObject) -> str:
    restarted = [printer for printer, count in state["restarts"].items() for _ in range(count)]
    if not restarted:
        return "nothing was approved, and the back end restarted nothing"
    return (
        f"the back end got {state['restart_requests']} restart requests, "
        f"and restarted {' and '.join(restarted)} exactly once"
    )
