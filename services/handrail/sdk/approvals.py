"""Defines approvals, which say who must consent to a write."""

from collections.abc import Mapping, Sequence
from dataclasses import field, fields

from pydantic import PositiveInt

from handrail.core.model import flow
from handrail.core.model.events import Decision
from handrail.sdk.fields import Duration, definition, millis


@definition
class Approval:
    """Says who must approve a write, and what happens if nobody does in time."""

    approvers: Sequence[str] = ()
    """Operators, groups, or `requester`. By default any operator."""
    required: PositiveInt = 1
    """The number of different people who must approve."""
    escalate_to: Sequence[str | Sequence[str]] = ()
    """Who gets the request when it is escalated: a list of names, or one such list per tier."""
    expires_in: Duration = "5m"
    remind_before: Duration | None = None
    on_expiry: flow.OnExpiry = "abort"
    on_reject: str | None = None
    """The workflow step that a rejection leads to. By default the workflow aborts."""
    unless: str | None = None
    """A boolean state field. If a rule has set it to True, the approval is waived."""
    card: str | None = None
    """The text that the approver sees.

    `{field}` inserts an argument or a state field, and `{why[step]}` the `why` that a step gave.
    """
    via: str | None = None
    """The channel that brings the card to the approvers."""
    buttons: Mapping[Decision, str] = field(default_factory=dict)
    """A custom label for each decision's button."""

    def __post_init__(self) -> None:
        if len({isinstance(entry, str) for entry in self.escalate_to}) > 1:
            raise ValueError("escalate_to is a list of names or a list of tiers, not a mix")
        if not all(self.escalate_to):
            raise ValueError("a tier of escalate_to needs approvers")
        if self.on_expiry == "escalate" and not self.escalate_to:
            raise ValueError("on_expiry: escalate needs escalate_to")
        if self.remind_before and millis(self.remind_before) >= millis(self.expires_in):
            raise ValueError("remind_before must be shorter than expires_in")

    def compile(self) -> flow.Approval:
        names = tuple(entry for entry in self.escalate_to if isinstance(entry, str))
        escalation_tiers = (names,) if names else tuple(tuple(tier) for tier in self.escalate_to)
        return flow.Approval(
            tiers=(tuple(self.approvers), *escalation_tiers),
            required=self.required,
            expires_in=millis(self.expires_in),
            remind_before=millis(self.remind_before) if self.remind_before else None,
            on_expiry=self.on_expiry,
            on_reject=self.on_reject,
            unless=self.unless,
            card=self.card,
            via=self.via,
            buttons=dict(self.buttons.items()),
        )


def is_as_strict(old: Approval | None, new: Approval | None) -> bool:
    """Returns True if the new approval lets no call through that the old one would have stopped.

    The approvers may be narrowed, more of them may be required, and the timing may change.
    """
    if new is None:
        return False
    old = old or Approval(via=new.via)
    approvers = set(new.approvers)
    if old.approvers:
        adds_approvers = not approvers or not approvers <= set(old.approvers)
    else:  # Any operator could approve, but the requester could not.
        adds_approvers = flow.REQUESTER in approvers
    starts_escalating = new.on_expiry == "escalate" and old.on_expiry != "escalate"
    if adds_approvers or starts_escalating or new.required < old.required:
        return False
    may_differ = ("approvers", "required", "expires_in", "remind_before", "on_expiry")
    must_match = (option.name for option in fields(old) if option.name not in may_differ)
    return all(getattr(old, name) == getattr(new, name) for name in must_match)
