"""vLLM, llama.cpp, Ollama and hosted services. Each tells its limits in its own way, if at all."""

from handrail.llm.endpoint import Endpoint, OnText, Window, streaming
from handrail.llm.wire import Completion, Prompt

_OLLAMA_DEFAULT = 4096


class OpenAI(Endpoint):
    _server: str | None = None

    async def window(self) -> Window | None:
        name = self.model.name
        match await self.look(f"{self.api}models"):
            case {"data": [*listed]}:
                pass
            case _:
                return None
        sizes = {m.get("id"): m.get("max_model_len") for m in listed if isinstance(m, dict)}
        if isinstance(size := sizes.get(name or next(iter(sizes), None)), int):
            self._server = "vllm"
            return Window(size, size)
        match await self.look("props"):
            case {"default_generation_settings": {"n_ctx": int(size)}}:
                self._server = "llama.cpp"
                return Window(size, size)
        # Ollama cuts an over-long prompt without a word, and knows its size once it has loaded.
        match await self.look("api/ps"):
            case {"models": [*loaded]}:
                sizes = {m.get("name"): m.get("context_length") for m in loaded}
                found = sizes.get(name) or sizes.get(f"{name}:latest")
                return Window(
                    found or _OLLAMA_DEFAULT, found or _OLLAMA_DEFAULT, settled=bool(found)
                )
        return None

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
        return len(counted["tokens"]) if isinstance(counted, dict) and "tokens" in counted else None

    async def complete(self, prompt: Prompt, max_tokens: int, on_text: OnText | None) -> Completion:
        body = self.chat_body(prompt) | {"max_tokens": max_tokens} | streaming(on_text)
        if schema := prompt.constraints.schema:
            named = {"name": "reply", "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        return await self.generate(
            f"{self.api}chat/completions", body | self.model.extra_body, on_text
        )
