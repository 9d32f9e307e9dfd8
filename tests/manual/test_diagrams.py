"""Checks the state diagrams in the manual against the code."""

import re
from pathlib import Path
from typing import get_args

from handrail.api.responses import FINAL_STATUSES, STATUSES
from handrail.core.model.phases import CALL_TRANSITIONS
from handrail.core.model.state import Phase

PAGE = (Path(__file__).parents[2] / "docs/concepts/states.md").read_text()
TASK_DIAGRAM, CALL_DIAGRAM = re.findall(r"^```mermaid\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def call_diagram():
    labels = {}
    for move in CALL_TRANSITIONS:
        if not move.rare:
            labels.setdefault(f"{move.source or '[*]'} --> {move.target}", []).append(move.label)
    arrows = (f"    {arrow}: {',<br>or '.join(texts)}\n" for arrow, texts in labels.items())
    return "stateDiagram-v2\n" + "".join(arrows)


def test_the_call_diagram_is_the_table_of_transitions():
    expected = call_diagram()
    assert expected == CALL_DIAGRAM, f"put this diagram in states.md:\n\n{expected}"


def test_the_task_diagram_reaches_every_status_and_leaves_no_final_one():
    sources, targets = zip(*re.findall(r"(\S+) --> (\w+)", TASK_DIAGRAM), strict=True)
    assert set(targets) == set(STATUSES)
    assert set(sources) == {"[*]", *STATUSES} - set(FINAL_STATUSES)


def test_the_tables_explain_every_status_and_every_phase():
    assert re.findall(r"^\| `(\w+)` \|", PAGE, re.MULTILINE) == [*STATUSES, *get_args(Phase)]
