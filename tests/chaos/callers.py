"""Plays the callers and operators, who follow each task to its end and record the replies."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from datetime import datetime

from chaos.ledger import SentIntervention
from chaos.project import TENANTS
from chaos.transports import RETRY_DELAY, AmqpTransport, HttpTransport
from handrail.api.responses import FINAL_STATUSES

APPROVE = {"intervention_type": "confirm", "decision": "approve"}
REJECT = {"intervention_type": "confirm", "decision": "reject"}
MODIFY = {"intervention_type": "modify", "new_params": {"amount": 7}}
ABORT = {"intervention_type": "abort"}

# The interventions for each reaction in `scenarios.REACTIONS`. The inner lists are sent one after
# another, and the messages within one list are sent concurrently.
MESSAGES = {
    "approve": [[APPROVE]],
    "reject": [[REJECT]],
    "override": [[{"intervention_type": "override"}]],
    "abort": [[ABORT], [APPROVE]],
    "modify": [[MODIFY], [APPROVE]],
    "modify and approve": [[MODIFY | {"decision": "approve"}]],
    "rewind": [[MODIFY | {"target_step": "book"}], [APPROVE]],
    "not an approver": [[APPROVE | {"approver_id": "bob"}], [REJECT]],
    "approve and reject at once": [[APPROVE, REJECT]],
}


class TaskLost(Exception):
    """The fleet has forgotten a task that it accepted, or has refused a valid one."""


class Callers:
    def __init__(self, fleet, ledger, namespace):
        self._records, ledger.on_entry = ledger.records, self._on_entry
        self.http, self.amqp = (
            HttpTransport(fleet),
            AmqpTransport(fleet.servers.rabbit, namespace, self._on_message),
        )
        self._inboxes = {}  # By scenario number, a queue of the views that came over AMQP.
        self._verdicts = defaultdict(asyncio.Event)
        self._time_to_abort = {}

    async def follow_to_end(self, record):
        """Submits a task, answers its requests, and records its results. May raise TaskLost."""
        scenario = record.scenario
        self._inboxes[scenario.number], self._time_to_abort[scenario.number] = (
            asyncio.Queue(),
            asyncio.Event(),
        )
        follow = self._over_amqp if scenario.amqp else self._over_http
        aborting = asyncio.create_task(self._abort_when_due(record))
        try:
            for _ in range(1 + scenario.sends_twice):
                async for view in follow(scenario):
                    if view["status"] in FINAL_STATUSES:
                        record.results.append(view)
                        break
                    for request in view["requests"]:
                        if not any(
                            sent.applied and sent.request == request
                            for sent in record.interventions
                        ):
                            await self._react(record, request)
            if self._time_to_abort[scenario.number].is_set():
                await aborting
        finally:
            aborting.cancel()
            del self._inboxes[scenario.number], self._time_to_abort[scenario.number]

    async def look_up(self, scenario, path=""):
        """Returns the body of a GET of the task, or of `path` below it. Returns None unless 200."""
        status, body = await self.http.ask(
            "intake", "GET", f"/{scenario.task_id}{path}", scenario.tenant
        )
        return body if status == 200 else None

    async def _over_http(self, scenario):
        """Submits the task over HTTP, and yields its views."""
        # Do not wait for the result here. A retry of a long POST would submit the task again,
        # and so hide the loss of an accepted task.
        status, view = await self.http.ask(
            "intake", "POST", "", scenario.tenant, body=scenario.message
        )
        if status != 202:
            raise TaskLost(f"it was refused with {status}: {view}")
        while view:
            yield view
            last, view = view, await self.look_up(scenario, "?wait=20")
            if view == last:
                await asyncio.sleep(RETRY_DELAY)
        raise TaskLost("it was accepted, and is now unknown")

    async def _over_amqp(self, scenario):
        """Submits the task over AMQP, and yields its views.

        This resends the task and looks it up over HTTP only after the broker has lost messages.
        """
        inbox, losses = self._inboxes[scenario.number], None
        while True:
            if losses != self.amqp.losses:
                again, losses = losses is not None, self.amqp.losses
                await self.amqp.send(
                    "tasks", scenario.tenant, scenario.message, str(scenario.number)
                )
                if again and (view := await self.look_up(scenario)):
                    yield view
            try:
                view = await asyncio.wait_for(inbox.get(), 2)
            except TimeoutError:
                continue
            if view["status"] == "rejected":
                raise TaskLost(f"it was refused: {view}")
            yield view

    async def _react(self, record, request):
        """Answers a request as the task's scenario says."""
        if request["kind"] == "approval" and request["tool"] == "wire":
            if record.scenario.reaction == "approve":  # This approval is late on purpose.
                await asyncio.sleep(deadline_of(request) + 0.5 - time.time())
                await self._intervene(record, APPROVE, request)
        elif request["kind"] == "approval":
            first = not any(
                sent.request and sent.request["kind"] == "approval" for sent in record.interventions
            )
            for together in MESSAGES[record.scenario.reaction if first else "approve"]:
                await asyncio.gather(*(self._intervene(record, m, request) for m in together))
        else:
            # The request is about an unknown outcome, so answer truthfully from the ledger.
            keys = [e.key for e in record.entries if e.effect and e.key in request["text"]]
            answer = {"decision": "happened", "result": {"receipt": keys[0]}} if keys else {}
            confirm = {"intervention_type": "confirm", "decision": "retry"}
            await self._intervene(record, confirm | answer, request)

    async def _abort_when_due(self, record):
        await self._time_to_abort[record.scenario.number].wait()
        await self._intervene(record, ABORT, None)

    async def _intervene(self, record, content, request):
        """Sends an intervention. With `sends_twice`, repeats it over the other transport."""
        scenario = record.scenario
        message = {
            "task_id": scenario.task_id,
            "tenant": scenario.tenant,
            "approver_id": "alice",
            "intervention_id": f"{scenario.number} {len(record.interventions)}",
            "request_id": request and request["request_id"],
        }
        record.interventions.append(
            sent := SentIntervention(message | content, request, time.time())
        )
        for amqp in (scenario.amqp, not scenario.amqp)[: 1 + scenario.sends_twice]:
            await (self._intervene_over_amqp if amqp else self._intervene_over_http)(scenario, sent)

    async def _intervene_over_http(self, scenario, sent):
        path, who = f"/{scenario.task_id}/interventions", sent.message["approver_id"]
        _, verdict = await self.http.ask(
            "intervention", "POST", path, scenario.tenant, who, sent.message
        )
        sent.verdicts.append({"applied": None} | verdict)

    async def _intervene_over_amqp(self, scenario, sent):
        name, losses = sent.message["intervention_id"], None
        answered = self._verdicts[name]
        while not answered.is_set():
            if losses != self.amqp.losses:
                losses = self.amqp.losses
                await self.amqp.send("interventions", scenario.tenant, sent.message, name)
            with suppress(TimeoutError):
                await asyncio.wait_for(answered.wait(), 2)

    def _on_entry(self, record):
        scenario = record.scenario
        if len(record.entries) == scenario.abort_at and scenario.number in self._time_to_abort:
            self._time_to_abort[scenario.number].set()

    def _on_message(self, correlation_id, body):
        """Routes an AMQP message, which is a verdict, a reply to a submission, or an event."""
        if "applied" in body:
            number, index = map(int, correlation_id.split())
            self._records[number].interventions[index].verdicts.append(body)
            self._verdicts.pop(correlation_id, asyncio.Event()).set()
            return
        # An event has no correlation id, so its number is derived from its task id and tenant.
        number = int(correlation_id or 2 * int(body["task_id"][1:]) + TENANTS.index(body["tenant"]))
        if number in self._inboxes:
            self._inboxes[number].put_nowait(body)
        elif body["status"] in FINAL_STATUSES:
            self._records[number].results.append(body)


def deadline_of(request):
    return datetime.fromisoformat(request["expires_at"]).timestamp()
