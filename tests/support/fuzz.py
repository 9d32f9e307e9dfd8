"""Provides Hypothesis strategies and resource limits for the tests of bad input.

By default every run tries the same cases. `HANDRAIL_FUZZ=50` tries fifty times as many, at random.
"""

import copy
import os
import resource
import signal
from contextlib import contextmanager

import psutil
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

CASE_MULTIPLIER = int(os.environ.get("HANDRAIL_FUZZ", "1"))

texts = st.text(st.characters(codec="utf-8"), max_size=8)
edge_values = st.sampled_from([None, True, 0, -1, 2**70, 0.5, 1e308, "", "#", "{x}", [], {}, [[]]])
values = st.recursive(
    edge_values | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)


def cases(count):
    """Returns a decorator that makes Hypothesis try `count` examples, times HANDRAIL_FUZZ."""
    return settings(
        max_examples=count * CASE_MULTIPLIER,
        derandomize=CASE_MULTIPLIER == 1,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def made_of(*pieces, longest=14):
    """Returns a strategy for strings that mix these pieces with random text."""
    return st.lists(st.sampled_from(pieces) | texts, max_size=longest).map("".join)


@st.composite
def damaged(draw, document):
    """Draws a copy of a JSON document in which up to three parts are removed or replaced.

    A replacement is a random value, or another part of the same document.
    """
    root = [copy.deepcopy(document)]
    for _ in range(draw(st.integers(1, 3))):
        positions = list(_positions(root))
        parent, key = draw(st.sampled_from(positions[::-1]))
        if parent is not root and draw(st.integers(0, 3)) == 0:
            del parent[key]
        else:
            other = st.sampled_from(positions).map(lambda position: position[0][position[1]])
            parent[key] = copy.deepcopy(draw(edge_values | values | other))
    return root[0]


def _positions(node):
    """Yields the parent and the key or index of every value inside `node`."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _positions(node[key])


@contextmanager
def capped(megabytes=300, seconds=20):
    """Fails a block that uses too much additional memory or CPU time.

    The limit is on CPU time and not on elapsed time, so that a busy machine does not fail the test.
    """
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if used := getattr(psutil.Process().memory_info(), "data", None):  # Only Linux enforces it.
        resource.setrlimit(resource.RLIMIT_DATA, (used + (megabytes << 20), before[1]))
    handler = signal.signal(
        signal.SIGPROF, lambda *_: pytest.fail("the CPU time limit was exceeded")
    )
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, before)
