"""Model servers: turns a task into a request, and the reply into an event."""

from handrail.llm.models import Models
from handrail.llm.prompt import replay_prompt, replay_prompts

__all__ = ["Models", "replay_prompt", "replay_prompts"]
