"""Starts a fleet for one of the demo's examples, narrates its tasks, and decides approvals."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

import click

from handrail.api.responses import RequestView, TaskView
from handrail.cli.commands.connection import connect
from handrail.cli.local_model import has_terminal
from handrail.cli.render.journal import Narrator
from handrail.cli.render.screen import BAD, GOOD, QUIET, Row, Screen
from handrail.cli.render.text import CommandError
from handrail.client import Client
from handrail.dev.fleet import Fleet, Replica, console_link
from handrail.dev.servers import Servers

Decision: TypeAlias = Literal["approve", "reject"]
Decisions: TypeAlias = list[tuple[RequestView, Decision]]

LEASE = "2s"  # A short lease keeps the wait for a takeover short.
_POLL_SECONDS = 0.1
# A refund takes milliseconds. Without a pause after each event, it would scroll by unseen.
_SECONDS_PER_EVENT = 0.08


@dataclass(frozen=True)
class Demo:
    """The screen, the servers and the scratch directory that all the examples share."""

    screen: Screen
    servers: Servers
    directory: Path

    @contextmanager
    def example(
        self, config: Path, tenant: str, env: Mapping[str, str], workers: int
    ) -> Iterator["ExampleFleet"]:
        """Runs the three services on one example's configuration."""
        name, servers = config.parent.name, self.servers
        env = {**env, "HANDRAIL_NAMESPACE": name, "HANDRAIL_LEASE": LEASE}
        env["TMPDIR"] = str(self.directory)  # The workers that are killed leave files there.
        fleet = Fleet(config, self.directory / name, servers.amqp_url, servers.redis_url, env)
        with ExitStack() as stack:
            stack.callback(fleet.kill)
            with self.screen.busy("starting the services"):
                services = ["intake", "intervention", *["worker"] * workers]
                intake, intervention, *worker_replicas = replicas = list(
                    map(fleet.launch, services)
                )
                for replica in replicas:
                    replica.wait_until_ready()
            self.screen.say("The console, for as long as this example runs:", QUIET)
            # `Screen` is not used here, because it would break the link across lines.
            click.echo(f"  {console_link(intervention.url, fleet.key(tenant))}\n")
            client = stack.enter_context(connect(intake.url, fleet.key(tenant), intervention.url))
            yield ExampleFleet(self.screen, fleet, client, worker_replicas)

    def report_outcome(self, problem: str | None, evidence: str) -> list[str]:
        """Prints the problem if there is one, and otherwise the evidence. Returns the problems."""
        self.screen.say()
        self.screen.rows(
            [Row("WRONG", problem, BAD) if problem else Row("verified", evidence, GOOD)]
        )
        return [problem] if problem else []


@dataclass(frozen=True)
class ExampleFleet:
    """The running services of one example, and a client for them."""

    screen: Screen
    fleet: Fleet
    client: Client
    workers: list[Replica]


class NarratedTask:
    """A submitted task whose events are printed as they happen."""

    def __init__(
        self,
        example: ExampleFleet,
        agent: str,
        task_input: str | Mapping[str, str],
        omit: Collection[str] = (),
    ) -> None:
        self.example, self._client = example, example.client
        self._task_id = self._client.submit(agent, task_input).task_id
        self._narrator = Narrator(example.screen, omit)
        self.decisions: Decisions = []

    def run(self, suggestion: Decision) -> TaskView:
        """Follows the task to its end. Without a terminal, `suggestion` decides each approval."""
        while True:
            view = self._client.get(self._task_id)
            # Events are read after the view, so that all those that led to the view are printed.
            self.print_new_events()
            if view.final:
                return view
            if view.requests:
                self._decide(view.requests[0], suggestion)
            else:
                self.wait_for_progress()

    def wait_for_progress(self) -> None:
        self.wait_until(self.has_new_events, "working")

    def has_new_events(self) -> bool:
        grown = len(self._client.events(self._task_id)) > self._narrator.told
        return grown or self._client.get(self._task_id).at_rest

    def print_new_events(self) -> None:
        for event in self._client.events(self._task_id)[self._narrator.told :]:
            self._narrator.tell(event)
            if has_terminal():
                time.sleep(_SECONDS_PER_EVENT)

    def wait_until(self, condition: Callable[[], object], activity: str) -> None:
        with self.example.screen.busy(activity):
            while not condition():
                for worker in self.example.workers:
                    worker.process.require_alive()
                time.sleep(_POLL_SECONDS)

    def _decide(self, request: RequestView, decision: Decision) -> None:
        if request.kind != "approval":
            raise CommandError(f"the task needs more than an approval: {request.text}")
        person = "automatic approver"
        if has_terminal():
            screen, person = self.example.screen, "you"
            approved = screen.confirm(f"\n  Approve {request.tool}?", decision == "approve")
            decision = "approve" if approved else "reject"
            screen.say()
        request_id = request.request_id
        self._client.confirm(self._task_id, decision, request_id=request_id, approver_id=person)
        # The decision is read from the journal, because someone may have used the console first.
        self.decisions += [
            (request, event["decision"])
            for event in self._client.events(self._task_id)
            if event["type"] == "request_decided" and event["request_id"] == request_id
        ]
