"""Consumes the interventions that arrive over AMQP."""

from handrail.api.messages import Intervention, Refusal
from handrail.api.responses import Verdict
from handrail.bus import AmqpMessage
from handrail.engine.context import AppContext
from handrail.engine.intervene import intervene
from handrail.service.amqp_consumer import AmqpConsumer
from handrail.store import retry_while_unavailable
from handrail.util.time import CLOCK_ERROR, Instant, to_instant


class InterventionConsumer(AmqpConsumer):
    def __init__(self, app: AppContext) -> None:
        super().__init__(app, "interventions")

    async def handle(self, amqp_message: AmqpMessage, received: Instant | None = None) -> Verdict:
        """Applies an intervention and returns its verdict. Raises Refusal if it is refused.

        For a dead letter that is being resent, `received` is the time of its first arrival.
        """
        app, received = self.app, received or self.app.now()
        caller, msg = app.access.read_amqp_message(Intervention, amqp_message)
        caller = app.access.speaking_for(caller, msg.approver_id)
        sent_after, sent_before = _sent_between(amqp_message, received)
        sender = app.access.sender(caller, "amqp", amqp_message.message_id, sent_before, sent_after)
        verdict = await retry_while_unavailable(lambda: intervene(app, caller.tenant, msg, sender))
        if verdict.reason:
            raise Refusal(verdict.reason, verdict.detail or "")
        return verdict

    def refusal_reply(self, amqp_message: AmqpMessage, refusal: Refusal) -> Verdict:
        return refusal.verdict()


def _sent_between(amqp_message: AmqpMessage, received: Instant) -> tuple[Instant | None, Instant]:
    """Returns the earliest and the latest time at which a message can have been sent.

    The earliest is None if the message has no usable timestamp.
    """
    stamped = to_instant(amqp_message.timestamp) if amqp_message.timestamp else 0
    # Some clients send zero for "no timestamp". A timestamp from a clock that runs ahead is useless
    # too, because it hides how long the message has waited.
    if not 0 < stamped <= received + CLOCK_ERROR:
        return None, received
    # An AMQP timestamp is in whole seconds, so the message may have been sent up to 999 ms later.
    return received - 999 if stamped > received else stamped, min(stamped + 999, received)
