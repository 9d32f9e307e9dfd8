"""Talks to RabbitMQ, which carries tasks, interventions, results and wakeups."""

from handrail.bus.connection import Broker, BrokerUnavailable
from handrail.bus.inbox import AmqpMessage, Inbox
from handrail.bus.publisher import Publisher, QueueRefused, RejectedCopy
from handrail.bus.wakeups import WakeupListener

__all__ = [
    "AmqpMessage",
    "Broker",
    "BrokerUnavailable",
    "Inbox",
    "Publisher",
    "QueueRefused",
    "RejectedCopy",
    "WakeupListener",
]
