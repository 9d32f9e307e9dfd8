"""Posts a task's result to the webhook that it was submitted with."""

import logging

from handrail.api.views import view
from handrail.channels import ChannelError, TryLater, Undeliverable
from handrail.channels.signed import send_webhook
from handrail.engine.context import AppContext
from handrail.engine.task_handle import TaskHandle
from handrail.http_client import HttpClient
from handrail.telemetry.deliveries import RESULT_WEBHOOKS
from handrail.util.hashing import digest
from handrail.util.json import encode
from handrail.util.time import Millis

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 36
MAX_RETRY_DELAY: Millis = 3_600_000  # With this cap, all the attempts take about a day.


async def post_result(
    app: AppContext, http_client: HttpClient, task: TaskHandle, failures: int
) -> None:
    """Posts the result once. Raises TryLater if the attempt failed and another should follow."""
    accepted, finished = task.state.accepted, task.state.finished
    assert finished and accepted.webhook
    tenant = app.project.tenants.get(accepted.tenant)
    result = view(task.state, finished.ending.status).model_dump(mode="json")
    message = {"type": f"task.{result['status']}", "timestamp": result["finished_at"]}
    try:
        if not (tenant and tenant.webhooks):
            raise Undeliverable("the tenant no longer allows webhooks")
        message_id, body = digest(accepted.run_id, "webhook"), encode(message | {"data": result})
        await send_webhook(http_client, tenant.webhooks, accepted.webhook, message_id, body)
    except ChannelError as error:
        will_retry = isinstance(error, TryLater) and failures + 1 < MAX_ATTEMPTS
        outcome = "delayed" if will_retry else "undeliverable"
        RESULT_WEBHOOKS.labels(outcome).inc()
        extra = {"event": f"result_{outcome}", "task": task.ref}
        log.warning("a result webhook is %s: %s", outcome, error, extra=extra)
        if will_retry:
            raise
    else:
        RESULT_WEBHOOKS.labels("sent").inc()
