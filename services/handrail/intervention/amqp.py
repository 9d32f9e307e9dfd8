"""Interventions that come over AMQP."""

from handrail.bus import Delivery
from handrail.core.messages import Intervention, Refusal, Verdict
from handrail.core.values import Instant, to_instant
from handrail.runtime.entrance import Entrance
from handrail.runtime.node import Node
from handrail.runtime.steering import steer
from handrail.store import patiently


class InterventionEntrance(Entrance):
    def __init__(self, node: Node) -> None:
        super().__init__(node, "interventions")

    async def take(self, delivery: Delivery, received: Instant | None = None) -> Verdict:
        """`received` is when a message that is being resent first came."""
        node, received = self.node, received or self.node.now()
        msg = Intervention.read(delivery.body)
        caller = node.access.by_broker(msg.tenant, delivery.user_id, msg.approver_id)
        # AMQP counts whole seconds, and some clients send zero for no timestamp.
        stamped = (to_instant(delivery.timestamp) or None) if delivery.timestamp else None
        sent_by = min(stamped + 999, received) if stamped else received
        sent_after = received - 999 if stamped and stamped > received else stamped  # A fast clock.
        sender = node.access.sender(caller, "amqp", delivery.message_id, sent_by, sent_after)
        verdict = await patiently(lambda: steer(node, caller.tenant, msg, sender))
        if verdict.reason:
            raise Refusal(verdict.reason, verdict.detail or "")
        return verdict

    def phrase(self, delivery: Delivery, refusal: Refusal) -> Verdict:
        return refusal.verdict()
