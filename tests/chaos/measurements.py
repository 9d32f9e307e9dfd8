"""Computes the numbers in a run's report, such as handover times and causes of unknown outcomes."""

from collections import Counter, defaultdict

from chaos.invariants import peak_concurrency
from chaos.project import TENANTS

LOST_WORKER = "its worker was lost"
# Faults whose names end in one of these cannot cost a worker its lease.
HARMLESS = ("skewed clock", "flushed scripts", "RabbitMQ")


class Measurements:
    def __init__(self, timeline, lease):
        self._timeline, self._lease = timeline, lease
        self.endings, self.unknown = Counter(), Counter()
        self.memory = defaultdict(list)

    def count_finished_task(self, record, journal):
        self.endings[record.results[0]["status"]] += 1
        start_record = None
        for event in journal:
            if event["type"] == "call_started" and "key" in event:
                start_record = event
            elif event["type"] == "call_unknown":
                self.unknown[self._cause(record, start_record, event)] += 1

    def handovers(self, ownership_log):
        """Yields a pair for each task that a worker held when it died.

        The pair is the seconds until another worker took the task, and whether Redis and the other
        workers were free of faults during that time.
        """
        deaths = [e for e in self._timeline.periods if e.kind == "death"]
        holders = {}
        for line in ownership_log.read_text().splitlines():
            move, at, replica, ref = line.split()
            holder, since = holders.get(ref, (None, 0))
            if move == "leaves" and holder == replica:
                del holders[ref]
            elif move == "takes":
                holders[ref], at = (replica, float(at)), float(at)
                died = holder and [
                    e.start for e in deaths if e.target == holder and e.start > since
                ]
                if died and died[0] < at:
                    others = self._lease_threats(died[0], at, "worker", "redis")
                    yield at - died[0], all(e.target == holder for e in others)

    def peak_look_concurrency(self, records):
        """Returns the most calls of `look` that one tenant had at once, and when that was.

        Calls that a fault or an abort may have cut off do not count. A worker that loses its lease
        also loses its concurrency slot, even though its call may still be running.
        """
        looks = [
            entry
            for record in records
            if record.scenario.abort_at is None
            for entry in record.entries
            if (entry.role, entry.tool) == ("call", "look") and entry.sender_connected
            if not self._lease_threats(entry.at - 1, entry.until, entry.sender, "redis")
        ]
        return max(peak_concurrency([e for e in looks if e.tenant == name]) for name in TENANTS)

    def _cause(self, record, start_record, event):
        """Returns the likely cause of an unknown outcome, as a label for the report."""
        if not event["error"].startswith(LOST_WORKER):
            return "a tool's error or silence"
        start, end = start_record["at"] / 1000, event["at"] / 1000
        sent = [
            e for e in record.entries if e.key == start_record["key"] and start - 1 < e.at < end
        ]
        workers = [entry.sender for entry in sent] or ["worker"]
        kinds = {e.kind for e in self._lease_threats(start - self._lease, end, *workers, "redis")}
        if kinds == {"SIGTERM of worker"}:
            return "SIGTERM"
        return "a death, a pause or Redis" if kinds else "no fault"

    def _lease_threats(self, start, end, *targets):
        """Returns the faults on these targets, during this time, that could cost a lease.

        A "crash" period is only the wait for a crash point. The crash itself is recorded as a
        period of the kind "death".
        """
        periods = self._timeline.between(start, end, *targets)
        return [e for e in periods if not e.kind.endswith(HARMLESS) and "crash" not in e.kind]
