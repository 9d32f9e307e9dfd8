"""Tests that the test kit and a real fleet write the same journal for the same case."""

import asyncio
import json
from collections import deque
from pathlib import Path

from aiohttp import web

from handrail.core.model.state import Call as PlannedCall
from handrail.testing import read_cases, recording, writing
from handrail.testing.script import Says, Trouble
from handrail.testing.tools import StubRegistry
from support.waiting import until
from support.world import both, calls

ORDER = """
    from handrail import End, Next, Sleep, State, Workflow

    class Order(State):
        cents: int

    def decide(s):
        return Next("cool_off" if s.cents > 100 else "pay" if s.cents else "free")

    order = Workflow("order", Order, modifiable=["cents"])
    order.step("hold", "hold")
    order.step("decide", decide, to=["cool_off", "pay", "free"])
    order.step("cool_off", Sleep("1h"))
    order.step("pay", "pay")
    order.step("paid", End("paid", output=["cents"]))
    order.step("free", End("free"))
"""
CENTS = {"type": "object", "properties": {"cents": {"type": "integer"}}}
STATUSES = {"fails": 400, "unavailable": 429, "no_reply": 500}
# These fields may differ: times, random ids, people's names, and the wording of a server's error.
INCIDENTAL = {
    *("at", "seq", "took", "send_by", "settles_at", "expires_at", "prompt", "traceparent"),
    *("run_id", "key", "id", "request_id", "intervention_id", "fingerprint", "channel"),
    *("by", "standing", "submitted_with", "sources", "error", "detail"),
}


def comparable(value):
    """Returns events without the fields that may differ between the kit and a fleet."""
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if not isinstance(value, dict):
        return value
    names_a_key_or_person = value.get("kind") in ("unknown_outcome", "approval")
    dropped = INCIDENTAL | ({"text"} if names_a_key_or_person else set())
    dropped -= {"error"} if "status" in value else set()
    return {key: comparable(item) for key, item in value.items() if key not in dropped}


class FleetPlayer:
    """Plays one case's script on a real fleet, acting as its model, tools and people."""

    def __init__(self, rig, case):
        self.rig, self.name, self.scenario = rig, case.name, case.scenario
        self.replies, self.people = deque(self.scenario.model), deque(self.scenario.people)
        self.stubs = StubRegistry(rig.project, rig.project.tenants["acme"], self.scenario.tools, ())

    def model(self):
        match reply := self.replies.popleft():
            case Trouble(kind):
                return web.Response(status=400 if kind == "fails" else 500)
            case Says(answer, garbled):
                return {"content": answer, "finish_reason": "length" if garbled else "stop"}
        return both(*(calls(call.tool, **call.arguments) for call in reply))

    async def tool(self, request):
        if self.people and self.people[0].during == request.tool:
            await self.act(None)
        tool, _, role = request.tool.partition(".")
        outcome = self.stubs.take(PlannedCall("", tool, request.body, role or "tool")).outcome
        if isinstance(outcome, Trouble):
            return web.Response(status=STATUSES[outcome.kind], text=outcome.message)
        return outcome

    async def act(self, request_id):
        act = self.people.popleft()
        if act.do == "silence":
            await self.rig.reaches("aborted", task_id=self.name)
            return
        message = act.message(f"{len(self.people)}", request_id).model_dump(mode="json")
        url = f"{self.rig.urls['intervention']}/v1/tasks/{self.name}/interventions"
        headers = {"Authorization": f"Bearer {act.by or 'alice'}-key-0123456789"}
        reply = await self.rig.http.post(url, json=message, headers=headers)
        assert reply.json().get("reason") == act.refused

    async def play(self):
        client, scenario = self.rig.client("app"), self.scenario
        await client.submit(
            scenario.agent, scenario.input, task_id=self.name, dry_run=scenario.dry_run
        )

        async def is_over():
            view = await client.get(self.name)
            if self.people and self.people[0].do == "silence":
                await self.act(None)  # The request may expire before a poll has seen it.
            elif self.people and view.requests:
                await self.act(view.requests[0].request_id)
            elif self.people and view.waiting_for and self.people[0].during == view.step:
                await self.act(None)
            else:
                return view.at_rest and not self.people
            return False

        try:
            await until(is_over, timeout=60)
        except AssertionError as error:
            error.add_note(f"{self.name}: {await client.events(self.name)}")
            raise
        return await client.events(self.name)


async def test_cases_and_their_recordings_go_as_on_the_fleet(rig, world, tmp_path):
    steady = {"breaker": {"above": 1}}  # An open breaker would affect later cases.
    tools = rig.tool("look", "read", **steady) | rig.tool(
        "hold", undo="hold.undo", timeout="3s", **steady
    )
    tools |= rig.tool("pay", "critical", guard="pay.guard", parameters=CENTS)
    tools["pay"]["approval"] = {"approvers": ["alice"]}
    tools |= rig.tool("close", "critical", approval={"expires_in": "2s"})
    tools |= rig.tool("ship", reconcile="ship.reconcile", timeout="3s", **steady)
    agent = {"tools": [*tools, "ask_user"], "parallel_reads": 1}
    await rig.start(tools, agent=agent, model=steady, python=ORDER)
    cases = read_cases(Path(__file__).with_name("shop_cases.yaml"), config=rig.config)
    players = {case.name: FleetPlayer(rig, case) for case in cases}
    by_input = {json.dumps(player.scenario.input): player for player in players.values()}
    world.model = lambda body: by_input[json.dumps(body["messages"][1]["content"])].model()
    for name in (*tools, "hold.undo", "pay.guard", "ship.reconcile"):
        world.tools[name] = lambda r: players[r.task_id.replace("%20", " ")].tool(r)

    journals = await asyncio.gather(*(player.play() for player in players.values()))

    sent, recorded = len(world.requests), tmp_path / "recorded.yaml"
    for case, journal in zip(cases, journals, strict=True):
        task = await asyncio.to_thread(case.replay)
        journal[0]["task_id"] = "test"
        assert comparable(task.events) == comparable(journal), case.name
        writing.add(recording.case_of(journal, case.name), recorded)
    for case, journal in zip(read_cases(recorded), journals, strict=True):
        task = await asyncio.to_thread(case.replay)
        applied = [event for event in journal if event.get("applied", True)]
        assert comparable(task.events) == comparable(applied), case.name
    assert len(world.requests) == sent
