"""An intervention in its setting: who sent it and when, and which request it speaks to."""

from typing import Literal, TypeAlias

from msgspec import Struct

from handrail.core import requests
from handrail.core.events import Request
from handrail.core.flow import REQUESTER, Flow
from handrail.core.messages import Intervention, Refusal
from handrail.core.state import TaskState
from handrail.core.values import CLOCK_ERROR, Instant, to_datetime

Standing: TypeAlias = Literal[
    "submitter",  # Holds a key that submits and reads.
    "outsider",  # Named by a trusted system, but not an operator; may be a task's requester.
    "system",  # May publish interventions, and names nobody.
    "operator",
    "developer",  # Holds the key of `handrail dev`, and stands in for any approver.
]


class Sender(Struct, frozen=True):
    name: str
    standing: Standing
    channel: str
    sent_by: Instant  # The latest moment at which the message can have been sent.
    sent_after: Instant | None = None  # The earliest, where a timestamp in seconds says so.
    groups: frozenset[str] = frozenset()
    message_id: str | None = None
    role: str | None = None


class Case(Struct, frozen=True):
    flow: Flow
    task: TaskState
    msg: Intervention
    sender: Sender
    now: Instant
    may_be_a_copy: bool = False  # Of a message that settled an earlier request.

    def request(self) -> Request:
        """The open request, if the sender can have meant no other."""
        asking, named, sender = self.task.asking, self.msg.request_id, self.sender
        if asking is None or (named and named != asking.request.id):
            if named in self.task.expired:
                raise Refusal("expired", f"request {named} has expired")
            which = f"request {named} is not open" if named else "the task has no open request"
            raise Refusal("no_open_request", which)
        overlapped = sender.sent_after and self.task.request_closed_at >= sender.sent_after
        if not named and (asking.at > sender.sent_by + CLOCK_ERROR or overlapped):
            detail = "the open request may be newer than this message; name it with request_id"
            raise Refusal("ambiguous_request", detail)
        if not named and self.may_be_a_copy:
            detail = "the same words have just settled an earlier request; give request_id"
            raise Refusal("ambiguous_request", detail)
        if requests.has_expired(request := asking.request, self.now):
            when = to_datetime(request.expires_at or 0)
            raise Refusal("expired", f"the request expired at {when:%FT%TZ}")
        return request

    def require_no_result(self, what: str) -> None:
        """Some clients send an empty value for one that is absent."""
        if self.msg.result not in (None, "", {}, []):
            raise Refusal("invalid", f"result: {what} takes none, so it would be ignored")

    def require_entitled(self, request: Request) -> None:
        sender = self.sender
        names: tuple[str, ...] = ()
        if request.call and request.kind in ("approval", "unknown_outcome"):
            names = requests.approvers(self.flow, self.task, self.task.calls[request.call])
        is_requester = sender.standing != "system" and sender.name == self.task.accepted.requester
        if request.kind == "question":
            # A key with a role speaks only for the tasks that were submitted under it.
            in_role = sender.standing != "submitter" or sender.role in (
                None,
                self.task.accepted.role,
            )
            entitled = in_role and (sender.standing != "outsider" or is_requester)
        elif sender.standing == "developer" or (REQUESTER in names and is_requester):
            entitled = True
        else:
            listed = not names or bool({sender.name, *sender.groups} & set(names) - {REQUESTER})
            entitled = sender.standing == "operator" and listed
        if not entitled:
            who = ", ".join(names) or "an operator"
            you = "a message with no approver_id" if sender.standing == "system" else sender.name
            raise Refusal("not_entitled", f"this is for {who} to decide, not for {you}")
