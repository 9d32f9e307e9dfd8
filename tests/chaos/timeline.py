"""What was done to the fleet, and when."""

import json
import time
from contextlib import contextmanager
from dataclasses import asdict, dataclass


@dataclass(slots=True)
class Episode:
    kind: str
    target: str  # A replica, or redis, broker, model or a tool.
    start: float
    end: float | None = None


class Timeline:
    def __init__(self, file):
        self.episodes, self._file = [], file

    @contextmanager
    def during(self, kind, target):
        self.episodes.append(episode := Episode(kind, target, time.time()))
        try:
            yield
        finally:
            episode.end = time.time()
            with self._file.open("a") as file:
                print(json.dumps(asdict(episode)), file=file)

    def between(self, start, end, *targets):
        """The episodes at that time whose targets begin with one of these."""
        return [
            episode
            for episode in self.episodes
            if episode.start <= end
            and (episode.end is None or episode.end >= start)
            and episode.target.startswith(targets)
        ]
