"""Tests the commands with which a person intervenes in a task."""

import pytest
from aiohttp import web

from support.questionnaire import QUESTIONNAIRE
from support.waiting import until
from support.world import calls, says

ARGUMENTS = {"zip": "99999", "id": "7", "count": 1, "rush": False, "note": "long " * 100}

WORKFLOW = """
    from handrail import Ask, End, Next, State, Workflow

    class Order(State):
        zip: str
        size: int = 0

    def route(order):
        return Next("small", why="it fits a letter").set(zip="10115")

    flow = Workflow("order", Order, modifiable=["zip"])
    flow.step("ask", Ask("How many?"), into="size")
    flow.step("route", route, to=["small", "large"])
    flow.step("small", End("letter", output=["zip", "size"]))
    flow.step("large", End("parcel", output=["zip", "size"]))
"""


@pytest.fixture
async def waiting(rig, world):
    world.script(calls("ship", **ARGUMENTS), says("Done."))
    approval = {"approvers": ["alice"], "escalate_to": ["bob"]}
    await rig.start(rig.tool("ship", "critical", approval=approval, undo="recall"))
    return (await rig.submit()).requests[0]


@pytest.fixture
async def asking(rig):
    await rig.start(python=WORKFLOW)
    await rig.submit({"zip": "99999"}, "order")


@pytest.mark.parametrize(
    ("words", "status", "ran_tools"),
    [
        (["approve"], "succeeded", ["ship"]),
        (["reject"], "succeeded", []),
        (["escalate"], "waiting", []),
        (["modify", "--set", "count=2"], "waiting", []),
        (["override", "--result", "sent by hand"], "succeeded", []),
        (["abort"], "aborted", []),
    ],
)
async def test_each_shows_and_names_its_request(rig, world, cli, waiting, words, status, ran_tools):
    result = await cli(words[0], "t", *words[1:], "--comment", "why")
    assert (result.code, waiting.request_id in result.out, ARGUMENTS["note"] in result.out) == (
        0,
        True,
        True,
    )
    (sent,) = await rig.events("intervened")
    assert (sent["message"]["request_id"], sent["message"]["comment"]) == (
        waiting.request_id,
        "why",
    )
    assert ((await rig.at_rest()).status, world.called) == (status, ran_tools)
    assert "alice" in (await cli("show", "t")).out.partition("needs approval by alice")[2]


@pytest.mark.parametrize(
    ("words", "who", "reason"),
    [
        (["approve"], "bob", "not_entitled"),
        (["approve", "--as", "alice"], "bob", "not_entitled"),
        (["approve", "--request", "older"], "alice", "no_open_request"),
        (["settle", "retry"], "alice", "wrong_decision"),
        (["modify", "--set", "count=many"], "alice", "invalid"),
        (["modify", "--set", "zap=1"], "alice", "not_modifiable"),
    ],
)
async def test_a_refusal_fails_with_its_reason(rig, world, cli, waiting, words, who, reason):
    result = await cli(words[0], "t", *words[1:], "--json", who=who)
    assert (result.code, result.json["applied"], result.json["reason"]) == (1, False, reason)
    assert result.json["detail"] in result.err
    assert ((await rig.at_rest()).requests, world.called) == ([waiting], [])


async def test_set_keeps_each_arguments_type(rig, world, cli, waiting):
    sets = [f"--set={pair}" for pair in ("zip=01234", "id=123", "count=3", "rush=true")]
    result = await cli("modify", "t", *sets, "--params", '{"note": "a=b"}', "--approve", "--json")
    assert (result.json, (await rig.at_rest()).status) == ({"applied": True}, "succeeded")
    (shipped,) = world.requests_to("ship")
    assert shipped.body == {"zip": "01234", "id": "123", "count": 3, "rush": True, "note": "a=b"}


async def test_with_no_open_request_nothing_is_guessed(rig, world, cli):
    world.script(calls("look", id="1", depth=1), says("Done."))
    release = world.hold("look")
    await rig.start(rig.tool("look", "read"))
    await rig.client().submit("agent", "Go.", task_id="t")
    await until(lambda: world.called)
    for command in ("approve", "modify", "override"):
        result = await cli(command, "t")
        assert (result.code, "no open request" in result.err) == (1, True)
    assert await rig.events("intervened") == []

    assert (await cli("modify", "t", "--step=look", "--set=id=2", "--set=depth=2")).code == 0
    release.set()
    await rig.at_rest()
    assert world.requests_to("look")[-1].body == {"id": "2", "depth": 2}


@pytest.mark.parametrize(("flags", "order"), [([], ["hold", "release"]), (["--no-undo"], ["hold"])])
async def test_abort_undoes_unless_told_not_to(rig, world, cli, flags, order):
    world.script(calls("hold"), calls("pay"))
    await rig.start(rig.tool("hold", undo="release") | rig.tool("pay", "critical"))
    await rig.submit()
    assert (await cli("abort", "t", *flags)).code == 0
    await rig.reaches("aborted")
    assert world.called == order
    assert ("undo was not asked for" in (await cli("show", "t")).out) == bool(flags)


@pytest.mark.parametrize(("decision", "attempts"), [("happened", 1), ("retry", 2)])
async def test_settle_an_unknown_outcome(rig, world, cli, decision, attempts):
    world.script(calls("pay"), says("Paid."))
    world.tools["pay"] = lambda request: request.drop() if len(world.called) == 1 else {}
    await rig.start(rig.tool("pay", timeout="1s"))
    await rig.submit()
    assert f"handrail settle t {decision}" in (await cli("show", "t")).out
    assert (await cli("settle", "t", decision)).code == 0
    assert ((await rig.at_rest()).status, len(world.called)) == ("succeeded", attempts)


async def test_an_answer_takes_a_comment_and_names_only_whom_its_key_may(rig, cli, asking):
    assert (await cli("answer", "t", "3", "--as", "bob", who="alice")).code == 1
    assert (await cli("answer", "t", "3", "--comment", "By phone.", who="alice")).code == 0
    assert (await rig.at_rest()).output["size"] == 3
    assert "By phone." in (await cli("show", "t")).out


async def test_an_answer_and_later_changes_are_shown_with_their_sources(rig, cli, asking):
    assert "invalid" in (await cli("answer", "t", "3", "--text", who="app")).err
    result = await cli("answer", "t", "3", who="app")
    assert (result.code, "How many?" in result.out) == (0, True)
    assert (await rig.at_rest()).output == {"zip": "10115", "size": 3}
    shown = (await cli("show", "t")).out
    for line in [
        'Refused: answer from submitter {"result": "3"} (over http, invalid)',
        "size = 3  (person:submitter)",
        "route → small: it fits a letter",
        'zip = "10115"  (rule:route)',
    ]:
        assert line in shown


async def test_a_workflows_later_steps_can_be_changed_and_skipped(rig, cli, asking):
    assert (await cli("modify", "t", "--step", "route", "--set", "zip=12345")).code == 0
    assert (await cli("override", "t", "--step", "route", "--next", "large")).code == 0
    assert (await cli("override", "t", "--result", "4")).code == 0
    view = await rig.at_rest()
    assert (view.outcome, view.output) == ("parcel", {"zip": "12345", "size": 4})


async def test_a_refused_object_is_not_sent_again_as_text(rig, cli, asking):
    result = await cli("override", "t", "--step", "route", "--result", '{"zip": 1}')
    assert (result.code, [event["applied"] for event in await rig.events("intervened")]) == (
        1,
        [False],
    )


async def test_what_is_typed_takes_the_type_of_its_field(rig, world, cli):
    world.tools["pay"] = lambda _: web.Response(status=502)
    await rig.start(rig.tool("pay", timeout="0.3s"), python=QUESTIONNAIRE)
    await rig.submit({"n": 1}, "flow")
    assert (await rig.at_rest()).requests[0].result_schema["type"] == "string"
    assert (await cli("settle", "t", "happened", "--result", "20270102001")).code == 0
    for typed, code in [("3.10", 0), ("maybe", 1), ("yes", 0), ("１２", 0), ("fast", 0)]:
        await rig.at_rest()
        assert (await cli("answer", "t", typed)).code == code
    output = (await rig.reaches("succeeded")).output
    assert list(output.values()) == ["20270102001", "3.10", True, 12, "fast"]
