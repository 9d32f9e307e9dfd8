"""What a run measures, beside its verdict."""

from collections import Counter, defaultdict

from chaos.judge import most_at_once
from chaos.stories import TENANTS

LOST_WORKER = "its worker was lost"
HARMLESS = ("skewed clock", "flushed scripts", "RabbitMQ")  # To a lease.


class Figures:
    def __init__(self, timeline, lease):
        self._timeline, self._lease = timeline, lease
        self.endings, self.unknown = Counter(), Counter()
        self.memory = defaultdict(list)

    def note_end(self, record, journal):
        self.endings[record.results[0]["status"]] += 1
        intent = None
        for event in journal:
            if event["type"] == "call_started" and "key" in event:
                intent = event
            elif event["type"] == "call_unknown":
                self.unknown[self._cause(record, intent, event)] += 1

    def handovers(self, stays):
        """Seconds from a worker's death until another had each of its tasks, and whether
        Redis and the other workers were left in peace meanwhile."""
        deaths = [e for e in self._timeline.episodes if e.kind == "death"]
        holders = {}
        for line in stays.read_text().splitlines():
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
                    others = self._troubles(died[0], at, "worker", "redis")
                    yield at - died[0], all(e.target == holder for e in others)

    def most_looks_at_once(self, records):
        """A slot is given up with its lease, so calls that a fault has held back do not count."""
        looks = [
            visit
            for record in records
            if record.story.abort_at is None
            for visit in record.visits
            if (visit.role, visit.tool) == ("call", "look") and visit.heard
            if not self._troubles(visit.at - 1, visit.until, visit.sender, "redis")
        ]
        return max(most_at_once([v for v in looks if v.tenant == name]) for name in TENANTS)

    def _cause(self, record, intent, event):
        if not event["error"].startswith(LOST_WORKER):
            return "a tool's error or silence"
        start, end = intent["at"] / 1000, event["at"] / 1000
        sent = [v for v in record.visits if v.key == intent["key"] and start - 1 < v.at < end]
        workers = [visit.sender for visit in sent] or ["worker"]
        kinds = {e.kind for e in self._troubles(start - self._lease, end, *workers, "redis")}
        if kinds == {"SIGTERM of worker"}:
            return "SIGTERM"
        return "a death, a pause or Redis" if kinds else "no fault"

    def _troubles(self, start, end, *targets):
        """A crash that is only waiting for its point is none; when it comes, it is a death."""
        episodes = self._timeline.between(start, end, *targets)
        return [e for e in episodes if not e.kind.endswith(HARMLESS) and "crash" not in e.kind]
