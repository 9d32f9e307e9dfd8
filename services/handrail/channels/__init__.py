"""Connects to chat services: turns requests into cards, and clicks into decisions.

A channel only translates, and never decides who may approve. Configuration imports this package, so
no adapter is loaded until `open_channel` needs it.
"""

from handrail.channels.interface import (
    Card,
    Channel,
    ChannelError,
    Click,
    Closing,
    Host,
    Receipt,
    SharedStore,
    TryLater,
    Undeliverable,
    open_channel,
)

__all__ = [
    "Card",
    "Channel",
    "ChannelError",
    "Click",
    "Closing",
    "Host",
    "Receipt",
    "SharedStore",
    "TryLater",
    "Undeliverable",
    "open_channel",
]
