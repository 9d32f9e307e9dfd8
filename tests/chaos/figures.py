"""What a run measures, beside its verdict."""

import math
from collections import Counter, defaultdict

from chaos.judge import most_at_once
from chaos.stories import TENANTS

LOST_WORKER = "its worker was lost"
AFTERMATH = 5  # Seconds for which a fault may still delay others: a restart, a breaker's pause.


class Figures:
    def __init__(self, timeline, lease):
        self._timeline, self._lease = timeline, lease
        self.endings, self.unknown = Counter(), Counter()
        self.handovers, self.calm_handovers = [], []
        self.memory = defaultdict(list)
        self._orphaned = defaultdict(list)

    def note_death(self, records, replica, at):
        """A worker's tasks are those whose last request came from it, and is still open."""
        for record in records:
            if record.visits and record.visits[-1].sender == replica:
                visit = record.visits[-1]
                if not visit.heard and (visit.until or at) > at - 0.1:
                    self._orphaned[record.story.number].append((replica, at))

    def note_end(self, record, journal):
        self.endings[record.results[0]["status"]] += 1
        for replica, at in self._orphaned.pop(record.story.number, ()):
            self._note_handover(record, journal, replica, at)
        intents = {(e["call"], e["attempt"]): e for e in journal if e["type"] == "call_started"}
        for event in (event for event in journal if event["type"] == "call_unknown"):
            intent = intents[event["call"], event["attempt"]]
            self.unknown[self._cause(record, intent, event)] += 1

    def most_looks_at_once(self, records):
        """A slot is given up with its lease, so calls that a fault has held back do not count."""
        looks = [
            visit
            for record in records
            if record.story.abort_at is None
            for visit in record.visits
            if (visit.role, visit.tool) == ("call", "look") and visit.heard
            if not self._timeline.between(visit.at - 1, visit.until, visit.sender, "redis")
        ]
        return max(most_at_once([v for v in looks if v.tenant == name]) for name in TENANTS)

    def _note_handover(self, record, journal, replica, at):
        signs = [visit.at for visit in record.visits] + [event["at"] / 1000 for event in journal]
        went_on = min((sign for sign in signs if sign > at), default=math.inf)
        if went_on == math.inf or any(at - 1 < say.at < went_on for say in record.says):
            return
        self.handovers.append(went_on - at)
        others = self._timeline.between(
            at - AFTERMATH, went_on, "worker", "redis", "outside", "task"
        )
        if all(episode.target == replica for episode in others):
            self.calm_handovers.append(went_on - at)

    def _cause(self, record, intent, event):
        if not event["error"].startswith(LOST_WORKER):
            return "the tool"
        start, end = intent["at"] / 1000, event["at"] / 1000
        senders = [
            v.sender for v in record.visits if v.key == intent["key"] and start - 1 < v.at < end
        ]
        episodes = self._timeline.between(
            start - self._lease, end, *senders or ["worker"], "redis", "task"
        )
        kinds = {episode.kind for episode in episodes} - {"skewed clock", "flushed scripts"}
        if not kinds:
            return "no fault"
        return "SIGTERM" if kinds == {"SIGTERM of worker"} else "a crash, a pause or Redis"
