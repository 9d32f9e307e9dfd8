"""Provides `desk`, which runs an agent against stand-in servers without a fleet."""

import pytest

from support.desk import Desk


@pytest.fixture
async def desk(world, tmp_path):
    async with Desk(world, tmp_path) as ready:
        yield ready
