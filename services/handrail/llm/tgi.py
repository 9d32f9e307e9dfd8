"""Text Generation Inference, 2.0 to 3.3."""

import re
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

from handrail.core.values import Json, JsonObject, parse
from handrail.llm.endpoint import Endpoint, OnText, Window, streaming
from handrail.llm.errors import ModelError
from handrail.llm.wire import Completion, Prompt

if TYPE_CHECKING:
    from jinja2 import Template

# `/generate` adds the first token itself, and a second one harms the model's output.
_FIRST_TOKEN = re.compile(r"\A(<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>)")
_CHAT_GRAMMAR, _CHAT_TOKENIZE = (2, 1), (2, 3)


class Tgi(Endpoint):
    _info: JsonObject | None = None

    def chat_body(self, prompt: Prompt) -> JsonObject:
        # Any other name is taken for a LoRA adapter's.
        return super().chat_body(prompt) | {"model": self.model.name or "tgi"}

    async def window(self) -> Window | None:
        info = await self._read_info()
        longest = info.get("max_input_tokens") or info.get("max_input_length")
        return Window(info["max_total_tokens"], longest) if longest else None

    async def count(self, prompt: Prompt) -> int | None:
        if await self._has(_CHAT_TOKENIZE):
            counted = await self.look("chat_tokenize", self.chat_body(prompt))
            return len(counted["tokenize_response"]) if counted else None
        # With no template to apply, the JSON around each message stands in for its markers.
        text = prompt.messages + bytes(prompt.constraints.encoded_tools)
        tokens = await self.look("tokenize", {"inputs": text.decode()})
        return len(tokens) if tokens else None

    async def complete(self, prompt: Prompt, max_tokens: int, on_text: OnText | None) -> Completion:
        schema, tools = prompt.constraints.schema, prompt.constraints.tools
        grammar = {"type": "json", "value": schema} if schema else None
        if not tools and (
            self.model.route == "generate" or (grammar and not await self._has(_CHAT_GRAMMAR))
        ):
            return await self._generate(prompt, max_tokens, grammar, on_text)
        on_text = None if tools else on_text  # Streamed calls are garbled in most versions.
        body = self.chat_body(prompt) | {"max_tokens": max_tokens, "response_format": grammar}
        body |= streaming(on_text) | self.model.extra_body
        return await self.generate("v1/chat/completions", body, on_text)

    async def _generate(
        self, prompt: Prompt, max_tokens: int, grammar: Json, on_text: OnText | None
    ) -> Completion:
        temperature = self.model.temperature
        parameters = {
            "max_new_tokens": max_tokens,
            "details": True,
            "do_sample": temperature > 0,
            "temperature": temperature or None,  # Zero is refused here.
            "stop": prompt.constraints.stop,
            "grammar": grammar,
            **self.model.extra_body,
        }
        body = {
            "inputs": _FIRST_TOKEN.sub("", await self._templated(prompt)),
            "parameters": {name: value for name, value in parameters.items() if value is not None},
        }
        return await self.generate("generate_stream" if on_text else "generate", body, on_text)

    async def _templated(self, prompt: Prompt) -> str:
        if self.model.chat_template:
            try:
                return self._template.render(
                    messages=parse(prompt.messages), add_generation_prompt=True
                )
            except Exception as error:
                raise ModelError(f"chat_template: {error}", "none") from error
        if counted := await self.look("chat_tokenize", self.chat_body(prompt)):
            return str(counted["templated_text"])
        detail = "this TGI needs chat_template, the path of the model's tokenizer_config.json"
        raise ModelError(detail, "none")

    @cached_property
    def _template(self) -> "Template":
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def raise_exception(message: str) -> NoReturn:
            raise ValueError(message)

        assert self.model.chat_template
        config = parse(self.model.chat_template.read_bytes())
        source = config["chat_template"]
        if isinstance(source, list):
            source = next(entry["template"] for entry in source if entry["name"] == "default")
        tokens = {
            k: v["content"] if isinstance(v, dict) else v
            for k, v in config.items()
            if k.endswith("_token")
        }
        # The settings that Transformers renders these templates with.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        return sandbox.from_string(source, tokens | {"raise_exception": raise_exception})

    async def _has(self, since: tuple[int, int]) -> bool:
        version = re.findall(r"\d+", (await self._read_info()).get("version", ""))
        return not version or tuple(map(int, version[:2])) >= since

    async def _read_info(self) -> JsonObject:
        if self._info is None:
            self._info = await self.look("info") or {}
        return self._info
