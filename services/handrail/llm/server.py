"""One configured model: its endpoints, and how much of a prompt it can take."""

import asyncio
import random
import time

from handrail.config import Model
from handrail.http_client import HttpClient
from handrail.llm.endpoint import Endpoint, OnText
from handrail.llm.errors import ModelError
from handrail.llm.finish import meaning
from handrail.llm.openai import OpenAI
from handrail.llm.tgi import Tgi
from handrail.llm.wire import MOST_TOKENS, Completion, Prompt, tidy

SHUN_FOR = 2.0
TRIES_WHEN_BUSY = 3
_ASCII = bytes(range(128))


class TooLong(Exception):
    """`share` of the prompt would fit."""

    def __init__(self, message: str, share: float) -> None:
        super().__init__(message)
        self.share = share


class ModelServer:
    def __init__(self, name: str, model: Model, http_client: HttpClient) -> None:
        self.name, self.model = name, model
        self.tgi = model.kind == "tgi"
        self.protocol = model.protocol or ("json" if self.tgi else "native")
        self._endpoints = [
            (Tgi if self.tgi else OpenAI)(model, url, http_client) for url in model.urls
        ]

    async def complete(self, prompt: Prompt, on_text: OnText | None = None) -> Completion:
        """Raises ModelError or TooLong."""
        for tries in range(1, TRIES_WHEN_BUSY):
            try:
                return await self._complete_on_any(prompt, on_text)
            except ModelError as error:
                if error.remedy != "wait" or error.retry_after:
                    raise
            # The throttle has just tightened, so a short overload needs no trip to the journal.
            await asyncio.sleep(random.uniform(0.05, 0.15) * tries)
        return await self._complete_on_any(prompt, on_text)

    async def faults(self) -> list[str]:
        """What is wrong with the endpoints, as far as can be told without generating."""
        found = await asyncio.gather(*(e.reach() for e in self._endpoints), return_exceptions=True)
        return [str(result) for result in found if isinstance(result, Exception)]

    async def _complete_on_any(self, prompt: Prompt, on_text: OnText | None) -> Completion:
        untried, failures = list(self._endpoints), []
        while untried:
            now = time.monotonic()
            endpoint = min(untried, key=lambda e: (e.down_until > now, e.load))
            untried.remove(endpoint)
            endpoint.load += 1
            try:
                return await self._complete_on(endpoint, prompt, on_text)
            except ModelError as error:
                if error.remedy in ("shrink", "retry"):
                    endpoint.forget()
                if error.remedy == "shrink":
                    raise TooLong(str(error), 0.8) from error
                if error.remedy not in ("retry", "wait"):
                    raise
                if error.remedy == "retry":
                    endpoint.down_until = time.monotonic() + SHUN_FOR
                failures.append(error)
            finally:
                endpoint.load -= 1
        # While one endpoint is only busy, the model is not down.
        raise next((error for error in failures if error.remedy == "wait"), failures[-1])

    async def _complete_on(
        self, endpoint: Endpoint, prompt: Prompt, on_text: OnText | None
    ) -> Completion:
        max_tokens = self.model.max_tokens
        if window := await endpoint.window():
            max_tokens = min(max_tokens, window.total // 4)
            budget = min(window.input, window.total - max_tokens)
            if (
                prompt.size > budget
                and (tokens := await endpoint.count(prompt) or estimate(prompt)) > budget
            ):
                raise TooLong(f"the prompt has {tokens} tokens, and {budget} fit", budget / tokens)
        stop = prompt.constraints.stop
        show = on_text and (lambda text: on_text(tidy(text, stop)[0]))
        async with endpoint.throttle.slot():
            began = time.monotonic()
            completion = await endpoint.complete(prompt, max_tokens, show)
        completion.text, stopped = tidy(completion.text, stop)
        if stopped and not completion.calls and meaning(completion.finish or "") == "limit":
            completion.finish = "stop"  # Only what ran on past the stop string was cut off.
        completion.prompt_tokens = _credible(completion.prompt_tokens)
        completion.completion_tokens = _credible(completion.completion_tokens)
        completion.took = round((time.monotonic() - began) * 1000)
        return completion


def _credible(tokens: int) -> int:
    """Zero is for not known. Any other count goes into budgets."""
    return tokens if 0 <= tokens <= MOST_TOKENS else 0


def estimate(prompt: Prompt) -> int:
    """On the high side: digits are often a token each, and Chinese characters more than one."""
    data = prompt.messages + bytes(prompt.constraints.encoded_tools)
    wide = len(data.translate(None, _ASCII))
    digits = len(data) - len(data.translate(None, b"0123456789"))
    return (len(data) - wide - digits) // 3 + digits + wide * 2 // 3
