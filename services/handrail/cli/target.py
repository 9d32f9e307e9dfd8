"""Finds and shows the task and the request that an intervention is for."""

from collections.abc import Mapping

from handrail.api.messages import Refusal
from handrail.cli.render.journal import parse_event
from handrail.cli.render.screen import PERSON, Row, Screen
from handrail.cli.render.text import json_or_text, spelled
from handrail.cli.render.views import request_rows
from handrail.client import Client
from handrail.client.task_api import Envelope
from handrail.core.fold import replay
from handrail.util.json import Json, JsonObject


class Target:
    """The task that a command intervenes in, and its open request.

    The request is printed, and its id is sent with the intervention. So if a different request
    opens in the meantime, the user cannot decide it without having seen it.
    """

    def __init__(
        self,
        client: Client,
        screen: Screen,
        task_id: str,
        request_id: str | None,
        comment: str | None,
        person: str | None,
    ) -> None:
        self.client, self._screen, self.task_id = client, screen, task_id
        self._view = client.get(task_id)
        # A request id that the user gave is sent even if that request is not open, so that the
        # refusal is recorded in the journal.
        self._request_id = request_id
        self.other_approvals_needed = 0  # The approvals still missing if this command approves.
        for request in self._view.requests:
            if request_id in (None, request.request_id):
                self._request_id = request.request_id
                self.other_approvals_needed = request.required - len(request.approved_by) - 1
                screen.rows(request_rows(request))
        self.envelope = Envelope(request_id=self._request_id, comment=comment, approver_id=person)

    def announce(self, label: str, value: Json) -> None:
        self._screen.rows([Row(label, spelled(value), PERSON, "bold")])

    def require_request(self, advice: str = "") -> str:
        """Returns the request's id. Raises Refusal if there is none."""
        if self._request_id is not None:
            return self._request_id
        if self._view.final:
            raise Refusal("finished", f"the task has already ended as {self._view.status}")
        detail = f"the task is {self._view.status} and has no open request{advice}"
        raise Refusal("no_open_request", detail)

    def require_request_or(self, step: str | None) -> None:
        """Raises Refusal unless a step or a request is named.

        The current step is no safe default, because a running task may have left it by the time
        that the intervention arrives.
        """
        if not step:
            self.require_request("; name the step with --step")

    def typed(self, texts: Mapping[str, str], step: str | None) -> JsonObject:
        """Converts each text to the type of the value that it replaces. Raises Refusal."""
        current = self._current_values(step) if texts else {}
        return {name: _convert_like(current.get(name), name, text) for name, text in texts.items()}

    def _current_values(self, step: str | None) -> JsonObject:
        """Returns the values that a `modify` would change.

        These are the arguments of the agent's latest call that `step` or the open request names. If
        there is no such call, they are the workflow's state.
        """
        task = replay([parse_event(entry) for entry in self.client.events(self.task_id)])
        call_or_tool = step or (task.request.call if task.request else None)
        calls = [task.calls[call] for turn in task.loop.turns for call in turn.calls]
        matching = [call for call in calls if call_or_tool in (call.id, call.tool)]
        return matching[-1].arguments if matching else task.values.data


def _convert_like(current: Json, name: str, text: str) -> Json:
    # Without a current value the type is unknown, so the text is sent unchanged. The intervention
    # service refuses it if the field needs another type.
    if current is None or isinstance(current, str):
        return text
    if isinstance(value := json_or_text(text), str):
        detail = f"{name} takes a value like its current one, {spelled(current)}, and not {text!r}"
        raise Refusal("invalid", detail)
    return value
