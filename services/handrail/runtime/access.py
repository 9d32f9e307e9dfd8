"""Who is calling: by key over HTTP, and by the broker's word over AMQP."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from handrail.config import Tenant
from handrail.config.tenants import Admin, Scope, hash_of, hashed
from handrail.core.judge.case import Sender, Standing
from handrail.core.messages import Refusal
from handrail.core.values import Instant

_OPERATING: Collection[Scope] = ("submit", "read", "intervene")


@dataclass(frozen=True)
class Caller:
    tenant: str
    name: str
    standing: Standing
    scopes: Collection[Scope] = ()
    role: str | None = None
    admin: Admin | None = None

    def require(self, *scopes: Scope) -> "Caller":
        for scope in scopes:
            if scope not in self.scopes and "admin" not in self.scopes:
                raise Refusal("not_entitled", f"this key lacks the scope {scope}")
        return self

    @property
    def sees_prompts(self) -> bool:
        """They hold the agent's instructions, which are not every system's to see."""
        return self.standing == "operator" or "admin" in self.scopes

    def require_tenant(self, claimed: str | None) -> None:
        if claimed not in (None, self.tenant):
            raise Refusal("wrong_tenant", f"this key is not for tenant {claimed!r}")


def tenant_dev_key(dev_key: str, tenant: str) -> str:
    return f"{dev_key}.{tenant}"


class Access:
    def __init__(self, tenants: Mapping[str, Tenant], dev_key: str | None) -> None:
        self._tenants = tenants
        # Only hashes are kept, so that timing tells nothing about a key either.
        self._callers = {
            hashed(key): caller
            for name, tenant in tenants.items()
            for key, caller in _key_holders(name, tenant, dev_key)
        }

    def by_key(self, authorization: str) -> Caller:
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() == "bearer" and (caller := self._callers.get(hash_of(key.strip()))):
            return caller
        if not self._callers:
            raise Refusal("unauthorized", "no key is configured; add tenants.<name>.api_keys")
        raise Refusal("unauthorized", "send a valid key as `Authorization: Bearer KEY`")

    def by_hash(self, key_hash: str) -> Caller | None:
        return self._callers.get(key_hash)

    def by_broker(self, claimed: str | None, user: str | None, person: str | None = None) -> Caller:
        """`user` is the message's `user_id`, which the broker has checked against the login."""
        several = len(self._tenants) > 1
        if claimed is None and several:
            raise Refusal("invalid", "tenant: is needed, because there are several")
        name = claimed or next(iter(self._tenants))
        tenant = self._tenants.get(name)
        if tenant is None or ((several or tenant.amqp_users) and user not in tenant.amqp_users):
            detail = f"there is no tenant {name!r} with the user_id {user!r} among its amqp_users"
            raise Refusal("wrong_tenant", detail)
        return self.speaking_for(Caller(name, f"amqp:{user or 'anonymous'}", "system"), person)

    def speaking_for(self, caller: Caller, person: str | None) -> Caller:
        """A system that may intervene is trusted to name the person. Anyone else is themselves."""
        if caller.standing not in ("system", "developer"):
            return caller
        operators = self._tenants[caller.tenant].operators
        standing: Standing = caller.standing
        # With no operators listed, being let in is all that it takes.
        if standing == "system" and (person or not operators):
            standing = "operator" if person in operators or not operators else "outsider"
        return replace(caller, name=person or caller.name, standing=standing)

    def sender(
        self,
        caller: Caller,
        channel: str,
        message_id: str | None,
        sent_by: Instant,
        sent_after: Instant | None = None,
    ) -> Sender:
        if caller.standing == "submitter":
            caller.require("submit")  # A key that only reads leaves no mark on a journal.
        groups = self._tenants[caller.tenant].groups
        own = frozenset(group for group, members in groups.items() if caller.name in members)
        return Sender(
            caller.name, caller.standing, channel, sent_by, sent_after, own, message_id, caller.role
        )


def _key_holders(name: str, tenant: Tenant, dev_key: str | None) -> Iterator[tuple[str, Caller]]:
    for entry in tenant.api_keys:
        steers = bool({"intervene", "admin"} & set(entry.scopes))
        standing: Standing = "system" if steers else "submitter"
        yield entry.key, Caller(name, standing, standing, entry.scopes, entry.role)
    for person, operator in tenant.operators.items():
        for key in operator.keys:
            yield key, Caller(name, person, "operator", _OPERATING, operator.role, operator.admin)
    if dev_key:
        developer = Caller(name, "developer", "developer", ["admin"], admin=Admin(shared=True))
        yield tenant_dev_key(dev_key, name), developer
