"""Checks that the core's two tables, of events and of a call's moves, leave nothing out."""

from typing import get_args

from hypothesis import settings

from core.test_invariants import SETTINGS, Machine
from handrail.core.fold import TRANSITIONS
from handrail.core.model import events as ev
from handrail.core.model.phases import CALL_TRANSITIONS
from support.journals import LEGAL_MOVES, checked_moves

CLASSES = {value for value in vars(ev).values() if isinstance(value, type)}
EVENTS = {kind for kind in CLASSES if issubclass(kind, ev.Event)} - {ev.Event, ev.Act}


def test_every_event_can_be_decoded():
    assert set(get_args(ev.AnyEvent)) == EVENTS


def test_every_event_but_the_first_can_be_folded():
    assert set(TRANSITIONS) == EVENTS - {ev.TaskAccepted}


def test_every_event_has_a_docstring():
    assert [kind for kind in EVENTS if not kind.__doc__] == []


def test_each_move_is_listed_once_with_a_short_label():
    assert len(CALL_TRANSITIONS) == len(LEGAL_MOVES)
    assert [row for row in CALL_TRANSITIONS if not 2 <= len(row.label.split()) <= 4] == []


class OnlyListedMoves(Machine):
    """Runs tasks at random, and fails if a call makes a move that `CALL_TRANSITIONS` lacks."""

    def check_event(self, event):
        checked_moves(self.task, event)


TestOnlyListedMoves = OnlyListedMoves.TestCase
TestOnlyListedMoves.settings = settings(SETTINGS, max_examples=150)
