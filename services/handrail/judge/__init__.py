"""Decides whether an intervention is applied or refused, and which events record it.

`judge` does no I/O: its caller commits the events. `ruling` makes the checks that all messages
share, and uses `resends` to recognise a message that was sent before. It then passes the message to
the module named after the message's type: `confirm`, `modify`, `override` or `abort`.
"""

from handrail.judge.context import Sender
from handrail.judge.ruling import Ruling, judge

__all__ = ["Ruling", "Sender", "judge"]
