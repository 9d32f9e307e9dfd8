"""Tests that sensitive values are masked in what a task's tools log."""

import io
import logging

import pytest

from handrail.telemetry.logs import JsonFormatter, PlainFormatter
from support.world import calls, says

TOOL = """
    import logging
    import handrail
    import pydantic

    @handrail.tool(level="read", sensitive=["card", "ssn"], retries=0)
    def look(card: str) -> str:
        logging.getLogger("shop").warning("looking up %s", card, extra={"ssn": "078" + "051120"})
        try:
            pydantic.create_model("Customer", ssn=(int, ...))(ssn="219-09" + "-9999")
        except ValueError as error:
            raise ValueError(f"no such card {card}") from error
"""


@pytest.mark.parametrize("formatter", [JsonFormatter, PlainFormatter])
async def test_a_tools_lines_and_traceback_are_masked(rig, world, formatter, monkeypatch):
    handler = logging.StreamHandler(output := io.StringIO())
    handler.setFormatter(formatter())
    monkeypatch.setattr(logging.root, "handlers", [handler])
    world.script(calls("look", card="4111111111111111"), says("Done."))
    await rig.start(python=TOOL, agent={"tools": ["look"]})
    await rig.submit()

    logged = output.getvalue()
    assert ("looking up ****1111" in logged, "no such card ****1111" in logged) == (True, True)
    assert ("41111" in logged, "078051120" in logged) == (False, False)
    assert ("input_value='****'" in logged, "219-09-9999" in logged) == (True, False)
