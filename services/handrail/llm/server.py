"""Sends a prompt to the least loaded of a model's URLs, after checking that the prompt fits."""

import asyncio
import random
import time

from handrail.config import Model
from handrail.http_client import HttpClient
from handrail.llm.endpoint import Endpoint, OnText
from handrail.llm.errors import ModelError
from handrail.llm.finish import meaning
from handrail.llm.server_kinds import ENDPOINTS
from handrail.llm.wire import MAX_TOKEN_COUNT, Completion, Prompt, tidy

DOWN_SECONDS = 2.0  # How long an endpoint that has failed is tried last.
MAX_ATTEMPTS_WHEN_BUSY = 3
_ASCII = bytes(range(128))


class TooLong(Exception):
    """Says that a prompt exceeds the context window, and roughly what fraction of it would fit."""

    def __init__(self, message: str, fraction_that_fits: float) -> None:
        super().__init__(message)
        self.fraction_that_fits = fraction_that_fits


class ModelServer:
    """Sends one configured model's requests, and balances them over the model's endpoints."""

    def __init__(self, name: str, model: Model, http_client: HttpClient) -> None:
        self.name = name
        self.model = model
        endpoint_class = ENDPOINTS[model.kind]
        self.capabilities = endpoint_class.capabilities
        self.protocol = model.protocol or self.capabilities.default_protocol
        self._endpoints = [endpoint_class(model, url, http_client) for url in model.urls]

    async def complete(self, prompt: Prompt, on_text: OnText | None = None) -> Completion:
        """Returns the model's reply, retrying briefly if all endpoints are busy.

        Raises ModelError or TooLong.
        """
        for attempt in range(1, MAX_ATTEMPTS_WHEN_BUSY):
            try:
                return await self._complete_on_any(prompt, on_text)
            except ModelError as error:
                if error.remedy != "wait" or error.retry_after:
                    raise
            # The throttle has just lowered its limit, so a quick retry may well succeed. That
            # saves recording the failure in the journal.
            await asyncio.sleep(random.uniform(0.05, 0.15) * attempt)
        return await self._complete_on_any(prompt, on_text)

    async def check(self) -> list[str]:
        """Returns the problems of the endpoints that can be found without generating text."""
        results = await asyncio.gather(
            *(e.check() for e in self._endpoints), return_exceptions=True
        )
        return [str(result) for result in results if isinstance(result, Exception)]

    async def _complete_on_any(self, prompt: Prompt, on_text: OnText | None) -> Completion:
        """Tries the endpoints in turn, the least loaded first and recently failed ones last."""
        untried = list(self._endpoints)
        failures = []
        while untried:
            now = time.monotonic()
            endpoint = min(untried, key=lambda e: (e.down_until > now, e.load))
            untried.remove(endpoint)
            endpoint.load += 1
            try:
                return await self._complete_on(endpoint, prompt, on_text)
            except ModelError as error:
                if error.remedy in ("shrink", "retry"):
                    endpoint.clear_cached_limits()
                if error.remedy == "shrink":
                    raise TooLong(str(error), 0.8) from error
                if error.remedy not in ("retry", "wait"):
                    raise
                if error.remedy == "retry":
                    endpoint.down_until = time.monotonic() + DOWN_SECONDS
                failures.append(error)
            finally:
                endpoint.load -= 1
        # If any endpoint was merely busy, report that, so that the model does not count as down.
        raise next((error for error in failures if error.remedy == "wait"), failures[-1])

    async def _complete_on(
        self, endpoint: Endpoint, prompt: Prompt, on_text: OnText | None
    ) -> Completion:
        max_tokens = self.model.max_tokens
        if window := await endpoint.context_window():
            max_tokens = min(max_tokens, window.total // 4)
            budget = min(window.input, window.total - max_tokens)
            if prompt.size > budget:  # Otherwise it must fit, since a token is at least a byte.
                tokens = await endpoint.count_tokens(prompt) or estimate_tokens(prompt)
                if tokens > budget:
                    message = f"the prompt has {tokens} tokens, and {budget} fit"
                    raise TooLong(message, budget / tokens)
        stop = prompt.constraints.stop
        on_raw_text = on_text and (lambda text: on_text(tidy(text, stop)[0]))
        async with endpoint.throttle.slot():
            started = time.monotonic()
            completion = await endpoint.complete(prompt, max_tokens, on_raw_text)
        completion.text, has_stop_string = tidy(completion.text, stop)
        if has_stop_string and not completion.calls and meaning(completion.finish or "") == "limit":
            completion.finish = "stop"  # The limit cut off only text after the stop string.
        completion.prompt_tokens = _plausible_count(completion.prompt_tokens)
        completion.completion_tokens = _plausible_count(completion.completion_tokens)
        completion.took = round((time.monotonic() - started) * 1000)
        return completion


def _plausible_count(tokens: int) -> int:
    """Returns a server's token count, or 0 (unknown) if it is too absurd to charge to a budget."""
    return tokens if 0 <= tokens <= MAX_TOKEN_COUNT else 0


def estimate_tokens(prompt: Prompt) -> int:
    """Estimates the prompt's tokens, on the high side.

    A digit is often a whole token, and a Chinese character more than one.
    """
    data = prompt.messages + bytes(prompt.constraints.encoded_tools)
    non_ascii = len(data.translate(None, _ASCII))
    digits = len(data) - len(data.translate(None, b"0123456789"))
    return (len(data) - non_ascii - digits) // 3 + digits + non_ascii * 2 // 3
