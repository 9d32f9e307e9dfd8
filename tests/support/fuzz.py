"""What the tests of bad input share. `HANDRAIL_FUZZ=50` runs fifty times the cases, unseeded."""

import copy
import os
import resource
import signal
from contextlib import contextmanager

import psutil
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

EFFORT = int(os.environ.get("HANDRAIL_FUZZ", "1"))

texts = st.text(st.characters(codec="utf-8"), max_size=8)
oddities = st.sampled_from([None, True, 0, -1, 2**70, 0.5, 1e308, "", "#", "{x}", [], {}, [[]]])
values = st.recursive(
    oddities | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)


def cases(count):
    return settings(
        max_examples=count * EFFORT,
        derandomize=EFFORT == 1,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def made_of(*pieces, longest=14):
    return st.lists(st.sampled_from(pieces) | texts, max_size=longest).map("".join)


@st.composite
def damaged(draw, document):
    """A JSON document with up to three parts removed, replaced, or copied from elsewhere in it."""
    root = [copy.deepcopy(document)]
    for _ in range(draw(st.integers(1, 3))):
        places = list(_places(root))
        holder, key = draw(st.sampled_from(places[::-1]))
        if holder is not root and draw(st.integers(0, 3)) == 0:
            del holder[key]
        else:
            other = st.sampled_from(places).map(lambda place: place[0][place[1]])
            holder[key] = copy.deepcopy(draw(oddities | values | other))
    return root[0]


def _places(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])


@contextmanager
def capped(megabytes=300, seconds=20):
    """Caps this process's further memory and its processor time, which no load lengthens."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if used := getattr(psutil.Process().memory_info(), "data", None):  # Only Linux enforces it.
        resource.setrlimit(resource.RLIMIT_DATA, (used + (megabytes << 20), before[1]))
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("it ran past its cap"))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, before)
