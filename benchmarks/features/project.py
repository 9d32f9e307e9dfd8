"""One configuration with every feature in it."""

import base64
import sys
from contextlib import asynccontextmanager

from features.comparing import Comparison, yardstick_ms
from handrail.dev.servers import RABBIT_USER
from harness import printer
from harness.programs import HOME
from harness.witness import PARAMETERS

SECRET = "whsec_" + base64.b64encode(b"benchmark" * 4).decode()
LIMITS = {
    "rate": {"quotas": {"look": printer.QUOTA, "default": printer.QUOTA}},
    "concurrency": {"quotas": {"look": {"concurrency": 1000}}},
    "crowded": {"quotas": {"look": {"concurrency": 5}}},
    "budget": {"budgets": [{"tokens": 10**12, "per": "day"}]},
}


def configuration(bench):
    witness, config = bench.witness, printer.configuration(bench.world)
    hooks, patient = f"{witness.url}/tools", {"expires_in": "1h", "approvers": ["alice"]}
    tools = (
        witness.tool("look", timeout="5m")
        | witness.tool("cached", cache={"fresh": "1h"})
        | witness.tool("hold", "write", undo={"http": {"url": f"{hooks}/release"}})
        | witness.tool("pay", "critical", approval=patient)
        | witness.tool("carded", "critical", approval=patient | {"via": "bot"})
    )
    over_mcp = {
        "mcp_read": {"level": "read", "parameters": PARAMETERS},
        "mcp_write": {"parameters": PARAMETERS},
    }
    mcp_server = [sys.executable, str(HOME / "features/mcp_server.py")]
    names = [*tools, *over_mcp, "awaited", "blocking", "isolated"]
    agent = {"model": "witness", "tools": names, "limits": {"steps": 1000}}
    config["models"] |= {"witness": witness.model(context_tokens=16_000)}
    config["tools"] |= tools | witness.tool("masked", sensitive=["receipt"])
    # Apart, because such a tool changes every task of its agent.
    config["agents"] |= {"agent": agent, "discreet": agent | {"tools": ["masked"]}}
    config["tenants"] |= LIMITS
    config["tenants"]["default"] |= {
        "operators": {"alice": {"accounts": {"bot": "alice"}}},
        "amqp_users": [RABBIT_USER],
        "webhooks": {"secret": SECRET, "allow": [hooks]},
    }
    bot = {"kind": "webhook", "endpoints": {"default": {"url": f"{hooks}/bot", "secret": SECRET}}}
    return config | {
        "imports": ["features.functions"],
        "mcp": {"server": {"command": mcp_server, "tools": over_mcp}},
        "channels": {"bot": bot},
    }


@asynccontextmanager
async def staged(bench):
    async with bench.stage(configuration(bench)) as stage:
        yield stage, Comparison(bench, await yardstick_ms(bench, stage))
