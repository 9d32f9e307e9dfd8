"""Checks that a fork of any task neither repeats a write unasked nor undoes that task's effects."""

from contextlib import suppress

from hypothesis import settings
from msgspec.structs import replace

from core.test_invariants import TOOLS, Machine
from handrail.api.messages import Refusal
from handrail.core.decide import advance
from handrail.core.fold import apply_all, replay
from handrail.core.model import events as ev
from handrail.core.model.commands import AskModel
from handrail.judge import forks

EVERY_TOOL = tuple(ev.ModelCall(name, {"cents": 9}) for name in TOOLS)


class Forking(Machine):
    def teardown(self):
        super().teardown()
        if not hasattr(self, "task"):
            return
        task = self.task
        retry = forks.point_of_retry(task)
        forks.require_sound(task, retry)
        points = [forks.ForkPoint(number) for number in range(len(task.visits))]
        points += [forks.ForkPoint(len(task.past), n) for n in range(1, len(task.loop.turns))]
        for point in {retry, *points}:
            with suppress(Refusal):
                forks.require_sound(task, point)
                self.follow(point)

    def follow(self, point):
        """Runs a fork from `point`, with every call approved and successful, and then aborts it."""
        accepted = replace(self.task.accepted, task_id="fork", run_id="other", forked_from="t")
        task = replay(
            [accepted, ev.Forked("alice", "t", *point, None, forks.history(self.journal))]
        )
        kept = [call.id for visit in task.past for call in task.calls_of(visit)]
        kept += [name for turn in task.loop.turns for name in turn.calls]
        assert not set(kept) & set(self.undone), "it builds on what was undone"
        standing = {call.tool for name, call in self.effects.items() if name not in self.undone}
        approved, made, asked = set(), set(), False
        for _ in range(100):
            plan = advance(self.flow, task, self.now)
            if (task := plan.task).finished:
                return
            if request := task.request:
                assert request.kind == "approval"
                approved.add(request.call)
                news = [ev.RequestDecided(request.id, "approve", "alice")]
            elif isinstance(work := plan.work[0], AskModel):
                stop = ev.Stopping(ev.Ending("aborted"), undo=True)
                news, asked = (
                    [
                        stop
                        if asked
                        else ev.ModelReplied(turn=task.next_turn, text="", calls=EVERY_TOOL)
                    ],
                    1,
                )
            else:
                call = work.call
                if call.role == "undo":
                    assert call.of in made, "it undid its parent's effect"
                elif call.wrote:
                    needs = call.tool in standing or TOOLS[call.tool].level == "critical"
                    assert call.id in approved or not needs, "it wrote unasked"
                    assert call.started.key not in self.landed
                    made.add(call.id)
                news = [ev.CallSucceeded(call.id, call.attempt, True, at=self.now)]
            task = apply_all(task, news)
        raise AssertionError("the fork never ended")


TestForks = Forking.TestCase
TestForks.settings = settings(Machine.TestCase.settings, max_examples=100)
