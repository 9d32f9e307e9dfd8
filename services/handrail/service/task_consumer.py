"""Accepts the tasks that are submitted over AMQP."""

from handrail.api.messages import Refusal, TaskMessage, task_id_in
from handrail.api.responses import Error, RejectedTask
from handrail.api.views import view
from handrail.bus import AmqpMessage
from handrail.core.model import events as ev
from handrail.engine.context import AppContext
from handrail.engine.outgoing import result_message
from handrail.engine.submit.store import content_digest, submit_task, task_id_for
from handrail.engine.task_handle import TaskHandle
from handrail.service.amqp_consumer import AmqpConsumer
from handrail.store import retry_while_unavailable
from handrail.store.submissions import DedupWindow
from handrail.util.hashing import digest
from handrail.util.time import Millis

# How long a message without an id is remembered, in case the broker redelivers it.
REDELIVERY_WINDOW: Millis = 3_600_000


class TaskConsumer(AmqpConsumer):
    def __init__(self, app: AppContext) -> None:
        super().__init__(app, "tasks")

    async def handle(self, amqp_message: AmqpMessage) -> None:
        caller, msg = self.app.access.read_amqp_message(TaskMessage, amqp_message)
        task_id, queue = task_id_for(msg, amqp_message.message_id), amqp_message.reply_to
        reply_to = ev.ReplyAddress(queue, amqp_message.correlation_id) if queue else None
        dedup_window = None
        if not msg.task_id and not amqp_message.message_id:
            # The message has no id, so a redelivery can be recognised only by its content.
            name = digest(content_digest(msg), reply_to)
            dedup_window = DedupWindow(
                name, REDELIVERY_WINDOW, merge=bool(amqp_message.redelivered)
            )
        trace = amqp_message.headers.get("traceparent")
        # While Redis is down or short of memory, messages stay with the broker.
        submitted = await retry_while_unavailable(
            lambda: submit_task(
                self.app,
                caller.tenant,
                task_id,
                msg,
                reply_to=reply_to,
                dedup_window=dedup_window,
                traceparent=trace,
                exchange=self.app.broker.name("tasks"),
            )
        )
        if submitted.result == "merged" and dedup_window and dedup_window.merge:
            detail = f"it has no id and was redelivered, so it was taken for {submitted.ref}"
            await self.keep_dead_letter(amqp_message, Refusal("possible_duplicate", detail))
        if reply_to and submitted.result in ("repeated", "merged"):
            await retry_while_unavailable(lambda: self._add_reply_address(submitted.ref, reply_to))

    def refusal_reply(self, amqp_message: AmqpMessage, refusal: Refusal) -> RejectedTask:
        error = Error(reason=refusal.reason, detail=refusal.detail)
        return RejectedTask(task_id=task_id_in(amqp_message.body), status="rejected", error=error)

    async def _add_reply_address(self, ref: str, to: ev.ReplyAddress) -> None:
        """Makes an earlier task also send its result to `to`, the reply address of a duplicate."""
        task = await TaskHandle.read(self.app, ref)
        while True:
            state = task.state
            events = [] if to in state.reply_to else [ev.ReplyRequested(to, at=self.app.now())]
            if await task.commit(events, "stay"):
                break
        # This reply bypasses the outbox. There it would have the same id as an earlier reply to
        # this address, and could be deleted unsent when that one is marked as sent.
        if state.finished:
            await self.publish(result_message(state, view(state, state.finished.ending.status), to))
