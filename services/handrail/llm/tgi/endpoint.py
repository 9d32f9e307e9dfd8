"""Adapts model requests to what each version of TGI accepts."""

import re
from functools import cached_property
from typing import TYPE_CHECKING

from handrail.llm.capabilities import Capabilities
from handrail.llm.endpoint import (
    SERVER_UNUSABLE_STATUSES,
    ContextWindow,
    Endpoint,
    OnText,
    stream_options,
)
from handrail.llm.errors import ModelError
from handrail.llm.tgi.chat_template import load_chat_template
from handrail.llm.wire import Completion, Prompt, is_context_size
from handrail.util.json import Json, JsonObject, parse

if TYPE_CHECKING:
    from jinja2 import Template

# A beginning-of-sequence token is removed from the prompt, because `/generate` adds one itself, and
# a second one harms the output.
_BOS_TOKEN = re.compile(r"\A(<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>)")

# Each of these is the first version of TGI whose chat routes have that feature.
_ZERO_TEMPERATURE_SINCE = (2, 0, 2)
_GRAMMAR_SINCE = (2, 1, 0)
_CHAT_TOKENIZE_SINCE = (2, 3, 0)


class TgiEndpoint(Endpoint):
    """Talks to one TGI server, whose version and limits it reads from `/info`."""

    capabilities = Capabilities(
        default_protocol="json",
        accepts_any_schema_root=False,
        resolves_tool_refs=False,
        keeps_call_ids=False,
        # When no tool fits, TGI may generate again without the tools, and count only that pass.
        counts_tool_tokens=False,
        no_match_tools=frozenset({"notify_error", "no_tool"}),  # Only older versions add these.
    )

    _info: JsonObject | None = None

    def chat_body(self, prompt: Prompt) -> JsonObject:
        # TGI takes any name other than "tgi" for the name of a LoRA adapter.
        return super().chat_body(prompt) | {"model": self.model.name or "tgi"}

    def clear_cached_limits(self) -> None:
        super().clear_cached_limits()
        self._info = None

    async def check(self) -> None:
        await self._server_info()
        if self.model.route == "generate" or self.model.chat_template:
            await self._apply_chat_template(Prompt(b'[{"role":"user","content":"Hello."}]'))

    async def fetch_context_window(self) -> ContextWindow | None:
        info = await self._server_info()
        match info:
            case {"max_concurrent_requests": int(max_requests)} if max_requests > 0:
                self.throttle.set_server_limit(max_requests)
        total = info.get("max_total_tokens")
        max_input = info.get("max_input_tokens") or info.get("max_input_length") or total
        if is_context_size(total) and is_context_size(max_input):
            return ContextWindow(total, max_input)
        return None

    async def count_tokens(self, prompt: Prompt) -> int | None:
        if await self._is_at_least(_CHAT_TOKENIZE_SINCE):
            tokenized = await self.probe("chat_tokenize", self.chat_body(prompt))
        else:
            # `/tokenize` applies no chat template. The JSON around each message stands in for
            # the template's markers.
            text = prompt.messages + bytes(prompt.constraints.encoded_tools)
            tokenized = await self.probe("tokenize", {"inputs": text.decode()})
        match tokenized:
            case {"tokenize_response": list(tokens)} | list(tokens):
                return len(tokens)
        return None

    async def complete(self, prompt: Prompt, max_tokens: int, on_text: OnText | None) -> Completion:
        schema, tools = prompt.constraints.schema, prompt.constraints.tools
        grammar = {"type": "json", "value": schema} if schema else None
        chat_lacks_grammar = grammar and not await self._is_at_least(_GRAMMAR_SINCE)
        if self.model.route == "generate" or (chat_lacks_grammar and self.model.chat_template):
            return await self._complete_as_text(prompt, max_tokens, grammar, on_text)
        if tools:
            on_text = None  # Do not stream, because most versions of TGI garble streamed calls.
        body = self.chat_body(prompt) | {"max_tokens": max_tokens} | stream_options(on_text)
        if not chat_lacks_grammar:
            body["response_format"] = grammar
        if not await self._is_at_least(_ZERO_TEMPERATURE_SINCE):
            body["temperature"] = self.model.temperature or 0.01
        return await self.generate("v1/chat/completions", body | self.model.extra_body, on_text)

    async def _complete_as_text(
        self, prompt: Prompt, max_tokens: int, grammar: Json, on_text: OnText | None
    ) -> Completion:
        """Completes the prompt through `/generate`, which takes text instead of messages."""
        temperature = self.model.temperature
        parameters = {
            "max_new_tokens": max_tokens,
            "details": True,
            "do_sample": temperature > 0,
            "temperature": temperature or None,  # This route refuses a temperature of zero.
            "stop": prompt.constraints.stop,
            "grammar": grammar,
            **self.model.extra_body,
        }
        body = {
            "inputs": _BOS_TOKEN.sub("", await self._apply_chat_template(prompt)),
            # TGI refuses null for several parameters.
            "parameters": {name: value for name, value in parameters.items() if value is not None},
        }
        return await self.generate("generate_stream" if on_text else "generate", body, on_text)

    async def _apply_chat_template(self, prompt: Prompt) -> str:
        """Renders the messages as text, with the configured template or else with the server's."""
        if self.model.chat_template:
            try:
                return self._chat_template.render(
                    messages=parse(prompt.messages), add_generation_prompt=True
                )
            except Exception as error:
                raise ModelError(f"chat_template: {error}", "none") from error
        error_statuses = (*SERVER_UNUSABLE_STATUSES, 413, 422, 500)
        match await self.probe("chat_tokenize", self.chat_body(prompt), error_statuses):
            case {"templated_text": str(text)}:
                return text
        detail = "this TGI needs chat_template, the path of the model's tokenizer_config.json"
        raise ModelError(detail, "none")

    @cached_property
    def _chat_template(self) -> "Template":
        assert self.model.chat_template
        return load_chat_template(self.model.chat_template)

    async def _is_at_least(self, version: tuple[int, int, int]) -> bool:
        """Returns True if the server has this version or a later one, or reports no version."""
        numbers = re.findall(r"[0-9]{1,9}", str((await self._server_info()).get("version")))
        return not numbers or tuple(map(int, numbers[:3])) >= version

    async def _server_info(self) -> JsonObject:
        if self._info is None:
            info = await self.probe("info", raise_on=SERVER_UNUSABLE_STATUSES)
            self._info = info if isinstance(info, dict) else {}
        return self._info
