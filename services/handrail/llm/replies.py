"""Reads a server's reply, whole or as a stream of events, into a `Completion`."""

import msgspec
from msgspec import Struct

from handrail.llm import errors, finish
from handrail.llm.errors import ModelError
from handrail.llm.fragments import AmbiguousStream, Fragment, StreamedCalls
from handrail.llm.wire import Completion
from handrail.util.json import MAX_PAYLOAD_BYTES, Json, JsonObject, as_text
from handrail.util.text import shorten


class _Call(Struct):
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
    tool_calls: list[_Call] | _Call | None = None  # TGI before 3.2 streams one with no list.
    function_call: JsonObject | None = None  # OpenAI's older form.

    @property
    def calls(self) -> list[_Call]:
        if isinstance(self.tool_calls, _Call):
            return [self.tool_calls]
        older = self.function_call
        return self.tool_calls or ([_Call(older)] if older and any(older.values()) else [])


class _Choice(Struct):
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None
    native_finish_reason: str | None = None  # OpenRouter passes on the vendor's own.
    error: Json = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chat(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


class _Token(Struct):
    text: str
    special: bool = False


class _Details(Struct):
    finish_reason: str
    generated_tokens: int = 0
    input_length: int = 0


class _Generated(Struct):
    generated_text: str | None
    token: _Token | None = None
    details: _Details | None = None


class ReplyReader:
    def __init__(self, api_key: str | None = None) -> None:
        self._key = api_key
        self.completion = Completion()
        self.saw_done = False  # Whether the stream's `[DONE]` came.
        self._fragments = StreamedCalls()
        self._size_of_calls = 0

    def add(self, piece: Json, streamed: bool) -> None:
        """Takes a reply or one event. Raises ModelError, or ValueError if it is neither."""
        completion = self.completion
        completion.streamed = streamed
        match piece:
            case {"error": error} if error:
                raise errors.of_event(error, self._key)
            case {"object": "error"}:  # Older vLLM and SGLang.
                raise errors.of_event(piece, self._key)
            case {"choices": _} | {"usage": _}:
                self._add_chat(msgspec.convert(piece, _Chat))
            case _:
                self._add_generated(msgspec.convert(piece, _Generated))
        size = len(completion.text) + len(completion.refusal) + self._size_of_calls
        if size > MAX_PAYLOAD_BYTES:  # The server heeds no token limit.
            raise ModelError(f"the reply is over {MAX_PAYLOAD_BYTES} characters", "be_brief")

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
            why = f"the server broke off the reply (finish reason {shorten(reason, 80)!r})"
            raise ModelError(why, "retry")
        # Some gateways never give a reason, and TGI gives none for its one streamed call. Only a
        # call shows by itself that it is whole.
        if reason is None and not (len(calls) == 1 and calls[0]["arguments"] is not None):
            completion.ambiguous = True
        if completion.streamed and not calls and finish.meaning(reason or "") == "calls":
            completion.ambiguous = True
        # vLLM reports `tool_calls` for a call that it cut off, and may close its JSON.
        at_limit = completion.completion_tokens == max_tokens
        if at_limit and (calls or completion.ambiguous or not reason):
            self._note_finish("length")
        if completion.finish and finish.meaning(completion.finish) in ("limit", "withheld"):
            completion.ambiguous = False  # The reason explains any fragment that is missing.
        return completion

    def _add_chat(self, chat: _Chat) -> None:
        completion = self.completion
        if chat.usage:
            completion.prompt_tokens = chat.usage.prompt_tokens or 0
            completion.completion_tokens = chat.usage.completion_tokens or 0
        for choice in (chat.choices or ())[:1]:
            if choice.error:
                raise errors.of_event(choice.error, self._key)
            said = choice.delta if completion.streamed else choice.message
            self._add_message(said or choice.message or choice.delta or _Message())
            if choice.message and not completion.streamed:
                # Some servers give no reason. HTTP has shown that their reply arrived whole.
                completion.finish = ""
            self._note_finish(choice.finish_reason)
            # A gateway may say `stop` for any reason of the vendor's that it does not know.
            if finish.meaning(choice.native_finish_reason or "") not in ("done", "calls"):
                self._note_finish(choice.native_finish_reason)

    def _add_message(self, said: _Message) -> None:
        completion, calls = self.completion, said.calls
        parts = said.content if isinstance(said.content, list) else [_Part(text=said.content or "")]
        completion.text += "".join(part.text for part in parts if part.type == "text")
        completion.refusal += said.refusal or "".join(part.refusal or "" for part in parts)
        for position, call in enumerate(calls):
            function = call.function or {}
            if not completion.streamed:
                completion.calls.append(function)
                self._size_of_calls += len(as_text(function))
                continue
            given = call.id, function.get("name"), function.get("arguments")
            id_, name, arguments = ("" if value is None else as_text(value) for value in given)
            if id_ or name or arguments:
                index = position if call.index is None and len(calls) > 1 else call.index
                self._fragments.add(Fragment(id_, index, name, arguments))
                self._size_of_calls += len(id_) + len(name) + len(arguments)

    def _add_generated(self, piece: _Generated) -> None:
        completion = self.completion
        if piece.generated_text is not None:
            completion.text = piece.generated_text
            self._note_finish("stop")
        elif piece.token and not piece.token.special:
            completion.text += piece.token.text
        if details := piece.details:
            self._note_finish(details.finish_reason)
            completion.prompt_tokens = details.input_length
            completion.completion_tokens = details.generated_tokens

    def _note_finish(self, reason: str | None) -> None:
        """A bad reason stands, because a gateway may add a `stop` of its own after it."""
        earlier = self.completion.finish
        is_given = reason not in (None, "", "null")  # Servers spell "not yet" in all three ways.
        if is_given and (not earlier or finish.meaning(earlier) in ("done", "calls")):
            self.completion.finish = reason
