"""Finds references to things that do not exist, and keys or accounts that are used twice."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import combinations

from handrail.config import checks
from handrail.config.file import ConfigFile, Model
from handrail.config.program import Program
from handrail.config.tenants import Tenant, hashed
from handrail.util.errors import misspelt, suggest


def problems(
    file: ConfigFile, programs: Collection[Program], tools: Collection[str]
) -> Iterator[str]:
    """Yields a message for each broken reference between the parts of a configuration."""
    yield from _fallback_problems(file.models)
    yield from _shared_keys(file.tenants)
    agents = {program.flow.name for program in programs}
    for name, tenant in file.tenants.items():
        yield from (
            f"tenants.{name}{problem}" for problem in _tenant_problems(file, tenant, agents, tools)
        )
    for name, channel in file.channels.items():
        yield from checks.unknown(
            f"channels.{name}: there is no tenant", channel.tenants, file.tenants or ["default"]
        )
    priced = any(model.price.of(1, 1) for model in file.models.values())
    if not priced and not any(t.cost for program in programs for t in program.flow.tools.values()):
        for name, tenant in file.tenants.items():
            if any(budget.cost for budget in tenant.budgets):
                yield f"tenants.{name}.budgets: no model has a price, and no tool a cost"
    for program in programs:
        named = filter(None, (approval.via for approval in checks.approvals(program.flow)))
        yield from checks.unknown(
            f"{program.flow.name}: via: there is no channel", named, file.channels
        )


def _tenant_problems(
    file: ConfigFile, tenant: Tenant, agents: Collection[str], tools: Collection[str]
) -> Iterator[str]:
    """Yields a tenant's problems. Each message continues the path `tenants.<name>`."""
    for place, role in {"": tenant, **{f".roles.{n}": r for n, r in tenant.roles.items()}}.items():
        yield from checks.unknown(f"{place}.agents: there is no agent", role.agents or (), agents)
        yield from checks.unknown(f"{place}.tools: there is no tool", role.tools or (), tools)
    yield from checks.unknown(
        ".quotas: there is no tool or model", tenant.quotas, {*tools, *file.models}
    )
    for who, operator in tenant.operators.items():
        if typo := misspelt(operator.accounts, file.channels):
            yield f".operators.{who}.accounts: {typo}"
    for name, channel in file.channels.items():
        accounts = {
            who: o.accounts[name] for who, o in tenant.operators.items() if name in o.accounts
        }
        for one, other in combinations(accounts, 2):
            if channel.same_account(accounts[one], accounts[other]):
                yield f".operators: {one} and {other} have the same account in {name}"


def _fallback_problems(models: Mapping[str, Model]) -> Iterator[str]:
    for name, model in models.items():
        if model.fallback and model.fallback not in models:
            yield f"models.{name}.fallback: no such model; {suggest(model.fallback, models)}"
        chain = [name]
        while (fallback := models[chain[-1]].fallback) in models and fallback not in chain:
            chain.append(str(fallback))
        if fallback == name:
            yield f"models.{name}.fallback: it leads back to {name}"


def _shared_keys(tenants: Mapping[str, Tenant]) -> Iterator[str]:
    holders: list[tuple[str, str]] = []
    for name, tenant in tenants.items():
        holders += ((hashed(entry.key), f"tenants.{name}.api_keys") for entry in tenant.api_keys)
        for person, operator in tenant.operators.items():
            holders += (
                (hashed(key), f"tenants.{name}.operators.{person}") for key in operator.keys
            )
    uses = Counter(key for key, _ in holders)
    return (f"{place}: its key is also someone else's" for key, place in holders if uses[key] > 1)
