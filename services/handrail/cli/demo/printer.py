"""The printer helpdesk, whose workers are killed in the middle of their calls."""

from datetime import UTC, datetime

import httpx
from prometheus_client.parser import text_string_to_metric_families

from handrail.cli.demo.stage import LEASE, Cast, Performance, Stage
from handrail.cli.render.screen import BAD, GOOD, QUIET, Row
from handrail.config.project import DEFAULT_TENANT
from handrail.dev.fleet import Replica
from handrail.dev.python_server import python_server
from handrail.util.json import JsonObject
from handrail_examples.printer import CONFIG
from handrail_examples.printer.tickets import verify

_MOMENTS = {
    "read": "while it waits for a tool's answer",
    "write": "after it sent the restart, before it heard back",
}


def play(stage: Stage, ticket: str) -> list[str]:
    stage.screen.heading("A printer helpdesk")
    stage.screen.say(
        "An agent works on a ticket. A restart needs approval, and workers get killed.\n", QUIET
    )
    with (
        python_server("handrail_examples.printer.backend", "--stall", logs=stage.directory) as url,
        httpx.Client(base_url=url, trust_env=False) as backend,
        stage.cast(CONFIG, DEFAULT_TENANT, {"HELPDESK_URL": url}, workers=2) as cast,
    ):
        performance = _UnderFire(cast, ticket, backend)
        view = performance.run("approve")
        state = performance.backend_state()
    fault = verify(ticket, view, performance.decisions, state["restarts"])
    return stage.judge(fault, _evidence(state))


class _UnderFire(Performance):
    """The back end stalls a call, so the worker that made it certainly holds the task."""

    def __init__(self, cast: Cast, ticket: str, backend: httpx.Client) -> None:
        super().__init__(cast, "printer", ticket)
        self._backend = backend

    def backend_state(self) -> JsonObject:
        return dict(self._backend.get("/state").json())

    def meanwhile(self) -> None:
        self.wait_until(lambda: self.has_news() or self.backend_state()["stalled"], "working")
        if stalled := self.backend_state()["stalled"]:
            self.catch_up()
            self._kill_holder(_MOMENTS[stalled])

    def _kill_holder(self, moment: str) -> None:
        workers = self.cast.workers
        if len(workers) == 1:
            with self.cast.screen.busy("starting another worker"):
                workers.append(self.cast.fleet.launch("worker").wait_until_ready())
        if not (holder := next(filter(_holds_a_task, workers), None)):
            return  # The call has timed out in the meantime.
        workers.remove(holder)
        holder.process.kill()
        self._tell("SIGKILL", f"worker {holder.process.pid} is killed {moment}", BAD)
        self.wait_until(self.has_news, f"waiting for its {LEASE} lease to lapse")
        (survivor,) = workers
        self._tell("takeover", f"worker {survivor.process.pid} goes on from the journal", GOOD)

    def _tell(self, label: str, text: str, colour: str) -> None:
        self.cast.screen.rows([Row(label, text, colour, colour)], datetime.now(UTC))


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
