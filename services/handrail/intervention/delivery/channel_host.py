"""Gives a channel what it needs from Handrail: accounts, storage and a way to report clicks."""

from handrail.api.messages import Intervention
from handrail.api.responses import Verdict
from handrail.channels import Click, TryLater
from handrail.engine.auth import Caller
from handrail.engine.context import AppContext
from handrail.engine.intervene import intervene
from handrail.engine.task_handle import unknown_task
from handrail.http_client import HttpClient
from handrail.store import StoreUnavailable


class ChannelHost:
    def __init__(self, app: AppContext, name: str, http_client: HttpClient) -> None:
        self._app, self.name, self.http_client = app, name, http_client
        self.store, self.now = app.store.channel(name), app.now

    def accounts(self, tenant: str) -> dict[str, str]:
        """Returns the account of each operator who has one in this channel, by operator name."""
        settings = self._app.project.tenants.get(tenant)
        operators = settings.operators.items() if settings else ()
        return {who: o.accounts[self.name] for who, o in operators if self.name in o.accounts}

    async def click(self, click: Click) -> Verdict:
        """Applies a click on a card's button as a `confirm` intervention."""
        app = self._app
        if click.tenant not in app.project.tenants:
            raise unknown_task(click.task_id)
        msg = Intervention(
            intervention_type="confirm",
            task_id=click.task_id,
            request_id=click.request_id,
            decision=click.decision,
        )
        sender = app.access.sender(self._caller_of(click), self.name, click.event_id, app.now())
        try:
            return await intervene(app, click.tenant, msg, sender)
        except StoreUnavailable:
            raise TryLater("Redis is unavailable", 1000) from None

    def _caller_of(self, click: Click) -> Caller:
        settings = self._app.project.channels.get(self.name)
        for operator, account in self.accounts(click.tenant).items():
            if settings and settings.same_account(account, click.account):
                return Caller(click.tenant, operator, "operator")
        # The account is not used as the caller's name by itself, because it could equal the name of
        # an operator or the requester.
        return Caller(click.tenant, f"unlisted account {click.account!r}", "outsider")
