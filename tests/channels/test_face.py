"""What a card and its buttons say."""

import pytest

from handrail.channels.card_content import render
from handrail.channels.wecom.common import APP_ROOM
from handrail.config.channels import ChannelSettings
from support.chat.host import refund


@pytest.mark.parametrize(
    ("kind", "label"), [("unknown_outcome", "It did not"), ("failure", "Retry")]
)
def test_retry_says_what_it_asserts_even_where_room_is_least(kind, label):
    card = refund(kind=kind, decisions=["happened", "retry"])
    assert render(card, ChannelSettings(kind="wecom"), APP_ROOM).buttons["retry"] == label


CHANGE = "bob changed cents from 500 to 9000000 and payee from ann to bob."


def test_a_text_of_ordinary_length_is_whole_even_where_room_is_least():
    text = f"{'The customer was charged twice. ' * 20}\n{CHANGE}"
    assert render(refund(text=text), ChannelSettings(kind="wecom"), APP_ROOM).text == text


@pytest.mark.parametrize("padding", ["x" * 50_000, "a line of the ticket\n" * 5000], ids=len)
def test_a_long_ticket_pushes_neither_a_change_nor_a_warning_off_the_card(padding):
    warning = "This task has already made exactly this call."
    card = refund(text=f"{CHANGE}\n{padding}\n{warning}")
    face = render(card, ChannelSettings(kind="wecom"), APP_ROOM)
    first, *_, last = face.text.splitlines()
    assert (first, last) == (CHANGE, warning)
    assert ("…" in face.text, len(face.text) <= APP_ROOM.text) == (True, True)
