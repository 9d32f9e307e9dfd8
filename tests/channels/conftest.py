"""Provides `start`, which connects a channel to a stand-in for its platform."""

import logging

import pytest

from support.chat import STAND_INS
from support.chat.host import ChannelHarness


@pytest.fixture
async def start(caplog):
    """Starts a channel by kind, and afterwards checks that no secret was logged.

    Every secret of a stand-in contains "secret-".
    """
    caplog.set_level(logging.DEBUG, "handrail")
    async with ChannelHarness() as harness:
        yield lambda kind, **settings: harness.start(STAND_INS[kind], **settings)
    assert not [r for r in caplog.get_records("call") if "secret-" in r.getMessage()]
