"""Says whether a person is among those who may decide or answer something."""

from collections.abc import Collection

from handrail.core.model.events import Person, TaskAccepted
from handrail.core.model.flow import REQUESTER


def is_requester(person: Person, accepted: TaskAccepted) -> bool:
    return person.standing in ("operator", "outsider") and person.name == accepted.requester


def is_listed(person: Person, names: Collection[str], accepted: TaskAccepted) -> bool:
    """`names` are operators, groups or `requester`. With none, any operator is listed."""
    if person.standing == "developer" or (REQUESTER in names and is_requester(person, accepted)):
        return True
    named = not names or not ({person.name, *person.groups} - {REQUESTER}).isdisjoint(names)
    return person.standing == "operator" and named


def may_approve(person: Person, names: Collection[str], accepted: TaskAccepted) -> bool:
    """Nobody approves a task that is for them or from them, unless `requester` is listed."""
    # Upstream systems do not spell a name with the case that the configuration has.
    owners = {
        name.strip().casefold() for name in (accepted.requester, accepted.submitted_by) if name
    }
    is_own = person.name.casefold() in owners and person.standing != "developer"
    return is_listed(person, names, accepted) and (REQUESTER in names or not is_own)
