"""Identifies callers: by API key over HTTP, and by the broker's login over AMQP."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from handrail.api.messages import (
    Incoming,
    Refusal,
    read_object,
    require_no_dry_run_header,
    tenant_in,
)
from handrail.bus import AmqpMessage
from handrail.config import Tenant
from handrail.config.tenants import SHORTEST_KEY, Admin, Scope, hash_of, hashed
from handrail.core.model.events import Standing
from handrail.judge import Sender
from handrail.util.hashing import digest
from handrail.util.time import Instant

MessageT = TypeVar("MessageT", bound=Incoming)

_OPERATOR_SCOPES: Collection[Scope] = ("submit", "read", "intervene")


@dataclass(frozen=True)
class Caller:
    """Says who sent an HTTP request or an AMQP message, and what they may do."""

    tenant: str
    name: str
    standing: Standing
    scopes: Collection[Scope] = ()
    role: str | None = None
    admin: Admin | None = None
    key: str | None = None  # The name of the API key, or of the operator who holds it.

    def require(self, *scopes: Scope) -> "Caller":
        """Returns this caller if it has all the scopes. Raises Refusal otherwise."""
        for scope in scopes:
            if scope not in self.scopes and "admin" not in self.scopes:
                raise Refusal("not_entitled", f"this key lacks the scope {scope}")
        return self

    @property
    def sees_prompts(self) -> bool:
        """Whether the caller may read prompts, which reveal the agent's instructions."""
        return self.standing == "operator" or "admin" in self.scopes

    def require_tenant(self, claimed: str | None) -> None:
        """Raises Refusal if a message names a tenant other than the caller's."""
        if claimed not in (None, self.tenant):
            raise Refusal("wrong_tenant", f"this key is not for tenant {claimed!r}")


def bearer_key(authorization: str) -> str:
    """Returns the key in an `Authorization` header, or "" if it has none."""
    scheme, _, key = authorization.partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def tenant_dev_key(dev_key: str, tenant: str) -> str:
    """Returns the key that `handrail dev` uses for one tenant."""
    return f"{dev_key}.{tenant}"


class Access:
    """Identifies callers by the keys and broker users in one version of the configuration."""

    def __init__(self, tenants: Mapping[str, Tenant], dev_key: str | None) -> None:
        self._tenants = tenants
        # Keys are looked up by their hashes, so the time that a lookup takes reveals no key.
        self._callers = {
            hashed(key): caller
            for name, tenant in tenants.items()
            for key, caller in _key_holders(name, tenant, dev_key)
        }

    def by_key(self, authorization: str) -> Caller:
        """Returns the holder of the key in an `Authorization` header. Raises Refusal."""
        key = bearer_key(authorization)
        # The length is checked here too, because it is unknown for a key configured as a hash.
        if len(key) >= SHORTEST_KEY and (caller := self.by_hash(hash_of(key))):
            return caller
        if not self._callers:
            raise Refusal("unauthorized", "no key is configured; add tenants.<name>.api_keys")
        detail = f"send a valid key of {SHORTEST_KEY}+ characters as `Authorization: Bearer KEY`"
        raise Refusal("unauthorized", detail)

    def by_hash(self, key_hash: str) -> Caller | None:
        return self._callers.get(key_hash)

    def key_hashes(self) -> Collection[str]:
        return self._callers.keys()

    def ignored_fields(self, caller: Caller) -> Collection[str]:
        """Returns the names of the unknown fields that are ignored in the caller's messages."""
        tenant = self._tenants.get(caller.tenant)  # It may have been removed during the request.
        return tenant.ignore_fields if tenant else ()

    def read_amqp_message(
        self, kind: type[MessageT], amqp_message: AmqpMessage
    ) -> tuple[Caller, MessageT]:
        """Identifies the sender of an AMQP message, and validates the message. Raises Refusal."""
        # The headers are checked first, because a dead letter is kept without them. When someone
        # resends the dead letter, only its refusal reason can show that it had a dry-run header.
        require_no_dry_run_header(amqp_message.headers)
        data = read_object(amqp_message.body)
        caller = self.by_broker(tenant_in(data), amqp_message.user_id)
        return caller, kind.from_object(data, self.ignored_fields(caller))

    def by_broker(self, claimed: str | None, user: str | None) -> Caller:
        """Returns the sender of an AMQP message that names the tenant `claimed`. Raises Refusal.

        `user` is the message's `user_id`, which the broker has checked against the login.
        """
        has_several = len(self._tenants) > 1
        if claimed is None and has_several:
            raise Refusal("invalid", "tenant: is required, because there are several tenants")
        name = claimed or next(iter(self._tenants))
        tenant = self._tenants.get(name)
        if tenant is None or ((has_several or tenant.amqp_users) and user not in tenant.amqp_users):
            detail = f"there is no tenant {name!r} with the user_id {user!r} among its amqp_users"
            raise Refusal("wrong_tenant", detail)
        return Caller(name, f"amqp:{user or 'anonymous'}", "system")

    def speaking_for(self, caller: Caller, person: str | None) -> Caller:
        """Returns the caller acting as `person`, who is the message's `approver_id` if it has one.

        Only a caller with the standing `system` or `developer` may name someone else. Raises
        Refusal.
        """
        if caller.standing not in ("system", "developer"):
            if person not in (None, caller.name):
                detail = f"approver_id: this key acts as {caller.name}, and not as {person!r}"
                raise Refusal("not_entitled", detail)
            return caller
        operators = self._tenants[caller.tenant].operators
        standing: Standing = caller.standing
        # If the tenant lists no operators, everyone whom a system speaks for counts as one.
        if standing == "system" and (person or not operators):
            standing = "operator" if person in operators or not operators else "outsider"
        # The system's key is dropped, so that what was submitted or read with that key does not
        # count as the person's doing.
        key = None if person and caller.standing == "system" else caller.key
        return replace(caller, name=person or caller.name, standing=standing, key=key)

    def sender(
        self,
        caller: Caller,
        channel: str,
        message_id: str | None,
        sent_before: Instant,
        sent_after: Instant | None = None,
    ) -> Sender:
        """Returns what the judge needs to know about an intervention's sender. Raises Refusal."""
        if caller.standing == "submitter":
            caller.require("submit")  # A read-only key may not add even a refusal to a journal.
        groups = self._tenants[caller.tenant].groups
        member_of = frozenset(name for name, members in groups.items() if caller.name in members)
        return Sender(
            name=caller.name,
            standing=caller.standing,
            channel=channel,
            sent_before=sent_before,
            sent_after=sent_after,
            groups=member_of,
            message_id=message_id,
            role=caller.role,
            key=caller.key,
            may_read="read" in caller.scopes,
        )


def _key_holders(name: str, tenant: Tenant, dev_key: str | None) -> Iterator[tuple[str, Caller]]:
    """Yields each key of a tenant with the caller that it identifies."""
    for entry in tenant.api_keys:
        may_intervene = bool({"intervene", "admin"} & set(entry.scopes))
        standing: Standing = "system" if may_intervene else "submitter"
        label = f"key:{entry.name or digest(hashed(entry.key))[:8]}"
        yield entry.key, Caller(name, standing, standing, entry.scopes, entry.role, key=label)
    for person, operator in tenant.operators.items():
        for key in operator.keys:
            role, admin = operator.role, operator.admin
            yield (
                key,
                Caller(
                    tenant=name,
                    name=person,
                    standing="operator",
                    scopes=_OPERATOR_SCOPES,
                    role=role,
                    admin=admin,
                    key=f"person:{person}",
                ),
            )
    if dev_key:
        admin = Admin(shared=True)
        developer = Caller(name, "developer", "developer", ["admin"], admin=admin, key="dev")
        yield tenant_dev_key(dev_key, name), developer
