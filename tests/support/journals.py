"""Runs one task through the core with no servers. The test plays the tools, model and people."""

from itertools import count, pairwise

from handrail.api.messages import Intervention
from handrail.core.decide import advance, recover
from handrail.core.drivers.agent import check_model_call
from handrail.core.fold import apply, replay
from handrail.core.model import events as ev
from handrail.core.model import flow as f
from handrail.core.model.commands import AskModel, Invoke
from handrail.core.model.phases import CALL_TRANSITIONS
from handrail.core.tightening import tighten
from handrail.judge import Sender, forks, judge

PARAMETERS = {"type": "object", "properties": {"cents": {"type": "integer"}}}
LEGAL_MOVES = {(row.source, row.event, row.target) for row in CALL_TRANSITIONS}


def tool(name, level="write", **options):
    return f.Tool(name, parameters=PARAMETERS, level=level, **options)


def workflow(*tools, **steps):
    """Returns a flow with one step for each tool, in order. `steps` replaces steps by name."""
    names = [tool.name for tool in tools]
    in_order = {
        name: f.ToolStep((f.Use(name, {"cents": "cents"}),), to=(following,))
        for name, following in pairwise([*names, "end"])
    }
    return f.Flow(
        name="workflow",
        start=names[0],
        steps=in_order | {"end": f.EndStep(f.End("finished"))} | steps,
        tools={tool.name: tool for tool in tools},
        version=1,
        state=PARAMETERS,
    )


def agent(*tools):
    """Returns the flow of an agent that has these tools."""
    by_name = {tool.name: tool for tool in tools}
    step = f.AgentStep(f.Agent(name="agent", model="m", instructions="", tools=tuple(by_name)))
    return f.Flow("agent", "agent", {"agent": step}, by_name)


def checked_moves(before, event):
    """Returns the phase changes that folding the event makes. Fails if one is not in the table."""
    moves = set()
    if isinstance(event, ev.Forked):  # The moves in its history belong to the parent's events.
        for inherited in event.history:
            before = apply(before, inherited)
        event = ev.Forked(event.by, event.parent, event.visit, event.turn)
    for call in apply(before, event).calls.values():
        old = before.calls.get(call.id)
        if old is None or old.phase != call.phase:
            moves.add((old and old.phase, type(event), call.phase))
    assert moves <= LEGAL_MOVES, f"CALL_TRANSITIONS lacks {moves - LEGAL_MOVES}"
    return moves


class SimulatedTask:
    """Holds a task's journal and clock, and decides after every input as a worker would."""

    def __init__(self, flow, *, dry_run=False, events=()):
        self.flow, self.now = flow, 1_000_000
        accepted = ev.TaskAccepted(
            tenant="acme",
            task_id="t",
            agent=flow.name,
            run_id="run",
            flow="hash",
            step=flow.start,
            state={"cents": 1},
            dry_run=dry_run,
            at=self.now,
        )
        self.journal, self.state = [accepted], replay([accepted])
        self.moves = set()
        self._message_ids = count()
        self.record(*events)

    def record(self, *events):
        """Appends the events, and then the events that the core decides on."""
        self._append(events)
        self.plan = advance(self.flow, self.state, self.now)
        self._append(self.plan.events)

    def _append(self, events):
        for event in (ev.stamp(event, self.now) for event in events):
            self.moves |= checked_moves(self.state, event)
            self.journal.append(event)
            self.state = apply(self.state, event)

    # The methods below inspect the task.

    def call(self, tool, role="tool"):
        """Returns the latest call of the tool in that role."""
        return [c for c in self.state.calls.values() if (c.tool, c.role) == (tool, role)][-1]

    def events(self, kind):
        return [event for event in self.journal if isinstance(event, kind)]

    @property
    def running(self):
        """Returns the call that the worker should now run, or None."""
        return next((work.call for work in self.plan.work if isinstance(work, Invoke)), None)

    @property
    def request(self):
        return self.state.request

    @property
    def ending(self):
        return self.state.finished and self.state.finished.ending

    # The methods below make something happen to the task. An outcome applies to the running
    # attempt. To report on an earlier attempt, pass its start record as `attempt`.

    def succeed(self, result=None, *, attempt=None):
        self.record(ev.CallSucceeded(*self._identify(attempt), result))

    def fail(self, *, attempt=None, **options):
        self.record(ev.CallFailed(*self._identify(attempt), "it failed", **options))

    def lose_reply(self, **options):
        self.record(ev.CallUnknown(*self._identify(None), "no reply", **options))

    def _identify(self, attempt):
        started = attempt or self.running.started
        return started.call, started.attempt

    def lose_worker(self):
        """Hands the task to a new worker. Returns the start record of the interrupted attempt."""
        interrupted = self.running.started
        self.record(*recover(self.flow, self.state, self.now))
        return interrupted

    def model_calls(self, *tools, **arguments):
        [work] = self.plan.work
        assert isinstance(work, AskModel)
        calls = tuple(ev.ModelCall(name, arguments or {"cents": 1}) for name in tools)
        reply = ev.ModelReplied(turn=self.state.next_turn, calls=calls)
        self.record(check_model_call(self.flow, self.state, work.agent, reply))

    def wait(self):
        """Moves the clock to the end of the task's wait, and returns how long that was."""
        delay = self.plan.wait.until - self.now
        self.now += delay
        self.record()
        return delay

    def deploy(self, *tools):
        self.flow = tighten(self.flow, None, {tool.name: tool for tool in tools})
        self.record()

    def decide(self, decision, *, by="alice", **fields):
        self.intervene("confirm", by=by, decision=decision, **fields)

    def intervene(self, kind, *, by="alice", **fields):
        """Sends an operator's intervention, which must be applied."""
        message = Intervention(
            intervention_type=kind,
            intervention_id=f"m{next(self._message_ids)}",
            request_id=self.request and self.request.id,
            **fields,
        )
        sender = Sender(name=by, standing="operator", channel="test", sent_before=self.now)
        ruling = judge(self.flow, self.state, message, sender, self.now)
        assert ruling.verdict.applied, ruling.verdict
        self.record(*ruling.events)

    def forked(self, *, visit=0, turn=0):
        """Returns the event with which a fork of this task begins."""
        return ev.Forked("alice", "t", visit, turn, history=forks.history(self.journal))
