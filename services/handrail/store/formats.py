"""Detects data that a later release has stored, so that this release does not misread it."""

from pydantic import ValidationError

from handrail.api.messages import Refusal
from handrail.api.responses import TaskView

FORMAT = 1  # The version of the journal's format that this release writes.


class NewerFormat(Refusal):
    """A task's journal, flow or view has something that this release does not know."""

    def __init__(self, cause: object) -> None:
        super().__init__("newer_format", f"a later release of Handrail wrote this task ({cause})")


def read_view(stored: bytes) -> TaskView:
    """Decodes a stored view. Raises NewerFormat."""
    try:
        return TaskView.model_validate_json(stored)
    except ValidationError:
        raise NewerFormat("its view has an unknown field or value") from None
