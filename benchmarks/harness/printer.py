"""Expresses the yardstick task as a Handrail configuration and a task message."""

import uuid

from harness import workload

QUOTA = "1000000/minute"  # Every call is counted, and none is held back.
QUOTAS = {entry["function"]["name"]: QUOTA for entry in workload.TOOLS}


def configuration(world, quotas=QUOTAS):
    tools = {
        tool["name"]: {
            "description": tool["description"],
            "parameters": tool["parameters"],
            "http": {"url": f"{world}/tools/{tool['name']}"},
            "level": "write" if tool["name"] == "restart_printer" else "read",
        }
        for tool in (entry["function"] for entry in workload.TOOLS)
    }
    return {
        "models": {"default": {"kind": "openai", "url": f"{world}/v1", "name": "m"}},
        "tools": tools,
        "agents": {"printer": {"instructions": workload.SYSTEM, "tools": list(tools)}},
        "tenants": {"default": {"quotas": quotas}},
    }


def with_approval(world, tools_at):
    """Adds the agent `careful`, whose third call needs an approval and goes to `tools_at`."""
    config = configuration(world)
    config["models"]["careful"] = config["models"]["default"] | {"name": "careful"}
    config["tools"]["replace_printer"] = config["tools"]["restart_printer"] | {
        "http": {"url": f"{tools_at}/tools/replace_printer"},
        "level": "critical",
        "approval": {"expires_in": "24h"},
    }
    usual = config["agents"]["printer"]
    tools = [*usual["tools"][:2], "replace_printer"]
    config["agents"]["careful"] = usual | {"model": "careful", "tools": tools}
    return config


def task(n, agent="printer", **fields):
    ticket = workload.opening(n)[1]["content"]
    return {"task_id": uuid.uuid4().hex, "agent": agent, "input": ticket} | fields
