"""What an intervention aims at. It is shown and named, so that nothing newer is hit instead."""

from collections.abc import Mapping

from handrail.api.messages import Refusal
from handrail.cli.render.journal import unnumbered
from handrail.cli.render.screen import PERSON, Row, Screen
from handrail.cli.render.text import json_or_text, spelled
from handrail.cli.render.views import request_rows
from handrail.client import Client
from handrail.client.task_api import Envelope
from handrail.core.fold import replay
from handrail.util.json import Json, JsonObject


class Target:
    def __init__(
        self,
        client: Client,
        screen: Screen,
        task_id: str,
        pinned: str | None,
        comment: str | None,
        person: str | None,
    ) -> None:
        self.client, self._screen, self.task_id = client, screen, task_id
        self._view = client.get(task_id)
        # A pinned request that is not open is sent all the same, so its refusal is on record.
        self._request_id = pinned
        for request in self._view.requests:
            if pinned in (None, request.request_id):
                self._request_id = request.request_id
                screen.rows(request_rows(request))
        self.envelope = Envelope(request_id=self._request_id, comment=comment, approver_id=person)

    def announce(self, label: str, value: Json) -> None:
        self._screen.rows([Row(label, spelled(value), PERSON, "bold")])

    def require_request(self, advice: str = "") -> str:
        """Raises Refusal."""
        if self._request_id is not None:
            return self._request_id
        if self._view.final:
            raise Refusal("finished", f"the task has already ended as {self._view.status}")
        detail = f"the task is {self._view.status} and has no open request{advice}"
        raise Refusal("no_open_request", detail)

    def require_request_or(self, step: str | None) -> None:
        """A running task's present step may be another by the time a message arrives."""
        if not step:
            self.require_request("; name the step with --step")

    def typed(self, texts: Mapping[str, str], step: str | None) -> JsonObject:
        """Each text as the type of the value that it replaces. Raises Refusal."""
        present = self._present_values(step) if texts else {}
        return {name: _like(present.get(name), name, text) for name, text in texts.items()}

    def _present_values(self, step: str | None) -> JsonObject:
        task = replay([unnumbered(entry) for entry in self.client.events(self.task_id)])
        aim = step or (task.request.call if task.request else None)
        calls = [task.calls[call] for turn in task.loop.turns for call in turn.calls]
        aimed_at = [call for call in calls if aim in (call.id, call.tool)]
        return aimed_at[-1].arguments if aimed_at else task.values.data


def _like(present: Json, name: str, text: str) -> Json:
    # With nothing to go by it stays text, which loses nothing; the schema refuses a wrong type.
    if present is None or isinstance(present, str):
        return text
    if isinstance(value := json_or_text(text), str):
        detail = f"{name} takes a value like its present one, {spelled(present)}, and not {text!r}"
        raise Refusal("invalid", detail)
    return value
