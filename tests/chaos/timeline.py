"""Records when each fault began and ended, in memory and in a file."""

import json
import time
from contextlib import contextmanager
from dataclasses import asdict, dataclass


@dataclass(slots=True)
class FaultPeriod:
    kind: str
    target: str  # A replica's name, or "redis", "broker", "outside" or "task".
    start: float
    end: float | None = None


class Timeline:
    def __init__(self, file):
        self.periods, self._file = [], file

    @contextmanager
    def during(self, kind, target):
        self.periods.append(period := FaultPeriod(kind, target, time.time()))
        try:
            yield
        finally:
            period.end = time.time()
            with self._file.open("a") as file:
                print(json.dumps(asdict(period)), file=file)

    def between(self, start, end, *targets):
        """Returns the periods that overlap this time, for targets with one of these prefixes."""
        return [
            period
            for period in self.periods
            if period.start <= end
            and (period.end is None or period.end >= start)
            and period.target.startswith(targets)
        ]
