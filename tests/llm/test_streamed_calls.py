"""Tests that streamed calls are assembled, or else asked for again without streaming."""

import pytest

from handrail.core.model import events as ev
from support.agent_runner import object_schema
from support.model_servers import in_order, streamed
from support.world import calls, says

START, REST, WHOLE = '{"folder":"tmp",', '"days":30}', '{"folder":"tmp","days":30}'
PURGE, OTHER = ("purge", {"folder": "tmp", "days": 30}), ("purge", {"days": 1})
FIND = ("find", {"city": "Oslo"})


def part(arguments="", name=None, index=0, id=None):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


@pytest.fixture
def run(runner, world):
    async def run_stream(parts, *later, **ending):
        runner.configure(
            runner.tool(
                "purge", parameters=object_schema(folder="string", days="integer"), repeatable=True
            )
            | runner.tool("find", parameters=object_schema(city="string"))
            | runner.tool("ping", parameters=object_schema())
        )
        deltas = ({"tool_calls": p if isinstance(p, list) else [p]} for p in parts)
        stream = streamed(*deltas, **{"finish": "tool_calls"} | ending)
        world.model = in_order(stream, *later, says("Done."))
        assert (await runner.run(on_text=lambda text: None)).output == "Done."
        return [(request.tool, request.body) for request in world.requests]

    return run_stream


CLEAR = {
    "index always 0": (
        [
            part("", "find", id="a"),
            part('{"city":"Oslo"}'),
            part("", "purge", id="b"),
            part(START),
            part(REST),
        ],
        [FIND, PURGE],
    ),
    "no index or id": (
        [part('{"city":"Oslo"}', "find", None), part(START, "purge", None), part(REST, index=None)],
        [FIND, PURGE],
    ),
    "indexes from 1": (
        [part(START, "purge", 1), part('{"days":1}', "purge", 2), part(REST, index=1)],
        [PURGE, OTHER],
    ),
    "name in every chunk": (
        [part("", "purge", id="a"), part(START, "purge"), part(REST, "purge")],
        [PURGE],
    ),
    "name and id in every chunk": (
        [part(START, "purge", id="a"), part(REST, "purge", id="a")],
        [PURGE],
    ),
    "a fresh id in every chunk": (
        [part("", "purge", id="a"), part(START, id="b"), part(REST, id="c")],
        [PURGE],
    ),
    "a fresh id and the name": (
        [part(START, "purge", id="a"), part(REST, "purge", id="b")],
        [PURGE],
    ),
    "one id for all": (
        [part(WHOLE, "purge", 0, "0"), part('{"days":1}', "purge", 1, "0")],
        [PURGE, OTHER],
    ),
    "interleaved by id": (
        [
            part(START, "purge", id="a"),
            part('{"days"', "purge", id="b"),
            part(REST, id="a"),
            part(":1}", id="b"),
        ],
        [PURGE, OTHER],
    ),
    "a name in fragments": ([part("", "pur", id="a"), part("", "ge"), part(WHOLE)], [PURGE]),
    "the name last": ([part(WHOLE, id="a"), part("", "purge")], [PURGE]),
    "resent": ([part(WHOLE, "purge", id="a")] * 2, [PURGE]),
    "resent after fragments": (
        [part(START, "purge", id="a"), part(REST), part(WHOLE, "purge")],
        [PURGE],
    ),
    "cumulative": ([part(WHOLE[:n], "purge") for n in (3, 12, 99)], [PURGE]),
    "a placeholder first": ([part("{}", "purge", id="a"), part(START), part(REST)], [PURGE]),
    "an object": ([part(PURGE[1], "purge")], [PURGE]),
    "duplicates by id": ([part(WHOLE, "purge", id=id) for id in "ab"], [PURGE, PURGE]),
    "duplicates by index": ([part(WHOLE, "purge", index) for index in (0, 1)], [PURGE, PURGE]),
    "duplicates in one chunk": ([[part(WHOLE, "purge", None)] * 2], [PURGE, PURGE]),
    "a tool with no parameters": ([part("", "ping", id="a")], [("ping", {})]),
}
UNCLEAR = {
    "no arguments": [part("", "purge", id="a")],
    "half the arguments": [part(START, "purge", id="a")],
    "a lost fragment": [part(START, "purge", id="a"), part("}")],
    "a second start": [part("{}", "purge", id="a"), part(START)],
    "names first": [
        part("", "purge", id="a"),
        part("", "find", id="b"),
        part(WHOLE),
        part('{"city":"Oslo"}'),
    ],
    "interleaved unmarked": [
        part(START, "purge"),
        part('{"city":', "find"),
        part(REST),
        part('"Oslo"}'),
    ],
    "a second call or a resend": [part(WHOLE, "purge")] * 2,
    "a repeat under a new index": [part(WHOLE, "purge", index, "a") for index in (0, 1)],
    "a repeat under fresh ids": [
        part(START, "purge", id="a"),
        part(REST, id="b"),
        part(WHOLE, "purge", id="c"),
    ],
    "a growing object": [part({"days": 3}, "purge", id="a"), part({"days": 30})],
    "a growing object under fresh ids": [
        part({}, "purge", id="a"),
        part(PURGE[1], "purge", id="b"),
    ],
    "two names run together": [part("", "ping"), part(WHOLE, "purge")],
    "arguments under another index": [
        part("", "ping", id="a"),
        part("", "purge", id="b"),
        part(WHOLE, index=1),
    ],
    "a second call with no name": [part(WHOLE, "purge"), part(WHOLE, index=1)],
    "no call at all": [],
}


@pytest.mark.parametrize(("parts", "made"), CLEAR.values(), ids=CLEAR)
async def test_calls_are_put_together(run, world, parts, made):
    assert (await run(parts), len(world.prompts)) == (made, 2)


@pytest.mark.parametrize("parts", UNCLEAR.values(), ids=UNCLEAR)
async def test_an_ambiguous_stream_is_asked_for_again_whole(run, world, parts):
    assert await run(parts, calls("purge", days=1)) == [OTHER]
    first, second, _ = world.prompts
    assert (first["messages"], "stream" in second) == (second["messages"], False)


async def test_calls_with_no_finish_reason_are_asked_for_again(run):
    parts = [part(WHOLE, "purge"), part("", "ping", 1)]
    assert await run(parts, calls("purge", days=1), finish=None) == [OTHER]


async def test_the_tokens_of_a_discarded_stream_are_counted(run, runner):
    usage = {"choices": [], "usage": {"prompt_tokens": 70, "completion_tokens": 7}}
    await run([part(START, "purge")], events=[usage])
    (reply,) = runner.events(ev.ModelReplied)
    assert (reply.prompt_tokens, reply.completion_tokens) == (70, 7)
