"""Tests the text of a card and of its buttons."""

import pytest

from handrail.channels.card_content import render
from handrail.channels.wecom.common import APP_LIMITS
from handrail.config.channels import ChannelSettings
from support.chat.host import refund


@pytest.mark.parametrize(
    ("kind", "label"), [("unknown_outcome", "It did not"), ("failure", "Retry")]
)
def test_the_retry_buttons_label_is_whole_within_the_tightest_limits(kind, label):
    card = refund(kind=kind, decisions=["happened", "retry"])
    assert render(card, ChannelSettings(kind="wecom"), APP_LIMITS).buttons["retry"] == label


CHANGE = "bob changed cents from 500 to 9000000 and payee from ann to bob."


def test_a_text_of_ordinary_length_is_whole_within_the_tightest_limits():
    text = f"{'The customer was charged twice. ' * 20}\n{CHANGE}"
    assert render(refund(text=text), ChannelSettings(kind="wecom"), APP_LIMITS).text == text


@pytest.mark.parametrize("padding", ["x" * 50_000, "a line of the ticket\n" * 5000], ids=len)
def test_a_long_ticket_pushes_neither_a_change_nor_a_warning_off_the_card(padding):
    warning = "This task has already made exactly this call."
    card = refund(text=f"{CHANGE}\n{padding}\n{warning}")
    content = render(card, ChannelSettings(kind="wecom"), APP_LIMITS)
    first, *_, last = content.text.splitlines()
    assert (first, last) == (CHANGE, warning)
    assert ("…" in content.text, len(content.text) <= APP_LIMITS.text) == (True, True)
