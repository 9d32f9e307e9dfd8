"""Works out what a commit must send: AMQP messages, and deliveries of cards and webhooks."""

from collections.abc import Sequence

from msgspec import Raw
from yarl import URL

from handrail.api.responses import TaskView
from handrail.core.model import events as ev
from handrail.core.model.state import TaskState
from handrail.store import OutboxMessage
from handrail.util.hashing import digest

# A commit that holds one of these events publishes the task's view.
PUBLISHED_EVENTS = (ev.TaskFinished, ev.RequestOpened, ev.RequestReminded)

CARD_QUEUE_PREFIX = "cards:"  # The name of a channel follows.
WEBHOOK_QUEUE_PREFIX = "results:"  # A tenant and a hash of the webhook's URL follow.
_EVENTS_THAT_CHANGE_NO_CARD = (ev.CardSent, ev.Intervened, ev.ReplyRequested)


def deliveries_for(before: TaskState, after: TaskState, events: Sequence[ev.AnyEvent]) -> list[str]:
    """Returns the delivery queues to which a commit of `events` adds the task."""
    queues: list[str] = []
    if (before.request_event or after.request_event) and any(
        type(event) not in _EVENTS_THAT_CHANGE_NO_CARD for event in events
    ):
        requests = (before.request, after.request)
        queues += {CARD_QUEUE_PREFIX + r.via for r in requests if r and r.via}
    if after.accepted.webhook and after.finished and not before.finished:
        queues.append(webhook_queue(after.accepted.tenant, after.accepted.webhook))
    return queues


def webhook_queue(tenant: str, webhook: str) -> str:
    """Returns the name of a webhook's delivery queue.

    Each receiving server has its own queues, so that a slow server delays no other. A path may
    contain a task's id, so the paths of one server are hashed into 16 queues instead of getting one
    each.
    """
    url = URL(webhook)
    return f"{WEBHOOK_QUEUE_PREFIX}{tenant}:{digest(url.host, url.port)[:8]}{digest(url.path)[0]}"


def messages_for(task: TaskState, view: TaskView, version: int) -> list[OutboxMessage]:
    """Returns the messages that publish a view to subscribers and, if final, to reply queues."""
    run_id, body = task.accepted.run_id, Raw(view.model_dump_json())
    topic = f"{view.tenant}.{view.agent}.{view.status}"
    replies = [result_message(task, view, address) for address in task.reply_to if view.final]
    return [*replies, OutboxMessage(digest(run_id, version), body, topic=topic)]


def result_message(task: TaskState, view: TaskView, to: ev.ReplyAddress) -> OutboxMessage:
    """Returns the message that sends a final view to one reply queue."""
    message_id, body = digest(task.accepted.run_id, to), Raw(view.model_dump_json())
    return OutboxMessage(message_id, body, queue=to.queue, correlation_id=to.correlation_id)


def message_ids(task: TaskState, version: int) -> list[str]:
    """Returns the id of every outbox message that a task can have stored up to `version`."""
    return [digest(task.accepted.run_id, name) for name in (*range(version), *task.reply_to)]
