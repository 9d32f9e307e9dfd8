"""Reads a server's reply, whole or as a stream of events, into a `Completion`.

The reader is lenient, because many servers only roughly follow OpenAI's format.
"""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from handrail.llm import errors, finish
from handrail.llm.errors import ModelError
from handrail.llm.fragments import AmbiguousStream, Fragment, StreamedCalls
from handrail.llm.tgi import replies as tgi_replies
from handrail.llm.wire import Completion
from handrail.util.json import MAX_PAYLOAD_BYTES, Json, JsonObject, as_text
from handrail.util.text import shorten


class _WireCall(Struct):
    function: JsonObject | None = None
    index: int | None = None
    id: str | int | None = None


class _Part(Struct):
    type: str = "text"
    text: str = ""
    refusal: str | None = None


class _Message(Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    # Some servers stream a call without a list.
    tool_calls: list[_WireCall] | _WireCall | None = None
    function_call: JsonObject | None = None  # This is OpenAI's older form of a call.

    @property
    def calls(self) -> list[_WireCall]:
        if isinstance(self.tool_calls, _WireCall):
            return [self.tool_calls]
        if self.tool_calls:
            return self.tool_calls
        legacy = self.function_call
        return [_WireCall(legacy)] if legacy and any(legacy.values()) else []


class _Choice(Struct):
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None
    native_finish_reason: str | None = None  # OpenRouter passes on the vendor's reason here.
    error: Json = None


class _TokenCounts(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _ChatCompletion(Struct):
    choices: list[_Choice] | None = None
    usage: _TokenCounts | None = None


class ReplyReader:
    """Accumulates the payloads of one reply, and decides whether the reply is complete."""

    def __init__(self, api_key: str | None = None) -> None:
        self._api_key = api_key
        self.completion = Completion()
        self.saw_done = False  # Whether the stream's closing `[DONE]` event has arrived.
        self._fragments = StreamedCalls()
        self._size_of_calls = 0

    def add(self, payload: Json, streamed: bool) -> None:
        """Adds a whole reply, or one event of a stream.

        Raises ModelError if the payload reports an error, and ValueError if it is malformed.
        """
        completion = self.completion
        completion.streamed = streamed
        match payload:
            case {"error": error} if error:
                raise errors.from_event(error, self._api_key)
            case {"object": "error"}:  # Older vLLM and SGLang report errors in this form.
                raise errors.from_event(payload, self._api_key)
            case {"choices": _} | {"usage": _}:
                self._add_chat(msgspec.convert(payload, _ChatCompletion))
            case _:
                tgi_replies.add_generated(completion, payload)
        size = len(completion.text) + len(completion.refusal) + self._size_of_calls
        if size > MAX_PAYLOAD_BYTES:  # The server may be ignoring the token limit.
            raise ModelError(f"the reply is over {MAX_PAYLOAD_BYTES} characters", "be_brief")

    def add_headers(self, headers: Mapping[str, str]) -> None:
        """Adds the token count from the reply's HTTP headers, if they have one."""
        tgi_replies.add_prompt_tokens(self.completion, headers)

    def finished(self, max_tokens: int | None = None) -> Completion:
        """Returns the whole reply. Raises ModelError if the server broke it off."""
        completion = self.completion
        try:
            completion.calls += self._fragments.assembled()
        except AmbiguousStream:
            completion.ambiguous = True
        reason, calls = completion.finish, completion.calls
        if reason is None and not self.saw_done:
            raise ModelError("the reply ended before it was finished", "retry")
        if reason and finish.meaning(reason) == "broken":
            detail = f"the server broke off the reply (finish reason {shorten(reason, 80)!r})"
            raise ModelError(detail, "retry")
        # Some servers end a stream without a finish reason. Then only a single call can be
        # trusted, because its JSON shows whether it is complete.
        if reason is None and not (len(calls) == 1 and calls[0]["arguments"] is not None):
            completion.ambiguous = True
        if completion.streamed and not calls and finish.meaning(reason or "") == "calls":
            completion.ambiguous = True
        # A reply that used all of `max_tokens` may be cut off whatever its finish reason, because
        # vLLM reports `tool_calls` for a call that it cut off, and may even close the call's JSON.
        at_limit = completion.completion_tokens == max_tokens
        if at_limit and (calls or completion.ambiguous or not reason):
            completion.record_finish_reason("length")
        if completion.finish and finish.meaning(completion.finish) in ("limit", "withheld"):
            completion.ambiguous = False  # The reason explains any fragment that is missing.
        return completion

    def _add_chat(self, chat: _ChatCompletion) -> None:
        completion = self.completion
        if chat.usage:
            completion.prompt_tokens = chat.usage.prompt_tokens or 0
            completion.completion_tokens = chat.usage.completion_tokens or 0
        for choice in (chat.choices or ())[:1]:
            if choice.error:
                raise errors.from_event(choice.error, self._api_key)
            message = choice.delta if completion.streamed else choice.message
            self._add_message(message or choice.message or choice.delta or _Message())
            if choice.message and not completion.streamed:
                # A reply that was not streamed needs no finish reason: HTTP shows that it is whole.
                completion.finish = ""
            completion.record_finish_reason(choice.finish_reason)
            # Prefer the model vendor's own reason if it is not a normal ending, because a gateway
            # may report `stop` for a reason that it does not recognise.
            if finish.meaning(choice.native_finish_reason or "") not in ("done", "calls"):
                completion.record_finish_reason(choice.native_finish_reason)

    def _add_message(self, message: _Message) -> None:
        completion, calls = self.completion, message.calls
        content = message.content
        parts = content if isinstance(content, list) else [_Part(text=content or "")]
        completion.text += "".join(part.text for part in parts if part.type == "text")
        completion.refusal += message.refusal or "".join(part.refusal or "" for part in parts)
        for position, call in enumerate(calls):
            function = call.function or {}
            if not completion.streamed:
                completion.calls.append(function)
                self._size_of_calls += len(as_text(function))
                continue
            fields = call.id, function.get("name"), function.get("arguments")
            id_, name, arguments = ("" if value is None else as_text(value) for value in fields)
            if id_ or name or arguments:
                index = position if call.index is None and len(calls) > 1 else call.index
                self._fragments.add(Fragment(id_, index, name, arguments))
                self._size_of_calls += len(id_) + len(name) + len(arguments)
