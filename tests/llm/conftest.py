"""Provides `runner`, which runs an agent against stand-in servers without a fleet."""

import pytest

from support.agent_runner import AgentRunner


@pytest.fixture
async def runner(world, tmp_path):
    async with AgentRunner(world, tmp_path) as ready:
        yield ready
