"""Checks that replies recorded from real TGI servers are read correctly.

The recordings are not in this repository. They are the files in
`integration-tests/models/__snapshots__` of github.com/huggingface/text-generation-inference. Copy
each file in `SOURCES` to `<folder>/snapshots/<name>.json`, and set HANDRAIL_TGI_DATA to the folder.
"""

import json
import os
from pathlib import Path

import pytest
from aiohttp import web

from handrail.config import Model
from handrail.http_client import HttpClient
from handrail.llm.protocols import PROTOCOLS, ProtocolOptions
from handrail.llm.replies import ReplyReader
from handrail.llm.server import ModelServer
from handrail.llm.tgi.endpoint import TgiEndpoint
from handrail.llm.wire import Constraints, Prompt
from support.model_servers import StandIn, event_stream

DATA = os.environ.get("HANDRAIL_TGI_DATA")
pytestmark = pytest.mark.skipif(
    not DATA,
    reason="needs replies recorded from real TGI servers, which come from the integration tests of "
    "github.com/huggingface/text-generation-inference; set HANDRAIL_TGI_DATA to a folder that has "
    "them in snapshots/, under the names listed in tests/llm/test_tgi_recordings.py",
)

# The upstream file of each recording, by TGI's git tag and the recording's name here.
SOURCES = {
    "v3.3.7": {
        "tool_call": "test_tools_llama/test_flash_llama_grammar_tools_auto_nostream",
        "tool_call_stream": "test_tools_llama/test_flash_llama_grammar_tools_choice_stream",
        "no_tool_text": (
            "test_tools_llama/test_flash_llama_grammar_tools_insufficient_information_nostream"
        ),
        "after_tool_result": "test_tools_llama/test_flash_llama_tool_reply_response",
        "chat_stream_usage": "test_completion_prompts/test_chat_openai_usage",
        "response_format_json_schema": "test_json_schema_constrain/test_json_schema_basic",
        "response_format_stream": "test_json_schema_constrain/test_json_schema_stream",
        "generate_grammar_json": "test_flash_grammar_llama/test_flash_llama_grammar_json",
        "generate_grammar_regex": "test_flash_grammar_llama/test_flash_llama_grammar_regex",
        "generate_stop_sequence": "test_flash_phi/test_flash_phi_all_params",
    },
    "v3.0.1": {
        "v3.0.1_tool_call_object_args": "test_tools_llama/test_flash_llama_grammar_tools",
        "v3.0.1_tool_stream_last_chunk": "test_tools_llama/test_flash_llama_grammar_tools_stream",
    },
    "v2.0.3": {
        "v2.0.3_tool_call_int_id": "test_tools_llama/test_flash_llama_grammar_tools",
        "v2.0.3_notify_error": (
            "test_tools_llama/test_flash_llama_grammar_tools_insufficient_information"
        ),
    },
}


class Playback(StandIn):
    def routes(self):
        return [web.post("/v1/chat/completions", self.play)]

    async def play(self, request):
        if not isinstance(self.recording, list):
            return self.recording
        async with event_stream(request) as send:
            for event in [*self.recording, "[DONE]"]:
                await send(event)
        return None


def recorded(name, nulls=True):
    """Loads a recording, with or without its null keys.

    Most were saved by a client that adds null keys, which the server does not send.
    """

    def without_nulls(pairs):
        return {key: value for key, value in pairs if value is not None or nulls}

    assert any(name in names for names in SOURCES.values()), f"add {name} to SOURCES"
    text = Path(DATA, "snapshots", f"{name}.json").read_text()
    return json.loads(text, object_pairs_hook=without_nulls)


@pytest.fixture(params=[True, False], ids=["nulls", "no nulls"])
async def play(request):
    http_client = HttpClient()
    async with Playback() as tgi:

        async def completion_of(name, stop=()):
            tgi.recording = recorded(name, request.param)
            server = ModelServer("m", Model("tgi", tgi.url), http_client)
            return await server.complete(Prompt(b"[]", Constraints(stop=stop)), lambda text: None)

        yield completion_of
    await http_client.close()


def read(completion):
    return PROTOCOLS["native"](ProtocolOptions((), None, TgiEndpoint.capabilities)).read(completion)


@pytest.mark.parametrize(
    "name",
    ["tool_call", "tool_call_stream", "v2.0.3_tool_call_int_id", "v3.0.1_tool_call_object_args"],
)
async def test_calls(play, name):
    (call,) = read(await play(name)).calls
    assert (call.tool, call.problem) == ("get_current_weather", None)
    assert call.arguments.keys() == {"location", "format"}
    assert call.arguments["location"].startswith("Brooklyn")


@pytest.mark.parametrize(
    ("name", "start", "tokens"),
    [
        ("after_tool_result", "I can't access real-time data", (109, 83)),
        ("no_tool_text", "I'm an artificial intelligence", (53, 12)),
        ("v2.0.3_notify_error", "Cannot get current weather", (496, 39)),
        ("chat_stream_usage", "OK!", (39, 3)),
    ],
)
async def test_answers(play, name, start, tokens):
    parsed = read(completion := await play(name))
    assert (parsed.text[: len(start)], parsed.calls) == (start, ())
    assert (completion.prompt_tokens, completion.completion_tokens) == tokens


@pytest.mark.parametrize(
    "name", ["response_format_json_schema", "response_format_stream", "generate_grammar_json"]
)
async def test_constrained_replies(play, name):
    completion = await play(name)
    assert (json.loads(completion.text)["firstName"], completion.problem) == ("David", None)


async def test_the_token_limit_is_noticed(play):
    assert "cut off" in (await play("generate_grammar_regex")).problem


async def test_the_stop_string_is_removed(play):
    completion = await play("generate_stop_sequence", stop=["network"])
    assert completion.text == "Test request to send data over a"


def test_the_end_of_an_old_streamed_call_is_no_call_by_itself():
    (reader := ReplyReader()).add(recorded("v3.0.1_tool_stream_last_chunk"), streamed=True)
    (call,) = read(reader.finished()).calls
    assert "not a JSON object" in call.problem
