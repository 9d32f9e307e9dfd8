"""Talks to model servers: turns a task into a model request, and the reply into an event.

`Models` is the entry point. It builds a prompt (`prompt`, `transcript`) in one of the `protocols`,
and sends it through the model's `server` to an `endpoint`. The protocol then parses the reply.
"""

from handrail.llm.models import Models
from handrail.llm.prompt import replay_prompt, replay_prompts

__all__ = ["Models", "replay_prompt", "replay_prompts"]
