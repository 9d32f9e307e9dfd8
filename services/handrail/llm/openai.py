"""vLLM, llama.cpp, Ollama and hosted services. Each tells its limits in its own way, if at all."""

from handrail.llm.endpoint import UNUSABLE, Endpoint, OnText, Window, streaming
from handrail.llm.wire import Completion, Prompt, is_size
from handrail.util.json import Json

_OLLAMA_DEFAULT = 4096


class OpenAI(Endpoint):
    _server: str | None = None

    async def reach(self) -> None:
        await self._listed()

    async def find_window(self) -> Window | None:
        if (listed := await self._listed()) is None:
            return None
        for model in listed:
            match model:
                case {"id": name, "max_model_len": size} if is_size(size) and name == (
                    self.model.name or name
                ):
                    self._server = "vllm"
                    return Window(size, size)
        match await self.look("props"):
            case {"default_generation_settings": {"n_ctx": size}} if is_size(size):
                self._server = "llama.cpp"
                return Window(size, size)
        # Ollama cuts an over-long prompt without a word, and knows its size once it has loaded.
        match await self.look("api/ps"):
            case {"models": list()}:
                pass
            case _:
                return None
        await self.look("api/generate", {"model": self.model.name}, UNUSABLE)  # Only loads it.
        size = self._loaded_size(await self.look("api/ps")) or _OLLAMA_DEFAULT
        return Window(size, size)

    async def count(self, prompt: Prompt) -> int | None:
        counted = None
        if self._server == "vllm":
            counted = await self.look(
                "tokenize", self.chat_body(prompt) | {"stop": None, "temperature": None}
            )
        elif self._server == "llama.cpp":
            match await self.look("apply-template", self.chat_body(prompt)):
                case {"prompt": str(text)}:
                    counted = await self.look("tokenize", {"content": text, "add_special": True})
        match counted:
            case {"tokens": list(tokens)}:
                return len(tokens)
        return None

    async def complete(self, prompt: Prompt, max_tokens: int, on_text: OnText | None) -> Completion:
        body = self.chat_body(prompt) | {"max_tokens": max_tokens} | streaming(on_text)
        if schema := prompt.constraints.schema:
            named = {"name": "reply", "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        return await self.generate(
            f"{self.api}chat/completions", body | self.model.extra_body, on_text
        )

    async def _listed(self) -> list[Json] | None:
        match await self.look(f"{self.api}models", failing_on=UNUSABLE):
            case {"data": list(listed)}:
                return listed
        return None

    def _loaded_size(self, status: Json) -> int | None:
        loaded = status.get("models") if isinstance(status, dict) else None
        for model in loaded if isinstance(loaded, list) else ():
            match model:
                case {"name": str(name), "context_length": size} if is_size(size):
                    if self.model.name in (name, name.removesuffix(":latest")):
                        return size
        return None
