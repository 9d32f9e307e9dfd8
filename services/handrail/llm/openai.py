"""Talks to OpenAI-compatible servers: vLLM, llama.cpp, Ollama and hosted services."""

from handrail.llm.endpoint import (
    SERVER_UNUSABLE_STATUSES,
    ContextWindow,
    Endpoint,
    OnText,
    stream_options,
)
from handrail.llm.wire import Completion, Prompt, is_context_size
from handrail.util.json import Json

_OLLAMA_DEFAULT_CONTEXT_TOKENS = 4096


class OpenAIEndpoint(Endpoint):
    """Uses OpenAI's chat completions, and each server's own routes to learn its limits."""

    _software: str | None = None  # "vllm" or "llama.cpp", if detected. Both can count tokens.

    async def check(self) -> None:
        await self._list_models()

    async def fetch_context_window(self) -> ContextWindow | None:
        if (models := await self._list_models()) is None:
            return None
        for model in models:
            match model:
                case {"id": name, "max_model_len": size} if is_context_size(size):
                    if not self.model.name or name == self.model.name:
                        self._software = "vllm"
                        return ContextWindow(size, size)
        match await self.probe("props"):
            case {"default_generation_settings": {"n_ctx": size}} if is_context_size(size):
                self._software = "llama.cpp"
                return ContextWindow(size, size)
        return await self._fetch_ollama_window()

    async def _fetch_ollama_window(self) -> ContextWindow | None:
        """Returns Ollama's context window, or None if the server is not Ollama.

        Ollama silently truncates a prompt that is too long, so its window is guessed if need be.
        """
        match await self.probe("api/ps"):
            case {"models": list()}:
                pass
            case _:
                return None
        # Ollama gives the size only for a loaded model. A request with no prompt just loads it.
        await self.probe("api/generate", {"model": self.model.name}, SERVER_UNUSABLE_STATUSES)
        status = await self.probe("api/ps")
        size = self._ollama_context_size(status) or _OLLAMA_DEFAULT_CONTEXT_TOKENS
        return ContextWindow(size, size)

    async def count_tokens(self, prompt: Prompt) -> int | None:
        tokenized = None
        if self._software == "vllm":
            tokenized = await self.probe(
                "tokenize", self.chat_body(prompt) | {"stop": None, "temperature": None}
            )
        elif self._software == "llama.cpp":
            match await self.probe("apply-template", self.chat_body(prompt)):
                case {"prompt": str(text)}:
                    tokenized = await self.probe("tokenize", {"content": text, "add_special": True})
        match tokenized:
            case {"tokens": list(tokens)}:
                return len(tokens)
        return None

    async def complete(self, prompt: Prompt, max_tokens: int, on_text: OnText | None) -> Completion:
        body = self.chat_body(prompt) | {"max_tokens": max_tokens} | stream_options(on_text)
        if schema := prompt.constraints.schema:
            named_schema = {"name": "reply", "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": named_schema}
        return await self.generate(
            f"{self.api_prefix}chat/completions", body | self.model.extra_body, on_text
        )

    async def _list_models(self) -> list[Json] | None:
        """Returns the models that the server lists, or None if it has no such list."""
        match await self.probe(f"{self.api_prefix}models", raise_on=SERVER_UNUSABLE_STATUSES):
            case {"data": list(models)}:
                return models
        return None

    def _ollama_context_size(self, status: Json) -> int | None:
        """Returns the model's context size from Ollama's `/api/ps`, or None if it is not there."""
        loaded = status.get("models") if isinstance(status, dict) else None
        for model in loaded if isinstance(loaded, list) else ():
            match model:
                case {"name": str(name), "context_length": size} if is_context_size(size):
                    if self.model.name in (name, name.removesuffix(":latest")):
                        return size
        return None
