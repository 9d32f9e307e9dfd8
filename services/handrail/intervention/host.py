"""The service as one channel sees it."""

from handrail.channels import Click, TryLater
from handrail.core.messages import Intervention, Verdict
from handrail.runtime.access import Caller
from handrail.runtime.commits import unknown_task
from handrail.runtime.node import Node
from handrail.runtime.steering import steer
from handrail.store import StoreUnavailable
from handrail.store.channels import ChannelStore
from handrail.transport import Transport


class ChannelHost:
    def __init__(self, node: Node, name: str, transport: Transport) -> None:
        self._node, self.name, self.transport = node, name, transport
        self.store, self.now = ChannelStore(node.store.redis, name), node.now

    def accounts(self, tenant: str) -> dict[str, str]:
        """Of the operators who have one in this channel."""
        rules = self._node.project.tenants.get(tenant)
        operators = rules.operators.items() if rules else ()
        return {who: o.accounts[self.name] for who, o in operators if self.name in o.accounts}

    async def click(self, click: Click) -> Verdict:
        node = self._node
        if click.tenant not in node.project.tenants:
            raise unknown_task(click.task_id)
        msg = Intervention(
            intervention_type="confirm",
            task_id=click.task_id,
            request_id=click.request_id,
            decision=click.decision,
        )
        sender = node.access.sender(self._clicker(click), self.name, click.event_id, node.now())
        try:
            return await steer(node, click.tenant, msg, sender)
        except StoreUnavailable:
            raise TryLater("Redis is unavailable", 1000) from None

    def _clicker(self, click: Click) -> Caller:
        settings = self._node.project.channels.get(self.name)
        for operator, account in self.accounts(click.tenant).items():
            if settings and settings.same_account(account, click.account):
                return Caller(click.tenant, operator, "operator")
        # Not the bare account, which could be an operator's or the requester's name too.
        return Caller(click.tenant, f"unlisted account {click.account!r}", "outsider")
