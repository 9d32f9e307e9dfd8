"""Where people are. Channels only translate: requests into cards, and clicks into decisions.

Configuration imports this package, so no adapter is loaded until `open_channel` needs it.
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
