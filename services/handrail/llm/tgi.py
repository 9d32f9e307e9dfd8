"""Text Generation Inference, 2.0 to 3.3."""

import re
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

from handrail.llm.endpoint import UNUSABLE, Endpoint, OnText, Window, streaming
from handrail.llm.errors import ModelError
from handrail.llm.wire import Completion, Prompt, is_size
from handrail.util.json import Json, JsonObject, parse

if TYPE_CHECKING:
    from jinja2 import Template

# `/generate` adds the first token itself, and a second one harms the model's output.
_FIRST_TOKEN = re.compile(r"\A(<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>)")
_CHAT_GREEDY, _CHAT_GRAMMAR, _CHAT_TOKENIZE = (2, 0, 2), (2, 1, 0), (2, 3, 0)


class Tgi(Endpoint):
    _info: JsonObject | None = None

    def chat_body(self, prompt: Prompt) -> JsonObject:
        # Any other name is taken for a LoRA adapter's.
        return super().chat_body(prompt) | {"model": self.model.name or "tgi"}

    def forget(self) -> None:
        super().forget()
        self._info = None

    async def reach(self) -> None:
        await self._read_info()
        if self.model.route == "generate" or self.model.chat_template:
            await self._templated(Prompt(b'[{"role":"user","content":"Hello."}]'))

    async def find_window(self) -> Window | None:
        info = await self._read_info()
        match info:
            case {"max_concurrent_requests": int(places)} if places > 0:
                self.throttle.cap(places)
        total = info.get("max_total_tokens")
        longest = info.get("max_input_tokens") or info.get("max_input_length") or total
        return Window(total, longest) if is_size(total) and is_size(longest) else None

    async def count(self, prompt: Prompt) -> int | None:
        if await self._has(_CHAT_TOKENIZE):
            counted = await self.look("chat_tokenize", self.chat_body(prompt))
        else:
            # With no template to apply, the JSON around each message stands in for its markers.
            text = prompt.messages + bytes(prompt.constraints.encoded_tools)
            counted = await self.look("tokenize", {"inputs": text.decode()})
        match counted:
            case {"tokenize_response": list(tokens)} | list(tokens):
                return len(tokens)
        return None

    async def complete(self, prompt: Prompt, max_tokens: int, on_text: OnText | None) -> Completion:
        schema, tools = prompt.constraints.schema, prompt.constraints.tools
        grammar = {"type": "json", "value": schema} if schema else None
        chat_lacks_grammar = grammar and not await self._has(_CHAT_GRAMMAR)
        if self.model.route == "generate" or (chat_lacks_grammar and self.model.chat_template):
            return await self._generate(prompt, max_tokens, grammar, on_text)
        on_text = None if tools else on_text  # Streamed calls are garbled in most versions.
        body = self.chat_body(prompt) | {"max_tokens": max_tokens} | streaming(on_text)
        if not chat_lacks_grammar:
            body["response_format"] = grammar
        if not await self._has(_CHAT_GREEDY):
            body["temperature"] = self.model.temperature or 0.01
        return await self.generate("v1/chat/completions", body | self.model.extra_body, on_text)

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
        failures = (*UNUSABLE, 413, 422, 500)
        match await self.look("chat_tokenize", self.chat_body(prompt), failures):
            case {"templated_text": str(text)}:
                return text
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

    async def _has(self, since: tuple[int, int, int]) -> bool:
        version = re.findall(r"[0-9]{1,9}", str((await self._read_info()).get("version")))
        return not version or tuple(map(int, version[:3])) >= since

    async def _read_info(self) -> JsonObject:
        if self._info is None:
            info = await self.look("info", failing_on=UNUSABLE)
            self._info = info if isinstance(info, dict) else {}
        return self._info
