"""Classifies the finish reasons that servers give for a reply."""

from typing import Literal, TypeAlias

Meaning: TypeAlias = Literal["done", "calls", "limit", "withheld", "broken"]
"""How a reply ended. Only a reply that is `done`, or that ends in `calls`, can be used.

limit: The reply was cut off at a token limit.
withheld: The server stopped the reply because of its content.
broken: The server failed, or gave a reason that is not listed here.
"""

# Most servers use OpenAI's reasons, but some have their own, such as Together's `eos` and TGI's
# `eos_token` and `stop_sequence`. Gateways may pass on the reasons of Anthropic, Bedrock, Gemini,
# Cohere and OpenAI's Responses API unchanged.
_REASONS: dict[Meaning, tuple[str, ...]] = {
    "done": ("stop", "eos", "eos_token", "stop_sequence", "end_turn", "complete", "completed"),
    "calls": ("tool_calls", "tool_call", "tool_use", "function_call"),
    "limit": ("length", "model_length", "max_tokens", "model_context_window_exceeded"),
    # The model's own output causes these, so they must not count as failures of the server.
    "withheld": (
        *("content_filter", "content_filtered", "guardrail_intervened", "refusal", "sensitive"),
        *("safety", "recitation", "blocklist", "prohibited_content", "spii"),
        *("repetition", "malformed_function_call"),
    ),
}
_MEANINGS = {reason: meaning for meaning, reasons in _REASONS.items() for reason in reasons}


def meaning(reason: str) -> Meaning:
    """Returns what a finish reason means. An unknown reason counts as a broken reply."""
    return _MEANINGS.get(reason.lower(), "broken")
