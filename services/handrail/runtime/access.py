"""Who is calling: by key over HTTP, and by the broker's word over AMQP."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from handrail.config import Tenant
from handrail.core.judge.case import Sender, Standing
from handrail.core.messages import Refusal
from handrail.core.values import Instant


@dataclass(frozen=True)
class Caller:
    tenant: str
    name: str
    standing: Standing

    def require_tenant(self, claimed: str | None) -> None:
        if claimed not in (None, self.tenant):
            raise Refusal("wrong_tenant", f"this key is not for tenant {claimed!r}")


def tenant_dev_key(dev_key: str, tenant: str) -> str:
    return f"{dev_key}.{tenant}"


class Access:
    def __init__(self, tenants: Mapping[str, Tenant], dev_key: str | None) -> None:
        self._tenants = tenants
        callers: dict[str, Caller] = {}
        for name, tenant in tenants.items():
            callers |= dict.fromkeys(tenant.api_keys, Caller(name, "submitter", "submitter"))
            for person, operator in tenant.operators.items():
                if operator.api_key:
                    callers[operator.api_key] = Caller(name, person, "operator")
            if dev_key:
                callers[tenant_dev_key(dev_key, name)] = Caller(name, "developer", "developer")
        # Looked up by hash, so that timing tells nothing about a key.
        self._callers = {_hashed(key): caller for key, caller in callers.items()}

    def by_key(self, authorization: str) -> Caller:
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() == "bearer" and (caller := self._callers.get(_hashed(key.strip()))):
            return caller
        if not self._callers:
            raise Refusal("unauthorized", "no key is configured; add tenants.<name>.api_keys")
        raise Refusal("unauthorized", "send a valid key as `Authorization: Bearer KEY`")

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
        # With no operators listed, the broker's permissions alone decide who may intervene.
        known = person in tenant.operators or not tenant.operators
        standing: Standing = "operator" if known else "outsider" if person else "system"
        return Caller(name, person or f"amqp:{user or 'anonymous'}", standing)

    def sender(
        self,
        caller: Caller,
        channel: str,
        message_id: str | None,
        sent_by: Instant,
        sent_after: Instant | None = None,
    ) -> Sender:
        groups = self._tenants[caller.tenant].groups
        own = frozenset(group for group, members in groups.items() if caller.name in members)
        return Sender(caller.name, caller.standing, channel, sent_by, sent_after, own, message_id)


def _hashed(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
