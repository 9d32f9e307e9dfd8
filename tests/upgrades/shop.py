"""The project that the stored samples come from, and are finished by.

Samples outlive releases, so add to this and take nothing away.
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
    input: object
    """For an agent, the tools that its model calls after `hold`."""
    status: str
    waits_for: str = ""
    """A request's kind, or a part of the reason."""
    then: str = ""
    """The writes that are still to be sent."""
    ends: str = "succeeded"
    agent: str = "agent"


# In the order in which they are submitted. The queued ones come after the worker is killed.
SAMPLES = {
    "code": Sample("new", "waiting", "a worker that has tool new", "new"),
    "succeeded": Sample("rated costly", "succeeded"),
    "failed": Sample("ship refuse", "failed", ends="failed"),
    "aborted": Sample("pay", "aborted", ends="aborted"),
    "webhook": Sample("ship", "succeeded"),
    "asking-model": Sample("think ship", "running", then="ship"),
    "reading": Sample("single ship", "running", then="ship"),
    "writing": Sample("ship", "running"),
    "writing-idempotent": Sample("upsert", "running", then="upsert"),
    "undoing": Sample("refuse", "undoing", ends="failed"),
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
    "approved": Sample("pay", "queued", then="pay"),
    "queued": Sample("ship", "queued", then="hold ship"),
    "letter": Sample("", "aborted", ends="aborted"),
}


def configure(rig, without=()):
    patient = {"timeout": "30m", "breaker": {"above": 1}}
    tools = rig.tool("hold", undo="release", **patient) | rig.tool("ship", **patient)
    tools |= rig.tool("quick", timeout="2s") | rig.tool("new") | rig.tool("rated")
    tools |= rig.tool(IDEMPOTENT, idempotent=True, **patient) | rig.tool("costly", cost=1)
    tools |= rig.tool("single", "read", **patient)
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


def next_word(body):
    """Of the task's input, which is the last message from the user."""
    messages = body["messages"]
    start = max(n for n, message in enumerate(messages) if message["role"] == "user")
    name, *words = messages[start]["content"].split()
    done = sum(message["role"] == "tool" for message in messages[start:])
    script = ["hold", *(word for word in words if word != "think"), None]
    return name, script[done], done and "think" in words


def reply(word):
    arguments = {"ask_user": {"question": "Which?"}, "pay": {"card": "4111111111111111"}}
    return calls(word, **arguments.get(word, {})) if word else says("Done.")


def is_as(sample, view):
    reason = view.waiting_for.reason if view.waiting_for else ""
    awaited = view.requests[0].kind if view.requests else reason
    return view.status == sample.status and sample.waits_for in awaited
