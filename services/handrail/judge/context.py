"""Holds an intervention with its sender and task, and the checks that several types share."""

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
    """Says who sent an intervention, with which rights, and how and when it was sent."""

    name: str
    standing: Standing
    channel: str  # How the message came, such as "http" or "amqp".
    sent_before: Instant  # The latest time at which the message can have been sent.
    # The earliest time at which it can have been sent. That is known only from an AMQP timestamp,
    # which is in whole seconds.
    sent_after: Instant | None = None
    groups: frozenset[str] = frozenset()
    message_id: str | None = None  # The AMQP `message_id`, or the HTTP `Idempotency-Key`.
    role: str | None = None
    key: str | None = None  # The name of the API key.
    may_read: bool = False  # The API key has the scope `read`.
    # The open request's id, if the message names no request and Handrail has recently shown this
    # one to the sender's API key. It helps to tell a new decision from a resend.
    shown_request_id: str | None = None

    @property
    def person(self) -> Person:
        return Person(self.name, self.standing, tuple(sorted(self.groups)))


class InterventionContext(Struct, frozen=True):
    """Holds everything that a verdict may depend on. Its `require_` methods raise Refusal."""

    flow: Flow
    task: TaskState
    msg: Intervention
    sender: Sender
    now: Instant
    environment: Environment
    # An equal message from this sender was applied to an earlier request.
    applied_before: bool = False

    @property
    def given_id(self) -> str | None:
        """Returns the id that the sender gave the message, in its body or in its headers."""
        return self.msg.intervention_id or self.sender.message_id

    def with_sender_rights(self, event: A) -> A:
        """Returns the event with the sender's current rights, which later decisions depend on."""
        return replace(event, standing=self.sender.standing, groups=self.sender.person.groups)

    def require_open_request(self) -> Request:
        """Returns the open request, provided that the message can be meant for it.

        Refuses a message that names another request, or that names none and may have been sent
        before this request opened. Also refuses if the request has expired.
        """
        task, sender = self.task, self.sender
        opened, named_id = task.request_event, self.msg.request_id
        if opened is None or (named_id and named_id != opened.request.id):
            if named_id in task.expired:
                raise Refusal("expired", f"request {named_id} has expired")
            if named_id:
                raise Refusal("no_open_request", f"request {named_id} is not open")
            raise Refusal("no_open_request", "the task has no open request")
        opened_after_sending = opened.at > sender.sent_before + CLOCK_ERROR
        previous_was_open = sender.sent_after and task.request_closed_at >= sender.sent_after
        if not named_id and (opened_after_sending or previous_was_open):
            raise _ambiguous("the open request may be newer than this message")
        request = opened.request
        if requests.has_expired(request, self.now):
            expired_at = to_datetime(request.expires_at or 0)
            raise Refusal("expired", f"the request expired at {expired_at:%FT%TZ}")
        return request

    def require_unambiguous(self, request: Request, decision: Decision) -> None:
        """Refuses a decision without `request_id` that could be meant for an earlier request."""
        sender = self.sender
        if self.msg.request_id:
            return
        earlier = [
            closed
            for closed in self.task.closed_requests
            if decision in closed.request.decisions
            and not _is_same_approval(closed.request, request)
        ]
        if not earlier:
            return
        has_fetched_request = sender.shown_request_id == request.id
        # An answer may repeat an earlier message, because two questions can have the same answer.
        # Any other repeated decision must carry an id, to show that it is not a resend.
        may_repeat = decision == "answer" or self.given_id
        if self.applied_before and not (has_fetched_request and may_repeat):
            raise _ambiguous("an identical message has settled an earlier request")
        # A sender who closed every earlier request knows that they are over, and so must mean this
        # one. That does not hold for an AMQP message without a timestamp, which may have been sent
        # before they closed.
        is_undated = sender.channel == "amqp" and sender.sent_after is None
        closed_them_all = all(closed.by == sender.name for closed in earlier)
        if not (has_fetched_request or (closed_them_all and not is_undated)):
            raise _ambiguous("this could be meant for an earlier request of the task")

    def require_no_result(self, action: str) -> None:
        """Refuses any `result` except an empty one, which some clients send in place of none."""
        if self.msg.result not in (None, "", {}, []):
            raise Refusal("invalid", f"result: {action} does not take a result")

    def require_valid_state(self, updates: JsonObject) -> None:
        """Refuses invalid updates now, because failing on them later would undo the whole task."""
        values = self.task.values
        problem = self.flow.state_schema.problem(updates)
        # The workflow's validators check the whole state, so their error can be blamed on the
        # updates only if the state was valid before.
        if updates and not problem and not self.environment.state_problem(self.flow, values):
            sources = dict.fromkeys(updates, "person")
            problem = self.environment.state_problem(self.flow, values.updated(updates, sources))
        if problem:
            raise Refusal("invalid", problem)

    def require_entitled(self, request: Request, decision: Decision) -> None:
        """Refuses a sender who may not make this decision on this request."""
        task = self.task
        if request.kind == "question":
            names = request.approvers or requests.DEFAULT_ANSWERERS
            if not self._may_answer(names):
                raise self.not_entitled(names)
            return
        call = task.calls[request.call] if request.call and request.kind != "failure" else None
        names = requests.approvers(self.flow, task, call) if call else ()
        needs_approval = call and call.role == "tool" and approvals.governing(self.flow, task, call)
        # Approvers may reject or escalate a task that they requested or submitted. They may let it
        # go ahead only if `may_approve` allows that.
        lets_call_proceed = needs_approval and decision not in ("reject", "escalate")
        is_entitled = rights.may_approve if lets_call_proceed else rights.is_listed
        if not is_entitled(self.sender.person, names, task.accepted):
            raise self.not_entitled(names)

    def not_entitled(self, names: tuple[str, ...]) -> Refusal:
        """Returns the refusal for a sender who may not decide. `names` lists those who may."""
        sender = self.sender
        if rights.is_listed(sender.person, names, self.task.accepted):
            why = f"this task is {sender.name}'s own, and its approvers do not include {REQUESTER}"
            return Refusal("not_entitled", f"{why}; someone else must decide")
        nameless = {"system": "a message with no approver_id", "submitter": "this key"}
        refused = nameless.get(sender.standing, sender.name)
        entitled = ", ".join(names) or "an operator"
        return Refusal("not_entitled", f"this is for {entitled} to decide, not for {refused}")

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
        can_see_task = sender.may_read and sender.role in (None, accepted.role)
        return sender.standing == "system" or (sender.standing == "submitter" and can_see_task)


def _ambiguous(reason: str) -> Refusal:
    return Refusal("ambiguous_request", f"{reason}; name the one that you mean with request_id")


def _is_same_approval(first: Request, second: Request) -> bool:
    """Returns True if both requests ask to approve the same call, as after an escalation."""
    same_call = (first.call, first.arguments) == (second.call, second.arguments)
    return first.kind == second.kind == "approval" and same_call
