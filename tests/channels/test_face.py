"""What a card's buttons say."""

import pytest

from handrail.channels.face import render
from handrail.channels.settings import Settings
from handrail.channels.wecom.common import APP_ROOM
from support.chat.host import refund


@pytest.mark.parametrize(
    ("kind", "label"), [("unknown_outcome", "It did not"), ("failure", "Retry")]
)
def test_retry_says_what_it_asserts_even_where_room_is_least(kind, label):
    card = refund(kind=kind, decisions=["happened", "retry"])
    assert render(card, Settings(kind="wecom"), APP_ROOM).buttons["retry"] == label
