"""Defines the tenants, tools and agents that the chaos run's fleet is configured with."""

TENANTS = ("shop", "bank")
LOOKS_AT_ONCE = 8  # This is each tenant's concurrency quota for the tool `look`.

# The writes cover each way to settle an unknown outcome: idempotency, `reconcile`, and a person.
TOOLS = {
    "look": {"level": "read"},
    "hold": {"idempotent": True, "undo": True},
    "book": {"reconcile": True, "undo": True},
    "ship": {},
    "pay": {"reconcile": True, "undo": True, "approval": {"expires_in": "1h"}},
    "wire": {"approval": {"expires_in": "1s"}},  # Operators approve this too late, or never.
}
NEEDS_APPROVAL = {name for name, tool in TOOLS.items() if "approval" in tool}
UNDOABLE = {name for name, tool in TOOLS.items() if "undo" in tool}


def project(url, poison):
    """Returns the content of `handrail.yaml` for a ledger at `url`.

    A worker configured without `poison` leaves poisoned tasks to others, so they never kill it.
    """
    breaker, sender = {"pause": "300ms"}, {"Authorization": "Bearer ${CHAOS_REPLICA}"}

    def tool(name, settings):
        def endpoint(role):
            return {"http": {"url": f"{url}/{role}/{name}", "headers": sender}}

        roles = {role: endpoint(role) for role in ("undo", "reconcile") if role in settings}
        if "approval" in settings:
            roles["approval"] = settings["approval"] | {"approvers": ["alice"]}
        retrying = {"timeout": "2s", "retries": 30, "breaker": breaker}
        return settings | endpoint("call") | roles | retrying | {"cost": 0.01}

    def tenant(name):
        return {
            "api_keys": [key_of(name, "app")],
            "operators": {who: {"api_key": key_of(name, who)} for who in ("alice", "bob")},
            "amqp_users": [name],
            "max_running": 150,
            "quotas": {
                "look": {"concurrency": LOOKS_AT_ONCE},
                "book": {"rate": "60/second", "concurrency": 40},
            },
            "budgets": [{"tokens": 100_000, "per": "2s"}, {"cost": 1e6, "per": "day"}],
        }

    model = {"kind": "openai", "url": f"{url}/v1", "api_key": "${CHAOS_REPLICA}", "stream": False}
    agents = {"clerk": {"tools": list(TOOLS), "retries": 30}}
    return {
        "imports": ["chaos.poison"] * poison,
        "models": {"default": model | {"max_tokens": 100, "breaker": breaker}},
        "tools": {name: tool(name, settings) for name, settings in TOOLS.items()},
        "agents": agents | ({"poisoned": {"tools": ["poison"], "retries": 30}} if poison else {}),
        "tenants": {name: tenant(name) for name in TENANTS},
    }


def key_of(tenant, who):
    return f"{tenant}-{who}-key-0123456789"
