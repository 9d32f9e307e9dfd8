"""What a later release has stored is left alone, never guessed at."""

from pydantic import ValidationError

from handrail.api.messages import Refusal
from handrail.api.responses import TaskView

FORMAT = 1


class NewerFormat(Refusal):
    def __init__(self, why: object) -> None:
        super().__init__("newer_format", f"a later release of Handrail wrote this task ({why})")


def read_view(stored: bytes) -> TaskView:
    try:
        return TaskView.model_validate_json(stored)
    except ValidationError:
        raise NewerFormat("its view has something unknown") from None
