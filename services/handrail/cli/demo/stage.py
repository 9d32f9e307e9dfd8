"""What the demo's examples share: a fleet to run on, and an approver."""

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

LEASE = "2s"  # Short, so that nobody has to wait long for a takeover.
_LOOK_EVERY = 0.1
_PACE = 0.08  # A refund takes milliseconds, and would scroll everything away unseen.


@dataclass(frozen=True)
class Stage:
    screen: Screen
    servers: Servers
    directory: Path

    @contextmanager
    def cast(
        self, config: Path, tenant: str, env: Mapping[str, str], workers: int
    ) -> Iterator["Cast"]:
        """The three services, on one example's configuration."""
        name, servers = config.parent.name, self.servers
        env = {**env, "HANDRAIL_NAMESPACE": name, "HANDRAIL_LEASE": LEASE}
        env["TMPDIR"] = str(self.directory)  # The workers that are killed leave files there.
        fleet = Fleet(config, self.directory / name, servers.amqp_url, servers.redis_url, env)
        with ExitStack() as stack:
            stack.callback(fleet.kill)
            with self.screen.busy("starting the services"):
                services = ["intake", "intervention", *["worker"] * workers]
                intake, intervention, *crew = replicas = list(map(fleet.launch, services))
                for replica in replicas:
                    replica.wait_until_ready()
            self.screen.say("The console, for as long as this example runs:", QUIET)
            # A Screen would wrap it.
            click.echo(f"  {console_link(intervention.url, fleet.key(tenant))}\n")
            client = stack.enter_context(connect(intake.url, fleet.key(tenant), intervention.url))
            yield Cast(self.screen, fleet, client, crew)

    def judge(self, fault: str | None, evidence: str) -> list[str]:
        self.screen.say()
        self.screen.rows([Row("WRONG", fault, BAD) if fault else Row("verified", evidence, GOOD)])
        return [fault] if fault else []


@dataclass(frozen=True)
class Cast:
    screen: Screen
    fleet: Fleet
    client: Client
    workers: list[Replica]


class Performance:
    """One task, shown as it happens."""

    def __init__(
        self, cast: Cast, agent: str, given: str | Mapping[str, str], omit: Collection[str] = ()
    ) -> None:
        self.cast, self._client = cast, cast.client
        self._task_id = self._client.submit(agent, given).task_id
        self._narrator = Narrator(cast.screen, omit)
        self.decisions: Decisions = []

    def run(self, suggestion: Decision) -> TaskView:
        """To the task's end. The automatic approver decides as suggested."""
        while True:
            view = self._client.get(self._task_id)
            self.catch_up()  # After the view was read, so all that led to it has been told.
            if view.final:
                return view
            if view.requests:
                self._decide(view.requests[0], suggestion)
            else:
                self.meanwhile()

    def meanwhile(self) -> None:
        self.wait_until(self.has_news, "working")

    def has_news(self) -> bool:
        grown = len(self._client.events(self._task_id)) > self._narrator.told
        return grown or self._client.get(self._task_id).at_rest

    def catch_up(self) -> None:
        for event in self._client.events(self._task_id)[self._narrator.told :]:
            self._narrator.tell(event)
            if has_terminal():
                time.sleep(_PACE)

    def wait_until(self, condition: Callable[[], object], doing: str) -> None:
        with self.cast.screen.busy(doing):
            while not condition():
                for worker in self.cast.workers:
                    worker.process.require_alive()
                time.sleep(_LOOK_EVERY)

    def _decide(self, request: RequestView, decision: Decision) -> None:
        if request.kind != "approval":
            raise CommandError(f"the task needs more than an approval: {request.text}")
        person = "automatic approver"
        if has_terminal():
            screen, person = self.cast.screen, "you"
            approved = screen.confirm(f"\n  Approve {request.tool}?", decision == "approve")
            decision = "approve" if approved else "reject"
            screen.say()
        named = request.request_id
        self._client.confirm(self._task_id, decision, request_id=named, approver_id=person)
        # The journal says what counted, since the console may have been quicker than the terminal.
        self.decisions += [
            (request, event["decision"])
            for event in self._client.events(self._task_id)
            if event["type"] == "request_decided" and event["request_id"] == named
        ]
