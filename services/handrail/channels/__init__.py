"""Connects to chat services: turns requests into cards, and clicks into decisions.

A channel only translates, and never decides who may approve. The class for each chat service is
imported only when `open_channel` needs it, so that importing this package stays cheap.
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
