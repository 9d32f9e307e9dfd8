"""One run: a fleet under load, the faults that strike it, and the verdict on what it did."""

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

from chaos import judge
from chaos.faults import ALL
from chaos.figures import Figures
from chaos.leaks import leaks
from chaos.ledger import Ledger, Record
from chaos.people import Lost, People
from chaos.stack import Stack, give
from chaos.stories import LOOKS_AT_ONCE, story
from chaos.timeline import Timeline
from support.servers import redis_client

KEPT_FOR = 60  # Seconds beyond the oldest open task, for messages that are still on their way.
MOST_FILES = 200


class Run:
    def __init__(self, servers, directory, replicas, seed, lease=3, patience=240, env=None):
        self.servers, self.directory, self.seed, self.lease = servers, directory, seed, lease
        self.patience = patience  # Seconds after which a task that has not ended is stuck.
        self.namespace = f"chaos{uuid.uuid4().hex[:8]}"
        self.ledger, self.timeline = Ledger(seed), Timeline(directory / "faults.jsonl")
        env = {"HANDRAIL_NAMESPACE": self.namespace, "HANDRAIL_LEASE": f"{lease}s", **(env or {})}
        self.stack = Stack(directory, servers, self.timeline, replicas, env)
        self.figures = Figures(self.timeline, lease)
        self.faults, self.violations, self.leaks = Counter(), [], []
        self.open, self.loaded, self.began = {}, False, None
        self._numbers, self._busy = count(), defaultdict(asyncio.Lock)

    @asynccontextmanager
    async def started(self):
        self.stack.configure(self.ledger.url)
        self.people = People(self.stack, self.ledger, self.namespace)
        self.redis = redis_client(self.servers.redis_url)
        async with AsyncExitStack() as exits:
            for part in (self.redis, self.ledger, self.stack):
                await exits.enter_async_context(part)
            group = await exits.enter_async_context(asyncio.TaskGroup())
            for chore in (
                self.stack.supervise(partial(self.violate, "services_stay_up")),
                self.people.amqp.run(),
                self._tend(),
            ):
                exits.callback(group.create_task(chore).cancel)
            self.began = time.time()
            yield self

    async def load(self, rate, enough, most_open=1500, **changes):
        """Start so many tasks a second until there are `enough(started)`, and see them end."""
        self.loaded, began = True, time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for started in count():
                await asyncio.sleep(began + started / rate - time.monotonic())
                while len(self.open) >= most_open and not enough(started):  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
                if enough(started):
                    break
                tasks.create_task(self.play(**changes))
            self.loaded = False

    async def play(self, **changes):
        number = next(self._numbers)
        record = Record(replace(story(self.seed, number), **changes))
        self.ledger.records[number] = self.open[number] = record
        try:
            async with asyncio.timeout(self.patience):
                await self.people.see_through(record)
                journal = await self.people.look_up(record.story, "/events")
            if journal is None:
                raise Lost("it has ended, and has no journal")
        except (Lost, TimeoutError) as error:
            journal = await self._journal_if_quick(record)
            self.violate("accepted_means_finished", str(error) or "it is stuck", record, journal)
            record.results.clear()
        else:
            self._judge(record, journal)
            self.figures.note_end(record, journal)
        del self.open[number]

    async def strike_in_turn(self, kinds, seconds):
        """Each starts at a random time within so long, or when its victim is free."""
        dice = random.Random(self.seed)

        async def later(number, kind, delay):
            await asyncio.sleep(delay)
            await self.strike(kind, random.Random(f"{self.seed} fault {number}"))

        async with asyncio.TaskGroup() as strikes:
            for number, kind in enumerate(kinds):
                strikes.create_task(later(number, kind, dice.uniform(0, seconds)))

    async def strike(self, kind, dice):
        fault = ALL[kind]
        victims = [
            replica
            for replica in self.stack.replicas
            if fault.victim in ("", replica.service) and not (fault.fatal and replica.steady)
        ]
        dice.shuffle(victims)
        victim = min(victims, key=lambda r: self._busy[r.name].locked(), default=None)
        target = victim.name if victim else fault.victim
        async with self._busy[target]:
            if victim:
                await victim.until_it_answers("/healthz")
            if self.loaded:
                with self.timeline.during(kind, target):
                    struck = await fault.strike(self, dice, victim) is not False
                self.faults[kind] += struck

    async def conclude(self):
        """Judge again, for what came after a task's end, then erase all and see what is left."""
        records = self.ledger.records.values()
        for record in (record for record in records if record.results):
            self._judge(record, None)
        most, when = self.figures.most_looks_at_once(records)
        if most > LOOKS_AT_ONCE:
            self.violate("limits_hold", f"{most} calls of look ran at once at {when:.3f}")
        deadline = time.monotonic() + 45  # A letter whose sender died is held for a while.
        while True:
            self._expire_tasks_before(time.time())
            self.leaks = await leaks(self.redis, f"{self.namespace}:{{{self.namespace}}}:")
            if not self.leaks or time.monotonic() > deadline:
                return
            await asyncio.sleep(0.5)

    def violate(self, rule, text, record=None, journal=None):
        found = rule, f"task {record.story.number}: {text}" if record else text
        if found in self.violations:
            return
        self.violations.append(found)
        if len(self.violations) <= MOST_FILES:
            print(f"{time.time():.1f} VIOLATION", *found, flush=True)
            evidence = {"found": found, "record": record and asdict(record), "journal": journal}
            file = self.directory / f"violation-{len(self.violations)}.json"
            file.write_text(json.dumps(evidence, indent=1))

    def _judge(self, record, journal):
        for rule, text in judge.violations(record, journal):
            self.violate(rule, text, record, journal)

    async def _journal_if_quick(self, record):
        with suppress(TimeoutError):
            return await asyncio.wait_for(self.people.look_up(record.story, "/events"), 5)

    async def _tend(self):
        """Samples memory, and has tasks expire, so that erasing meets the faults too."""
        while True:
            for replica in (r for r in self.stack.replicas if r.steady and r.process.alive):
                self.figures.memory[replica.name].append(replica.megabytes)
            await asyncio.sleep(10)
            oldest = min((record.began for record in self.open.values()), default=time.time())
            self._expire_tasks_before(oldest - KEPT_FOR)

    def _expire_tasks_before(self, moment):
        give(self.directory / "orders" / "retention", moment)
