"""Replies of real TGI servers, from TGI's own test suite.

HANDRAIL_TGI_DATA names a folder whose `snapshots/` has them under the names below.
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
from handrail.llm.wire import Constraints, Prompt
from support.model_servers import StandIn, event_stream

DATA = os.environ.get("HANDRAIL_TGI_DATA")
pytestmark = pytest.mark.skipif(not DATA, reason="HANDRAIL_TGI_DATA is not set")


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
    """Most were saved by a client that adds null keys, which the server does not send."""

    def without_nulls(pairs):
        return {key: value for key, value in pairs if value is not None or nulls}

    text = Path(DATA, "snapshots", f"{name}.json").read_text()
    return json.loads(text, object_pairs_hook=without_nulls)


@pytest.fixture(params=[True, False], ids=["nulls", "no nulls"])
async def play(request):
    transport = HttpClient()
    async with Playback() as tgi:

        async def completion_of(name, stop=()):
            tgi.recording = recorded(name, request.param)
            server = ModelServer("m", Model("tgi", tgi.url), transport)
            return await server.complete(Prompt(b"[]", Constraints(stop=stop)), lambda text: None)

        yield completion_of
    await transport.close()


def read(completion):
    return PROTOCOLS["native"](ProtocolOptions((), None, tgi=True)).read(completion)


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
    reading = read(completion := await play(name))
    assert (reading.text[: len(start)], reading.calls) == (start, ())
    assert (completion.prompt_tokens, completion.completion_tokens) == tokens


@pytest.mark.parametrize(
    "name", ["response_format_json_schema", "response_format_stream", "generate_grammar_json"]
)
async def test_constrained_replies(play, name):
    completion = await play(name)
    assert (json.loads(completion.text)["firstName"], completion.flaw) == ("David", None)


async def test_the_token_limit_is_noticed(play):
    assert "cut off" in (await play("generate_grammar_regex")).flaw


async def test_the_stop_string_is_removed(play):
    completion = await play("generate_stop_sequence", stop=["network"])
    assert completion.text == "Test request to send data over a"


def test_the_end_of_an_old_streamed_call_is_no_call_by_itself():
    (reader := ReplyReader()).add(recorded("v3.0.1_tool_stream_last_chunk"), streamed=True)
    (call,) = read(reader.finished()).calls
    assert "not a JSON object" in call.problem
