"""Measures the CPU and memory that processes use."""

import time
from contextlib import suppress

import psutil


def cpu_seconds(pid):
    """Returns the CPU time of a process and all its children, including those that have ended."""
    root, total = psutil.Process(pid), 0.0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def format_cpu(milliseconds):
    """Formats CPU milliseconds by process, leaving out idle processes."""
    return ", ".join(f"{name} {ms:.2f}" for name, ms in milliseconds.items() if ms >= 0.005)


def megabytes(pid):
    return psutil.Process(pid).memory_info().rss / 1e6


class Usage:
    """Measures a `with` block: `seconds` on the clock, and CPU seconds in `by_process`.

    `pids` maps names to process ids. With `with_caller`, this process counts too, as `caller`.
    """

    def __init__(self, pids, with_caller=False):
        self._pids, self._with_caller = pids, with_caller

    def __enter__(self):
        self._before = self._read()
        self._own, self._began = time.process_time(), time.perf_counter()
        return self

    def __exit__(self, failure, *_):
        self.seconds, own = time.perf_counter() - self._began, time.process_time() - self._own
        if not failure:
            used = {name: now - self._before[name] for name, now in self._read().items()}
            self.by_process = {"caller": own} | used if self._with_caller else used

    @property
    def cpu(self):
        return sum(self.by_process.values())

    def per(self, count):
        """Returns each process's CPU milliseconds, divided by `count`."""
        return {name: 1000 * used / count for name, used in self.by_process.items()}

    def _read(self):
        return {name: cpu_seconds(pid) for name, pid in self._pids.items()}
