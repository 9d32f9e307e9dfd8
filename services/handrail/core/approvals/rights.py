"""Checks whether a person is among those who may decide or answer a request."""

from collections.abc import Collection

from handrail.core.model.events import Person, TaskAccepted
from handrail.core.model.flow import REQUESTER


def is_requester(person: Person, accepted: TaskAccepted) -> bool:
    return person.standing in ("operator", "outsider") and person.name == accepted.requester


def is_listed(person: Person, names: Collection[str], accepted: TaskAccepted) -> bool:
    """Returns True if `names` includes the person: by name, by group or as `requester`.

    An empty list includes every operator. Every list includes the key of `handrail dev`.
    """
    if person.standing == "developer" or (REQUESTER in names and is_requester(person, accepted)):
        return True
    is_named = not names or not ({person.name, *person.groups} - {REQUESTER}).isdisjoint(names)
    return person.standing == "operator" and is_named


def may_approve(person: Person, names: Collection[str], accepted: TaskAccepted) -> bool:
    """Returns True if the person is listed in `names` and would not be approving their own task.

    The task's requester, and the operator who submitted it, may approve it only if `names` includes
    `requester`. The key of `handrail dev` may approve any task.
    """
    # Case is ignored, because the sender of a task may not write a name as the configuration does.
    owners = {
        name.strip().casefold() for name in (accepted.requester, accepted.submitted_by) if name
    }
    is_own_task = person.name.casefold() in owners and person.standing != "developer"
    return is_listed(person, names, accepted) and (REQUESTER in names or not is_own_task)
