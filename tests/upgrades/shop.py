"""Defines the project that creates the stored samples, and that later finishes them.

The samples of old releases must keep working, so add to this module and remove nothing.
"""

from dataclasses import dataclass

from support.rig import ACME
from support.world import calls, says

WORKFLOWS = """
    from handrail import End, Next, Sleep, State, Workflow

    class Order(State):
        note: str
        checked: bool = False

    order = Workflow("order", Order)
    order.step("hold", "hold")
    order.step("nap", Sleep("1h"))
    order.step("check", lambda state: Next().set(checked=True))
    order.step("ship", "ship")
    order.step("done", End("shipped"))
"""
IDEMPOTENT = "upsert"


@dataclass(frozen=True)
class Sample:
    """Describes one stored task: the state that it was left in, and how it must finish."""

    input: object
    """For an agent, the tools that its model calls after `hold`. See `next_action`."""
    status: str
    waits_for: str = ""
    """The kind of the open request, or else a part of the view's `waiting_for.reason`."""
    remaining_writes: str = ""
    """The writes that are still to be sent."""
    final_status: str = "succeeded"
    agent: str = "agent"


# The samples by task id, in the order of submission. The worker is killed once "approved" has asked
# for its approval. The ids are stored, so they cannot change: "lane" waits in a serial queue, and
# "letter" has an unsent outbox message.
SAMPLES = {
    "code": Sample("new", "waiting", "a worker that has tool new", "new"),
    "succeeded": Sample("rated costly", "succeeded"),
    "failed": Sample("ship refuse", "failed", final_status="failed"),
    "aborted": Sample("pay", "aborted", final_status="aborted"),
    "webhook": Sample("ship", "succeeded"),
    "asking-model": Sample("think ship", "running", remaining_writes="ship"),
    "reading": Sample("single ship", "running", remaining_writes="ship"),
    "writing": Sample("ship", "running"),
    "writing-idempotent": Sample("upsert", "running", remaining_writes="upsert"),
    "undoing": Sample("refuse", "undoing", final_status="failed"),
    "approval": Sample("pay", "waiting", "approval", "pay"),
    "half-approved": Sample("wire", "waiting", "approval", "wire"),
    "expiring": Sample("close", "waiting", "approval", "release", "aborted"),
    "question": Sample("ask_user ship", "waiting", "question", "ship"),
    "unknown-outcome": Sample("quick", "waiting", "unknown_outcome"),
    "failure": Sample("refuse", "waiting", "failure", "release", "failed"),
    "settling": Sample("ship", "waiting", "ship to settle"),
    "retry": Sample("ship", "waiting", "a retry of ship", "ship"),
    "model-retry": Sample("think ship", "waiting", "a retry after", "ship"),
    "sleep": Sample({"note": "上海"}, "waiting", "step nap", "ship", agent="order"),
    "start": Sample("", "waiting", "its start time", "hold"),
    "rate": Sample("rated", "waiting", "the rate quota", "rated"),
    "concurrency": Sample("single", "waiting", "the concurrency quota"),
    "budget": Sample("costly", "waiting", "budget", "costly"),
    "tripped": Sample("flaky", "succeeded"),
    "breaker": Sample("flaky", "waiting", "its breaker is open"),
    "conversation": Sample("pay", "waiting", "approval", "pay"),
    "lane": Sample("ship", "waiting", "an earlier task", "hold ship"),
    "pause": Sample("", "waiting", "pause", "hold", agent="paused"),
    "approved": Sample("pay", "queued", remaining_writes="pay"),
    "queued": Sample("ship", "queued", remaining_writes="hold ship"),
    "letter": Sample("", "aborted", final_status="aborted"),
}


def configure(rig, without=()):
    """Configures the rig with the project, leaving out the tools in `without`."""
    long_timeout = {"timeout": "30m", "breaker": {"above": 1}}
    tools = rig.tool("hold", undo="release", **long_timeout) | rig.tool("ship", **long_timeout)
    tools |= rig.tool("quick", timeout="2s") | rig.tool("new") | rig.tool("rated")
    tools |= rig.tool(IDEMPOTENT, idempotent=True, **long_timeout) | rig.tool("costly", cost=1)
    tools |= rig.tool("single", "read", **long_timeout)
    tools |= rig.tool("flaky", "read", retries=0, breaker={"above": 0, "pause": "10m"})
    tools |= rig.tool("pay", "critical", approval={"expires_in": "30d"}, sensitive=["card"])
    tools |= rig.tool("wire", "critical", approval={"expires_in": "30d", "required": 2})
    tools |= rig.tool("close", "critical", approval={"expires_in": "1h"})
    tools = {name: tool for name, tool in tools.items() if name not in without}
    agent = {"instructions": "Help.", "tools": [*tools, "ask_user"]}
    tenant = ACME | {
        "quotas": {"rated": "1/hour", "single": {"concurrency": 1}},
        "budgets": [{"cost": 1, "per": "1h"}],
        "webhooks": {"secret": "whsec_" + "A" * 32, "allow": [f"{rig.world.url}/tools/hook"]},
    }
    model = {"timeout": "30m", "breaker": {"above": 1}}
    agents = {"agent": agent, "paused": agent}
    rig.configure(tools, model=model, python=WORKFLOWS, agents=agents, tenants={"acme": tenant})


def next_action(body):
    """Returns the task's name, the model's next action, and whether the model should stall.

    The last user message is the script, as in "asking-model think ship": a name, and then actions.
    An action is a tool to call, or "refuse" for an HTTP 400; None means the final answer. "think"
    makes the model hang or fail after the first call, but only while the samples are being made.
    """
    messages = body["messages"]
    start = max(n for n, message in enumerate(messages) if message["role"] == "user")
    name, *actions = messages[start]["content"].split()
    done = sum(message["role"] == "tool" for message in messages[start:])
    script = ["hold", *(action for action in actions if action != "think"), None]
    return name, script[done], done and "think" in actions


def reply(action):
    """Returns the model reply that calls the tool `action`, or the final answer for None."""
    arguments = {"ask_user": {"question": "Which?"}, "pay": {"card": "4111111111111111"}}
    return calls(action, **arguments.get(action, {})) if action else says("Done.")


def matches(sample, view):
    """Returns True if the view shows the status and the wait that the sample describes."""
    reason = view.waiting_for.reason if view.waiting_for else ""
    awaited = view.requests[0].kind if view.requests else reason
    return view.status == sample.status and sample.waits_for in awaited
