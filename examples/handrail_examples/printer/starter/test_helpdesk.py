"""Run these with `handrail test`. They need no servers and no model."""

from pathlib import Path

import pytest

from handrail.testing import Case, approve, calls, read_cases, run, says, silence

TICKET = "PRN-001 will not connect"
CHECK = calls("check_printer_status", printer_id="PRN-001")
RESTART = calls("restart_printer", printer_id="PRN-001")


def test_an_offline_printer_is_restarted_once_approved() -> None:
    task = run(
        "printer",
        TICKET,
        model=[CHECK, RESTART, says("It is back.")],
        real=["check_printer_status"],  # Only the tools that are named here really run.
        tools={"restart_printer": {"status": "online"}},  # The others get a stub.
        people=[approve()],
    )
    assert task.output == "It is back."
    assert task.writes == [("restart_printer", {"printer_id": "PRN-001"})]


def test_silence_is_not_consent() -> None:
    task = run("printer", TICKET, model=[RESTART], people=[silence()])
    assert task.status == "aborted"
    assert task.writes == []


@pytest.mark.parametrize("case", read_cases(Path(__file__).with_name("cases.yaml")), ids=str)
def test_case(case: Case) -> None:
    case.replay()
