"""Tests that whatever a model server sends becomes a journal event, and never an exception."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.config import Model
from handrail.core.model.events import ModelCall
from handrail.http_client import HttpResponse, _read_lines
from handrail.llm.errors import ModelError
from handrail.llm.protocols import PROTOCOLS, ProtocolOptions
from handrail.llm.replies import ReplyReader
from handrail.llm.server import ModelServer, TooLong
from handrail.llm.server_kinds import ENDPOINTS
from handrail.llm.wire import Completion, Prompt, tidy
from support.agent_runner import object_schema
from support.fuzz import capped, cases, damaged, made_of, texts, values

FIND = {"name": "find", "description": "", "parameters": object_schema(q="string", n="integer")}
CALL = '{"name": "find", "arguments": {"q": "a", "n": 3}}'
outputs = made_of(
    *"{}[]\"',:=\\\n ",
    *("<tool_call>", "</tool_call>", "<|action_start|>", "<|action_end|>", "<think>", "</think>"),
    *('{"name": "find", "arguments": ', '{"reply": ', '{"final_answer": ', CALL, "find q=", " n="),
    *("```json\n", "\n```", "None", "NaN", "1e999", "9" * 30, "\\ud83d", "/*", "//", "“"),
)


def protocol(name, output=None, tgi=False):
    capabilities = ENDPOINTS["tgi" if tgi else "openai"].capabilities
    return PROTOCOLS[name](ProtocolOptions([FIND], output, capabilities))


@cases(200)
@given(outputs, st.sampled_from([None, {"type": "object"}]), st.booleans())
def test_any_text_is_read_into_what_a_journal_can_hold(text, output, tgi):
    for name in PROTOCOLS:
        chosen = protocol(name, output, tgi)
        tidied = tidy(text, chosen.constraints(True).stop)[0]
        assert isinstance(chosen.visible(tidied), str)
        lifted = [{"name": "find", "arguments": text}, {"arguments": text}]
        for completion in (Completion(tidied), Completion(calls=lifted)):
            calls = chosen.read(completion).calls
            stored = msgspec.json.encode(calls)
            assert msgspec.json.decode(stored, type=tuple[ModelCall, ...]) == calls


@pytest.mark.parametrize("name", ["json", "tagged"])
def test_an_argument_that_is_given_twice_is_never_run(name):
    text = CALL.replace("3", '3, "n": 900')
    reading = protocol(name).read(Completion(f"<tool_call>{text}" if name == "tagged" else text))
    assert reading.problem and not reading.calls


def test_a_tool_may_have_the_name_that_old_tgi_refuses_with():
    tools = [FIND | {"name": "notify_error"}]
    native = PROTOCOLS["native"](ProtocolOptions(tools, None, ENDPOINTS["tgi"].capabilities))
    reading = native.read(Completion(calls=[{"name": "notify_error", "arguments": {"q": "a"}}]))
    assert reading.calls == (ModelCall("notify_error", {"q": "a"}),)


@pytest.mark.parametrize("size", [4000, 1_000_000])
def test_repetitive_model_output_is_read_within_a_cap(size):
    with capped():
        for piece in (
            "```a\n",
            '{"a":',
            "[",
            '"\\',
            "{'a' ",
            " q",
            "<tool_call>{,}",
            "{",
            '["',
            "1",
        ):
            for name in ("native", "json", "tagged", "actions"):
                start = {"tagged": "<tool_call>{", "actions": "<|action_start|>find n="}.get(
                    name, "{"
                )
                text = start + piece * (size // len(piece) - 20) + "}"
                calls = protocol(name, {}).read(Completion(text)).calls
                assert all(call.problem or "n" in call.arguments for call in calls)


@pytest.mark.parametrize(
    "piece",
    [
        "\n",
        " ",
        "a",
        "find(",
        "find(q=",
        "<tool_call",
        "> ",
        "Action:",
        "*",
        '"name":',
        "</think> a",
    ],
)
def test_a_long_answer_is_searched_for_calls_within_a_cap(piece):
    text = f"So, find {piece * (300_000 // len(piece))} it is."
    with capped():
        assert protocol("native").read(Completion(tidy(text, ())[0])).text == text


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


FUNCTION = {"name": "find", "arguments": '{"q": "a"}'}
USAGE = {"usage": {"prompt_tokens": 5, "completion_tokens": 2}}
DETAILS = {"finish_reason": "eos_token", "generated_tokens": 2, "input_length": 5}
REPLIES = [
    [
        {
            "choices": [{"message": {"content": "Hi", "tool_calls": [{"function": FUNCTION}]}}],
            **USAGE,
        }
    ],
    [
        chunk(content="Hi"),
        chunk(tool_calls=[{"index": 0, "function": {"name": "find", "arguments": "{"}}]),
        chunk(tool_calls={"index": 0, "function": {"arguments": "}"}}),
        chunk("stop") | USAGE,
    ],
    [
        {"token": {"text": "Hi", "special": False}, "generated_text": None},
        {"generated_text": "Hi", "details": DETAILS},
    ],
    [chunk(content="Hi"), {"error": {"message": "Model is overloaded", "code": 429}}],
]
LIMITS = {
    "/info": {
        "version": "3.3.6",
        "max_total_tokens": 64,
        "max_input_tokens": 63,
        "max_concurrent_requests": 2,
    },
    "/v1/models": {"data": [{"id": "m", "max_model_len": 64}]},
    "/props": {"default_generation_settings": {"n_ctx": 64}},
    "/api/ps": {"models": [{"name": "m", "context_length": 64}]},
    "/tokenize": {"tokens": [1]},
    "/apply-template": {"prompt": "Hi"},
    "/chat_tokenize": {"tokenize_response": [1], "templated_text": "Hi"},
}


class Canned:
    """Stands in for the HTTP client, and replies with the given events."""

    def __init__(self, events, limits):
        self.events, self.limits = [json.dumps(event).encode() for event in events], limits

    async def send(self, method, url, headers, body, timeout, max_bytes, on_line):
        if url.path in LIMITS:
            return HttpResponse(200, {}, json.dumps(self.limits.get(url.path)).encode())
        for event in self.events if on_line else ():
            on_line(b"data: " + event)
        return HttpResponse(200, {}, b"" if on_line else b"".join(self.events[-1:]))


@cases(150)
@given(
    st.sampled_from([("openai", "chat"), ("tgi", "chat"), ("tgi", "generate")]),
    st.sampled_from(REPLIES).flatmap(damaged).filter(lambda events: isinstance(events, list)),
    st.fixed_dictionaries({path: st.just(a) | damaged(a) for path, a in LIMITS.items()}),
    st.sampled_from([None, len]),
)
async def test_a_damaged_reply_is_a_completion_or_a_named_error(kind, events, limits, on_text):
    model = Model(kind[0], "http://127.0.0.1:1", "m", route=kind[1])
    server = ModelServer("m", model, Canned(events, limits))
    try:
        completion = await server._complete_on_any(Prompt(b"[%60b]" % b""), on_text)
    except (ModelError, TooLong) as error:
        assert str(error)
    else:
        assert 0 <= completion.prompt_tokens + completion.completion_tokens < 2**53
        assert isinstance(protocol("native").read(completion).text, str)


@cases(100)
@given(st.dictionaries(texts, values, max_size=3), st.integers(1, 9))
def test_a_call_is_the_same_however_a_stream_cuts_it(arguments, width):
    text, reader = json.dumps(arguments, ensure_ascii=False), ReplyReader()
    reader.add(chunk(tool_calls=[{"index": 0, "function": {"name": "find"}}]), streamed=True)
    for start in range(0, len(text), width):
        piece = {"index": 0, "function": {"arguments": text[start : start + width]}}
        reader.add(chunk(tool_calls=[piece]), streamed=True)
    reader.add(chunk("tool_calls") | USAGE, streamed=True)
    assert protocol("native").read(reader.finished()).calls == (ModelCall("find", arguments),)


@cases(100)
@given(st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(["", "\ufeff"]), st.integers(1, 30))
async def test_lines_are_the_same_however_the_network_cuts_them(end, mark, width):
    data, seen = f"{mark}data: 一\u2028{end}{end}: ping{end}data: [DONE]".encode(), []

    class Stream:
        async def iter_any(self):
            for start in range(0, len(data), width):
                yield data[start : start + width]

    await _read_lines(Stream(), 100, lambda line: seen.append(line.strip().decode()))
    assert list(filter(None, seen)) == ["data: 一\u2028", ": ping", "data: [DONE]"]


@cases(100)
@given(made_of("1", ".", "9" * 5000, "²", "-", "Sat, 02 Jan ", "2027", " 10:05:00 ", "GMT", "+"))
def test_any_retry_after_is_within_an_hour(value):
    assert 0 <= HttpResponse(429, {"Retry-After": value}, b"").retry_after <= 3_600_000
