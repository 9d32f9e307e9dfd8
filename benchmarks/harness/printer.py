"""The yardstick task in Handrail's terms."""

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


def task(n, agent="printer", **fields):
    ticket = workload.opening(n)[1]["content"]
    return {"task_id": uuid.uuid4().hex, "agent": agent, "input": ticket} | fields
