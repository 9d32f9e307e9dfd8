"""Coordinates one chaos run: it loads a fleet, injects faults, and collects the violations."""

import asyncio
import json
import random
import time
import uuid
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import count

from chaos import invariants
from chaos.callers import Callers, TaskLost
from chaos.faults import ALL
from chaos.fleet import SupervisedFleet, write_order
from chaos.leaks import leaks
from chaos.ledger import Ledger, TaskRecord
from chaos.measurements import Measurements
from chaos.project import LOOKS_AT_ONCE
from chaos.scenarios import make_scenario
from chaos.timeline import Timeline
from handrail.worker.run import MAX_EXPIRED_LEASES
from support.servers import redis_client

# A task is erased only if it ended this many seconds before the oldest open task began, because
# messages about it may still be on their way.
RETENTION_MARGIN = 60
MAX_VIOLATION_FILES = 200


class Run:
    """One chaos run, which has passed if `violations` and `leaks` are empty at its end.

    Inside `started()`, run `load` and `inject_all` concurrently, and then call `final_checks`.
    """

    def __init__(self, servers, directory, replicas, seed, lease=3, patience=240, env=None):
        self.servers, self.directory, self.seed, self.lease = servers, directory, seed, lease
        self.patience = patience  # A task that takes more seconds than this counts as stuck.
        self.namespace = f"chaos{uuid.uuid4().hex[:8]}"
        self.ledger, self.timeline = Ledger(seed), Timeline(directory / "faults.jsonl")
        env = {"HANDRAIL_NAMESPACE": self.namespace, "HANDRAIL_LEASE": f"{lease}s", **(env or {})}
        self.fleet = SupervisedFleet(directory, servers, self.timeline, replicas, env)
        self.measurements = Measurements(self.timeline, lease)
        self.faults, self.violations, self.leaks = Counter(), [], []
        self.open, self.under_load, self.began = {}, False, None
        self._numbers, self._busy = count(), defaultdict(asyncio.Lock)

    @asynccontextmanager
    async def started(self):
        self.fleet.configure(self.ledger.url)
        self.callers = Callers(self.fleet, self.ledger, self.namespace)
        self.redis = redis_client(self.servers.redis_url)
        async with AsyncExitStack() as exits:
            for part in (self.redis, self.ledger, self.fleet):
                await exits.enter_async_context(part)
            group = await exits.enter_async_context(asyncio.TaskGroup())
            for background in (
                self.fleet.supervise(partial(self.add_violation, "services_stay_up")),
                self.callers.amqp.run(),
                self._sample_memory_and_expire_tasks(),
            ):
                exits.callback(group.create_task(background).cancel)
            self.began = time.time()
            yield self

    async def load(self, rate, enough, most_open=1500, **changes):
        """Starts `rate` tasks a second until `enough(started)` is true, and waits for them all.

        `changes` override fields of each task's `Scenario`.
        """
        self.under_load, began = True, time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for started in count():
                await asyncio.sleep(began + started / rate - time.monotonic())
                while len(self.open) >= most_open and not enough(started):  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
                if enough(started):
                    break
                tasks.create_task(self.run_task(**changes))
            self.under_load = False

    async def run_task(self, **changes):
        """Runs the next scenario to its end, and checks the invariants on it."""
        number = next(self._numbers)
        record = TaskRecord(replace(make_scenario(self.seed, number), **changes))
        self.ledger.records[number] = self.open[number] = record
        try:
            async with asyncio.timeout(self.patience):
                await self.callers.follow_to_end(record)
                journal = await self.callers.look_up(record.scenario, "/events")
            if journal is None:
                raise TaskLost("it has ended, and has no journal")
        except (TaskLost, TimeoutError) as error:
            journal = await self._journal_if_quick(record)
            self.add_violation(
                "accepted_means_finished", str(error) or "it is stuck", record, journal
            )
            record.results.clear()
        else:
            self._check(record, journal)
            self.measurements.count_finished_task(record, journal)
        del self.open[number]

    async def inject_all(self, kinds, seconds):
        """Injects each fault at a random time within `seconds`, or later if its victim is busy."""
        rng = random.Random(self.seed)

        async def later(number, kind, delay):
            await asyncio.sleep(delay)
            await self.inject(kind, random.Random(f"{self.seed} fault {number}"))

        async with asyncio.TaskGroup() as injections:
            for number, kind in enumerate(kinds):
                injections.create_task(later(number, kind, rng.uniform(0, seconds)))

    async def inject(self, kind, rng):
        """Injects one fault into a random victim. A victim has only one fault at a time."""
        fault = ALL[kind]
        victims = [
            replica
            for replica in self.fleet.replicas
            if fault.victim in ("", replica.service) and not (fault.fatal and replica.steady)
        ]
        rng.shuffle(victims)
        victim = min(victims, key=lambda r: self._busy[r.name].locked(), default=None)
        target = victim.name if victim else fault.victim
        async with self._busy[target]:
            if victim:
                await victim.until_it_answers("/healthz")
            if self.under_load:
                with self.timeline.during(kind, target):
                    happened = await fault.inject(self, rng, victim) is not False
                self.faults[kind] += happened

    async def final_checks(self):
        """Checks all tasks again to catch late effects, then erases them and looks for leaks."""
        records = self.ledger.records.values()
        for record in (record for record in records if record.results):
            self._check(record, None)
        most, when = self.measurements.peak_look_concurrency(records)
        if most > LOOKS_AT_ONCE:
            self.add_violation("limits_hold", f"{most} calls of look ran at once at {when:.3f}")
        # An outbox message whose sender died stays in Redis until another replica takes it over.
        deadline = time.monotonic() + 45
        while True:
            self._expire_tasks_before(time.time())
            self.leaks = await leaks(self.redis, f"{self.namespace}:{{{self.namespace}}}:")
            if not self.leaks or time.monotonic() > deadline:
                return
            await asyncio.sleep(0.5)

    def add_violation(self, rule, text, record=None, journal=None):
        """Records a violation unless it is already known, and saves its evidence to a file."""
        found = rule, f"task {record.scenario.number}: {text}" if record else text
        if found in self.violations:
            return
        self.violations.append(found)
        if len(self.violations) <= MAX_VIOLATION_FILES:
            print(f"{time.time():.1f} VIOLATION", *found, flush=True)
            evidence = {"found": found, "record": record and asdict(record), "journal": journal}
            file = self.directory / f"violation-{len(self.violations)}.json"
            file.write_text(json.dumps(evidence, indent=1))

    def _check(self, record, journal):
        for rule, text in invariants.violations(record, journal):
            if not (rule == "right_ending" and self._faults_explain_kills_workers(journal)):
                self.add_violation(rule, text, record, journal)

    def _faults_explain_kills_workers(self, journal):
        """Returns True if the task failed as `kills_workers` while faults took five workers down.

        Handrail cannot tell a task that kills its workers from one that is that unlucky.
        """
        last_turn_at = 0
        for event in journal or ():
            if event["type"] in ("task_accepted", "model_replied"):
                last_turn_at = event["at"]
            if event.get("ending", {}).get("error", {}).get("reason") == "kills_workers":
                periods = self.timeline.between(last_turn_at / 1000, event["at"] / 1000, "worker")
                losses = [p for p in periods if p.kind == "death" or "SIGSTOP" in p.kind]
                return len(losses) >= MAX_EXPIRED_LEASES
        return False

    async def _journal_if_quick(self, record):
        with suppress(TimeoutError):
            return await asyncio.wait_for(self.callers.look_up(record.scenario, "/events"), 5)

    async def _sample_memory_and_expire_tasks(self):
        """Runs every ten seconds. Tasks expire during the run so that faults also hit retention."""
        while True:
            for replica in (r for r in self.fleet.replicas if r.steady and r.process.alive):
                self.measurements.memory[replica.name].append(replica.megabytes)
            await asyncio.sleep(10)
            oldest = min((record.began for record in self.open.values()), default=time.time())
            self._expire_tasks_before(oldest - RETENTION_MARGIN)

    def _expire_tasks_before(self, moment):
        write_order(self.directory / "orders" / "retention", moment)
