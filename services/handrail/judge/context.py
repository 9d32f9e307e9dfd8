"""An intervention in its setting: who sent it and when, and which request it speaks to."""

from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from handrail.api.messages import Intervention, Refusal
from handrail.core import requests
from handrail.core.approvals import policy as approvals
from handrail.core.approvals import rights
from handrail.core.calls.environment import Environment
from handrail.core.model.events import Act, Decision, Person, Request, Standing
from handrail.core.model.flow import ANY_OPERATOR, REQUESTER, SUBMITTER, Flow
from handrail.core.model.state import TaskState
from handrail.util.json import JsonObject
from handrail.util.time import CLOCK_ERROR, Instant, to_datetime

A = TypeVar("A", bound=Act)


class Sender(Struct, frozen=True, kw_only=True):
    name: str
    standing: Standing
    channel: str
    sent_by: Instant  # The latest moment at which the message can have been sent.
    sent_after: Instant | None = None  # The earliest, where a timestamp in seconds says so.
    groups: frozenset[str] = frozenset()
    message_id: str | None = None
    role: str | None = None
    key: str | None = None  # The name of the API key.
    may_read: bool = False
    was_shown: str | None = None  # The id of the open request, if the key has fetched it.

    @property
    def person(self) -> Person:
        return Person(self.name, self.standing, tuple(sorted(self.groups)))


class InterventionContext(Struct, frozen=True):
    flow: Flow
    task: TaskState
    msg: Intervention
    sender: Sender
    now: Instant
    environment: Environment
    said_before: bool = False  # The same words from the same sender settled an earlier request.

    def signed(self, act: A) -> A:
        """Return the event with the sender's rights on it."""
        return replace(act, standing=self.sender.standing, groups=self.sender.person.groups)

    def request(self) -> Request:
        """Return the open request, unless the message names another or is older than it."""
        asking, named, sender = self.task.asking, self.msg.request_id, self.sender
        if asking is None or (named and named != asking.request.id):
            if named in self.task.expired:
                raise Refusal("expired", f"request {named} has expired")
            which = f"request {named} is not open" if named else "the task has no open request"
            raise Refusal("no_open_request", which)
        overlapped = sender.sent_after and self.task.request_closed_at >= sender.sent_after
        if not named and (asking.at > sender.sent_by + CLOCK_ERROR or overlapped):
            raise _ambiguous("the open request may be newer than this message")
        if requests.has_expired(request := asking.request, self.now):
            when = to_datetime(request.expires_at or 0)
            raise Refusal("expired", f"the request expired at {when:%FT%TZ}")
        return request

    def require_unmistakable(self, request: Request, decision: Decision) -> None:
        """Refuse a decision that names no request, if it could be meant for an earlier one."""
        sender, msg = self.sender, self.msg
        earlier = [
            closed
            for closed in (() if msg.request_id else self.task.closed_requests)
            if decision in closed.request.decisions and not _asks_the_same(closed.request, request)
        ]
        if not earlier:
            return
        has_seen_it = sender.was_shown == request.id
        # Two questions may well get the same answer, but an approval must have an id of its own.
        is_distinct = decision == "answer" or msg.intervention_id or sender.message_id
        if self.said_before and not (has_seen_it and is_distinct):
            raise _ambiguous("the same words have settled an earlier request")
        is_undated = sender.channel == "amqp" and sender.sent_after is None
        knows_all = not is_undated and all(closed.by == sender.name for closed in earlier)
        if not (has_seen_it or knows_all):
            raise _ambiguous("this could be meant for an earlier request of the task")

    def require_no_result(self, what: str) -> None:
        """Some clients send an empty value for one that is absent."""
        if self.msg.result not in (None, "", {}, []):
            raise Refusal("invalid", f"result: {what} takes none, so it would be ignored")

    def require_valid_state(self, updates: JsonObject) -> None:
        """Check a person's values now, because a later failure would undo the whole task."""
        fault, state = self.flow.state_schema.fault(updates), self.task.values
        if updates and not fault and not self.environment.state_fault(self.flow, state):
            sources = dict.fromkeys(updates, "person")
            fault = self.environment.state_fault(self.flow, state.updated(updates, sources))
        if fault:
            raise Refusal("invalid", fault)

    def require_entitled(self, request: Request, decision: Decision) -> None:
        person, task = self.sender.person, self.task
        if request.kind == "question":
            names = request.approvers or requests.DEFAULT_ANSWERERS
            if not self._may_answer(names):
                raise self.not_entitled(names)
            return
        call = task.calls[request.call] if request.call and request.kind != "failure" else None
        names = requests.approvers(self.flow, task, call) if call else ()
        is_gated = call and call.role == "tool" and approvals.governing(self.flow, task, call)
        lets_it_go_on = is_gated and decision not in ("reject", "escalate")
        may = rights.may_approve if lets_it_go_on else rights.is_listed
        if not may(person, names, task.accepted):
            raise self.not_entitled(names)

    def not_entitled(self, names: tuple[str, ...]) -> Refusal:
        sender = self.sender
        if rights.is_listed(sender.person, names, self.task.accepted):
            why = f"this task is {sender.name}'s own, and its approvers do not include {REQUESTER}"
            return Refusal("not_entitled", f"{why}; someone else must decide")
        you = {"system": "a message with no approver_id", "submitter": "this key"}
        who = ", ".join(names) or "an operator"
        detail = f"this is for {who} to decide, not for {you.get(sender.standing, sender.name)}"
        return Refusal("not_entitled", detail)

    def _may_answer(self, names: tuple[str, ...]) -> bool:
        sender = self.sender
        if ANY_OPERATOR in names and sender.standing in ("operator", "system"):
            return True
        if SUBMITTER in names and self._is_submitter():
            return True
        return rights.is_listed(sender.person, names, self.task.accepted)

    def _is_submitter(self) -> bool:
        sender, accepted = self.sender, self.task.accepted
        if accepted.submitted_by:
            return sender.standing == "operator" and sender.name == accepted.submitted_by
        if accepted.submitted_with:
            return sender.key == accepted.submitted_with
        # The task came over AMQP, so any of the tenant's systems that can see it may have sent it.
        sees_it = sender.may_read and sender.role in (None, accepted.role)
        return sender.standing == "system" or (sender.standing == "submitter" and sees_it)


def _ambiguous(why: str) -> Refusal:
    return Refusal("ambiguous_request", f"{why}; name the one that you mean with request_id")


def _asks_the_same(one: Request, other: Request) -> bool:
    """An escalation puts the same call to other people."""
    same_call = (one.call, one.arguments) == (other.call, other.arguments)
    return one.kind == other.kind == "approval" and same_call
