"""Builds one configuration that has every feature in it."""

import base64
import sys
from contextlib import asynccontextmanager

from features.comparing import Comparison, yardstick_ms
from handrail.dev.servers import RABBIT_USER
from harness import printer
from harness.programs import HOME
from harness.recorder import PARAMETERS

SECRET = "whsec_" + base64.b64encode(b"benchmark" * 4).decode()
LIMITS = {
    "rate": {"quotas": {"look": printer.QUOTA, "default": printer.QUOTA}},
    "concurrency": {"quotas": {"look": {"concurrency": 1000}}},
    "crowded": {"quotas": {"look": {"concurrency": 5}}},
    "budget": {"budgets": [{"tokens": 10**12, "per": "day"}]},
}


def configuration(bench):
    recorder, config = bench.recorder, printer.configuration(bench.world)
    hooks, approval = f"{recorder.url}/tools", {"expires_in": "1h", "approvers": ["alice"]}
    tools = (
        recorder.tool("look", timeout="5m")
        | recorder.tool("cached", cache={"fresh": "1h"})
        | recorder.tool("hold", "write", undo={"http": {"url": f"{hooks}/release"}})
        | recorder.tool("pay", "critical", approval=approval)
        | recorder.tool("carded", "critical", approval=approval | {"via": "bot"})
    )
    over_mcp = {
        "mcp_read": {"level": "read", "parameters": PARAMETERS},
        "mcp_write": {"parameters": PARAMETERS},
    }
    mcp_server = [sys.executable, str(HOME / "features/mcp_server.py")]
    names = [*tools, *over_mcp, "awaited", "blocking", "isolated"]
    agent = {"model": "recorder", "tools": names, "limits": {"steps": 1000}}
    config["models"] |= {"recorder": recorder.model(context_tokens=16_000)}
    config["tools"] |= tools | recorder.tool("masked", sensitive=["receipt"])
    # A sensitive tool adds masking to every task of its agent, so it gets an agent of its own.
    config["agents"] |= {"agent": agent, "masking": agent | {"tools": ["masked"]}}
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
async def deployed(bench):
    async with bench.deploy(configuration(bench)) as deployment:
        yield deployment, Comparison(bench, await yardstick_ms(bench, deployment))
