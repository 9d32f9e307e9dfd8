"""Tests that an answer is streamed to watchers while the model writes it."""

import asyncio

import pytest

from support.model_servers import Vllm
from support.waiting import until
from support.world import calls

pytestmark = pytest.mark.usefixtures("no_leftovers")


class Writer:
    """Acts as a model that streams what a test puts in `pieces`, and as a watcher who reads it."""

    def __init__(self, rig, server):
        self.rig, self.server = rig, server
        self.pieces, self.frames, self.text = asyncio.Queue(), [], ""

    async def answer(self):
        while piece := await self.pieces.get():
            yield piece

    async def watch(self):
        async for frame in self.rig.client().watch("t", tokens=True):
            self.frames.append(frame)
            if frame["type"] == "token":
                self.text = self.text[: frame["offset"]] + frame["text"]

    async def write(self, piece, shows):
        self.pieces.put_nowait(piece)
        await until(lambda: self.text == shows)

    async def begin(self, *replies, tools=None, **model):
        self.server.script(*replies)
        await self.rig.start(tools, model={"url": self.server.url, **model})
        await self.rig.client("app").submit("agent", "Go.", task_id="t")
        self.watching = asyncio.create_task(self.watch())
        await until(lambda: self.frames)


@pytest.fixture
async def writer(rig):
    async with Vllm() as server:
        yield Writer(rig, server)


async def test_a_watched_task_streams_its_answer_but_not_its_reasoning(rig, world, writer):
    release = world.hold("find")
    await writer.begin(calls("find"), writer.answer(), tools=rig.tool("find", "read"))
    release.set()
    writer.pieces.put_nowait("<think>Private.")
    await writer.write("</think>It is", shows="It is")
    await writer.write(" 在线.", shows="It is 在线.")
    writer.pieces.put_nowait(None)
    await writer.watching

    tokens = [frame for frame in writer.frames if frame["type"] == "token"]
    assert [(token["offset"], token["text"]) for token in tokens] == [(0, "It is"), (5, " 在线.")]
    view = await rig.at_rest()
    assert (view.output, view.discarded) == ("It is 在线.", None)
    assert [frame for frame in writer.frames if frame not in tokens] == await rig.events()


async def test_text_shown_before_an_abort_is_kept_and_marked_discarded(rig, writer):
    await writer.begin(writer.answer(), stream=True)
    await writer.write("Your refund of", shows="Your refund of")
    assert await rig.client().abort("t")
    await writer.watching
    view = await rig.at_rest()
    assert (view.status, view.output, view.discarded) == ("aborted", None, "Your refund of")


async def test_an_answer_that_starts_again_replaces_what_was_shown(rig, writer):
    await writer.begin(writer.answer(), writer.answer(), stream=True)
    await writer.write("A false start", shows="A false start")
    await rig.workers[0].stop()
    await rig.run("worker")
    await until(lambda: len(writer.server.generations) == 2)
    await writer.write("Anew.", shows="Anew.")
    writer.pieces.put_nowait(None)
    assert (await rig.at_rest()).output == "Anew."
    await writer.watching


async def test_token_frames_have_a_name_and_no_id_and_reach_only_those_who_ask(rig, writer):
    await writer.begin(writer.answer(), stream=True)
    await writer.write("Hello", shows="Hello")
    headers = {"Authorization": "Bearer app-key-0123456789", "Accept": "text/event-stream"}
    url, plain = f"{rig.urls['intake']}/v1/tasks/t/events", rig.client().watch("t")
    assert (await anext(plain))["type"] == "task_accepted"
    async with rig.http.stream("GET", url, headers=headers | {"Last-Event-ID": "1"}) as stream:
        frame = await anext(stream.aiter_text())
    assert frame == 'event: token\ndata: {"type":"token","offset":0,"text":"Hello"}\n\n'
    writer.pieces.put_nowait(None)
    assert [event["type"] async for event in plain] == ["model_replied", "task_finished"]
    await writer.watching


async def test_a_task_that_nobody_watches_is_not_streamed(rig, writer):
    await rig.start(model={"url": writer.server.url})
    assert (await rig.submit()).output == "Done."
    assert "stream" not in writer.server.generations[0]
