"""Derives from a seed what each task, its model and its operators will do."""

import random
from dataclasses import dataclass

from chaos.project import TENANTS

# The weight of each way in which operators react to the first request to approve `pay`.
REACTIONS = {
    "approve": 8,
    "reject": 2,
    "override": 1,
    "abort": 2,
    "modify": 2,
    "modify and approve": 2,
    "rewind": 2,
    "not an approver": 1,
    "approve and reject at once": 2,
}


@dataclass(frozen=True, slots=True)
class Scenario:
    """The script of one task. `steps` are the tools that its model calls, in order."""

    number: int
    steps: tuple[str, ...]
    amqp: bool = False  # True if the caller uses AMQP instead of HTTP.
    reaction: str = "approve"
    abort_at: int | None = None  # An operator aborts when the task has this many ledger entries.
    fails: bool = False  # True if the model returns HTTP 400 instead of its final answer.
    sends_twice: bool = False  # True if every message is sent again after it is answered.
    conversation: str | None = None
    latency: float = 0.05  # The model and the tools take this many seconds to reply.

    @property
    def tenant(self):
        return TENANTS[self.number % 2]

    @property
    def task_id(self):
        """Returns an id that the other tenant also uses, to test that tenants are kept apart."""
        return f"t{self.number // 2}"

    @property
    def message(self):
        return {
            "task_id": self.task_id,
            "tenant": self.tenant,
            "agent": "poisoned" if "poison" in self.steps else "clerk",
            "input": str(self.number),
            "conversation_id": self.conversation,
        }


def make_scenario(seed, number):
    """Returns the scenario of the task with this number, which depends only on the seed."""
    rng = random.Random(f"{seed} {number}")
    steps = rng.sample(["look", "hold", "book", "ship"], rng.randint(1, 3))
    (reaction,) = rng.choices(list(REACTIONS), list(REACTIONS.values()))
    (needing_approval,) = rng.choices([[], ["pay"], ["wire"]], [67, 30, 3])
    if needing_approval == ["pay"] and reaction == "rewind":
        steps = ["book", "hold"]
    return Scenario(
        number,
        (*steps, *needing_approval),
        amqp=rng.random() < 0.4,
        reaction=reaction,
        abort_at=rng.randint(1, 2 * len(steps) + 1) if rng.random() < 0.1 else None,
        fails=rng.random() < 0.06,
        sends_twice=rng.random() < 0.15,
        conversation=f"c{number // 20}" if rng.random() < 0.1 else None,
        latency=rng.choice([0, 0.02, 0.1, 0.3]),
    )
