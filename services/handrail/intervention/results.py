"""Posts a task's result to the webhook that it was submitted with."""

import logging

from handrail.channels import ChannelError, TryLater, Undeliverable
from handrail.channels.signed import send_webhook
from handrail.core.values import Millis, digest, encode
from handrail.core.view import view
from handrail.runtime.commits import OpenTask
from handrail.runtime.node import Node
from handrail.telemetry.deliveries import RESULT_WEBHOOKS
from handrail.transport import Transport

log = logging.getLogger(__name__)

MOST_ATTEMPTS = 36
LONGEST_PAUSE: Millis = 3_600_000  # With the above, about a day in all.


async def post_result(node: Node, transport: Transport, task: OpenTask, failures: int) -> None:
    """Raises TryLater if it should be tried again."""
    accepted, finished = task.state.accepted, task.state.finished
    assert finished and accepted.webhook
    tenant = node.project.tenants.get(accepted.tenant)
    result = view(task.state, finished.ending.status).model_dump(mode="json")
    message = {"type": f"task.{result['status']}", "timestamp": result["finished_at"]}
    try:
        if not (tenant and tenant.webhooks):
            raise Undeliverable("the tenant no longer allows webhooks")
        message_id, body = digest(accepted.run_id, "webhook"), encode(message | {"data": result})
        await send_webhook(transport, tenant.webhooks, accepted.webhook, message_id, body)
    except ChannelError as error:
        again = isinstance(error, TryLater) and failures + 1 < MOST_ATTEMPTS
        outcome = "delayed" if again else "undeliverable"
        RESULT_WEBHOOKS.labels(outcome).inc()
        extra = {"event": f"result_{outcome}", "task": task.ref}
        log.warning("a result webhook is %s: %s", outcome, error, extra=extra)
        if again:
            raise
    else:
        RESULT_WEBHOOKS.labels("sent").inc()
