"""Tests that every type of event has a description, which every layout can show safely."""

from typing import get_args

import msgspec
import pytest

from handrail.api.describe import describe, describe_journal
from handrail.cli.render.journal import Narrator
from handrail.cli.render.screen import Screen
from handrail.core.fold import replay
from handrail.core.model import events as ev
from handrail.core.model.flow import Next
from handrail.intervention.console.i18n import Translator
from handrail.testing import format_journal

TEXT = "{0.__class__} {tool} [red]\x1b[2J"  # This must never be interpreted.
CALL = "1.a/1/1"
ENDING = ev.Ending("failed", output=TEXT, error=ev.Problem("bad", TEXT))
REQUEST = ev.Request(
    id="r", kind="approval", decisions=("approve",), call=CALL, tool="pay", approvers=(TEXT, "b")
)
START = [
    ev.TaskAccepted(
        tenant="acme",
        task_id="t",
        agent="a",
        run_id="run",
        flow="hash",
        step="a",
        state={"input": TEXT},
        inputs=("input",),
        context=(ev.Fact(TEXT, TEXT),),
    ),
    ev.ModelReplied(turn="1.a/1", text=TEXT, calls=(ev.ModelCall("pay", {TEXT: TEXT}),)),
    ev.CallStarted(CALL, "pay", 1, key="0123456789"),
    ev.RequestOpened(REQUEST),
    ev.StepOverridden(TEXT, "b", Next(), TEXT),
    ev.Modified(by=TEXT, step="c", params={}),
]
REWIND = ev.Modified(by=TEXT, step="a", params={"input": TEXT}, visit=0)
# Each of these can follow START.
SEQUELS = [
    [ev.ReplyRequested(ev.ReplyAddress("queue"))],
    [ev.ModelFailed("1.a/2", TEXT)],
    [ev.Recalled((ev.Exchange(TEXT, TEXT),))],
    [ev.IntentFound("1.a/2", TEXT)],
    [ev.Condensed(briefed=1, summary=TEXT)],
    [ev.RepeatNoticed()],
    [ev.AgentStopped(ev.Problem("turns", TEXT))],
    [ev.CallPlanned("undo", "pay", role="undo", of=CALL), ev.CallSucceeded("undo", 1)],
    [ev.CallResolved(CALL, {TEXT: TEXT})],
    [ev.CallFailed(CALL, 1, TEXT)],
    [ev.CallUnknown(CALL, 1, TEXT), ev.CallReconciled(CALL, happened=True)],
    [ev.CallAssumed(CALL)],
    [ev.CallSimulated(CALL, "pay", {}, needs_approval=True)],
    [ev.CallReused(CALL, CALL)],
    [ev.CallAbandoned(CALL, "guard", TEXT)],
    [ev.CallOverridden(TEXT, CALL, TEXT)],
    [ev.RequestReminded("r"), ev.CardSent("r", TEXT, problem=TEXT), ev.RequestExpired("r", "wait")],
    *([ev.RequestDecided("r", decision, TEXT, TEXT, TEXT)] for decision in get_args(ev.Decision)),
    [ev.Intervened("i", "", TEXT, "http", {"intervention_type": TEXT}, False, "invalid", TEXT)],
    [REWIND, ev.Rewound()],
    [ev.SkipProposed(TEXT, "b"), ev.SkipLapsed("b", TEXT)],
    [ev.StepFinished("a", "b", {TEXT: TEXT}, {TEXT: TEXT}, TEXT)],
    [ev.Forked(TEXT, TEXT, visit=0)],
    [ev.Stopping(ENDING, undo=True), ev.TaskFinished(ENDING), ev.ForkMade(TEXT, TEXT)],
]


def test_the_samples_include_every_type_of_event():
    sampled = {type(event) for events in (START, *SEQUELS) for event in events}
    assert sampled == set(get_args(ev.AnyEvent))


@pytest.mark.parametrize("sequel", SEQUELS, ids=lambda events: type(events[-1]).__name__)
def test_each_event_is_described_and_its_text_stays_text(sequel, capsys):
    journal = [*START, *sequel]
    for description in describe_journal(journal):
        for part in (description, *description.details):
            assert part.tone
            assert "{" not in Translator("zh").render(part.title).replace(TEXT, "")

    narrator = Narrator(Screen())
    for event in journal:
        narrator.tell(msgspec.json.decode(msgspec.json.encode(event)))
    for printed in (capsys.readouterr().out, format_journal.tell(journal)):
        assert "{0.__class__} {tool} [red]" in printed
        assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "event",
    [
        ev.Recalled(()),
        ev.CallPlanned("rule", "route", role="rule"),
        ev.Intervened(
            "i", "", "a", "http", {"intervention_type": "confirm", "decision": "approve"}, True
        ),
    ],
)
def test_an_event_that_adds_nothing_is_not_shown(event):
    assert describe(event, replay([*START, event])) is None
