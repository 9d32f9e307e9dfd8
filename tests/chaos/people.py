"""The callers and operators, who see each task through and note what they are told."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from datetime import datetime

from chaos.doors import PAUSE, Amqp, Http
from chaos.ledger import Say
from chaos.stories import TENANTS
from handrail.api.responses import FINAL_STATUSES

APPROVE = {"intervention_type": "confirm", "decision": "approve"}
REJECT = {"intervention_type": "confirm", "decision": "reject"}
MODIFY = {"intervention_type": "modify", "new_params": {"amount": 7}}
ABORT = {"intervention_type": "abort"}

# Messages in one list are sent together, and the lists in turn.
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


class Lost(Exception):
    """The fleet does not know a task that it had accepted, or has refused a good one."""


class People:
    def __init__(self, stack, ledger, namespace):
        self._records, ledger.on_visit = ledger.records, self._on_visit
        self.http, self.amqp = Http(stack), Amqp(stack.servers.rabbit, namespace, self._on_message)
        self._mail = {}  # By story, the views that came over AMQP.
        self._verdicts = defaultdict(asyncio.Event)
        self._time_to_abort = {}

    async def see_through(self, record):
        """Raises Lost."""
        story = record.story
        self._mail[story.number], self._time_to_abort[story.number] = (
            asyncio.Queue(),
            asyncio.Event(),
        )
        follow = self._over_amqp if story.amqp else self._over_http
        aborting = asyncio.create_task(self._abort_in_time(record))
        try:
            for _ in range(1 + story.resends):
                async for view in follow(story):
                    if view["status"] in FINAL_STATUSES:
                        record.results.append(view)
                        break
                    for request in view["requests"]:
                        if not any(say.applied and say.request == request for say in record.says):
                            await self._react(record, request)
            if self._time_to_abort[story.number].is_set():
                await aborting
        finally:
            aborting.cancel()
            del self._mail[story.number], self._time_to_abort[story.number]

    async def look_up(self, story, path=""):
        status, body = await self.http.ask("intake", "GET", f"/{story.task_id}{path}", story.tenant)
        return body if status == 200 else None

    async def _over_http(self, story):
        # With no wait, so that the task is known to be accepted and is not sent again.
        status, view = await self.http.ask("intake", "POST", "", story.tenant, body=story.message)
        if status != 202:
            raise Lost(f"it was refused with {status}: {view}")
        while view:
            yield view
            last, view = view, await self.look_up(story, "?wait=20")
            if view == last:
                await asyncio.sleep(PAUSE)
        raise Lost("it was accepted, and is now unknown")

    async def _over_amqp(self, story):
        """Asks nothing over HTTP, and sends nothing twice, unless the broker has lost messages."""
        mail, losses = self._mail[story.number], None
        while True:
            if losses != self.amqp.losses:
                again, losses = losses is not None, self.amqp.losses
                await self.amqp.send("tasks", story.tenant, story.message, str(story.number))
                if again and (view := await self.look_up(story)):
                    yield view
            try:
                view = await asyncio.wait_for(mail.get(), 2)
            except TimeoutError:
                continue
            if view["status"] == "rejected":
                raise Lost(f"it was refused: {view}")
            yield view

    async def _react(self, record, request):
        if request["kind"] == "approval" and request["tool"] == "wire":
            if record.story.reaction == "approve":
                await asyncio.sleep(deadline_of(request) + 0.5 - time.time())
                await self._say(record, APPROVE, request)
        elif request["kind"] == "approval":
            first = not any(
                say.request and say.request["kind"] == "approval" for say in record.says
            )
            for together in MESSAGES[record.story.reaction if first else "approve"]:
                await asyncio.gather(*(self._say(record, m, request) for m in together))
        else:
            keys = [v.key for v in record.visits if v.effect and v.key in request["text"]]
            answer = {"decision": "happened", "result": {"receipt": keys[0]}} if keys else {}
            confirm = {"intervention_type": "confirm", "decision": "retry"}
            await self._say(record, confirm | answer, request)

    async def _abort_in_time(self, record):
        await self._time_to_abort[record.story.number].wait()
        await self._say(record, ABORT, None)

    async def _say(self, record, content, request):
        story = record.story
        message = {
            "task_id": story.task_id,
            "tenant": story.tenant,
            "approver_id": "alice",
            "intervention_id": f"{story.number} {len(record.says)}",
            "request_id": request and request["request_id"],
        }
        record.says.append(say := Say(message | content, request, time.time()))
        for amqp in (story.amqp, not story.amqp)[: 1 + story.resends]:
            await (self._say_over_amqp if amqp else self._say_over_http)(story, say)

    async def _say_over_http(self, story, say):
        path, who = f"/{story.task_id}/interventions", say.message["approver_id"]
        _, verdict = await self.http.ask(
            "intervention", "POST", path, story.tenant, who, say.message
        )
        say.verdicts.append({"applied": None} | verdict)

    async def _say_over_amqp(self, story, say):
        name, losses = say.message["intervention_id"], None
        answered = self._verdicts[name]
        while not answered.is_set():
            if losses != self.amqp.losses:
                losses = self.amqp.losses
                await self.amqp.send("interventions", story.tenant, say.message, name)
            with suppress(TimeoutError):
                await asyncio.wait_for(answered.wait(), 2)

    def _on_visit(self, record):
        story = record.story
        if len(record.visits) == story.abort_at and story.number in self._time_to_abort:
            self._time_to_abort[story.number].set()

    def _on_message(self, correlation_id, body):
        if "applied" in body:
            number, index = map(int, correlation_id.split())
            self._records[number].says[index].verdicts.append(body)
            self._verdicts.pop(correlation_id, asyncio.Event()).set()
            return
        number = int(correlation_id or 2 * int(body["task_id"][1:]) + TENANTS.index(body["tenant"]))
        if number in self._mail:
            self._mail[number].put_nowait(body)
        elif body["status"] in FINAL_STATUSES:
            self._records[number].results.append(body)


def deadline_of(request):
    return datetime.fromisoformat(request["expires_at"]).timestamp()
