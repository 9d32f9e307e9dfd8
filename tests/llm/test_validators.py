"""Tests that the model is asked again when the validators of a Python type reject its answer."""

import threading
from dataclasses import replace
from datetime import date

import pytest
from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from handrail import Agent, End, Intent, Limits, State, Workflow
from handrail.llm import validators
from handrail.testing import run, says
from support import world as scripted


class Advice(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def capped(cls, cents):
        if cents == 13:
            raise SystemExit
        if cents > 1000:
            raise ValueError("at most 1000")
        return cents


ADVISOR = Agent("advisor", output=Advice, limits=Limits(errors=2), on_stop="fail")


async def test_a_worker_asks_again_and_says_why(rig, world):
    module = """
        import handrail, pydantic

        class Advice(pydantic.BaseModel):
            cents: int

            @pydantic.field_validator("cents")
            @classmethod
            def capped(cls, cents):
                assert cents <= 1000, "at most 1000"
                return cents

        advisor = handrail.Agent("advisor", output=Advice)
    """
    world.script(scripted.says('{"cents": 9000}'), scripted.says('{"cents": 900}'))
    await rig.start(python=module)
    assert (await rig.submit(agent="advisor")).output == {"cents": 900}
    assert "at most 1000" in world.prompts[1]["messages"][-1]["content"]


@pytest.mark.parametrize(("cents", "why"), [(9000, "cents: at most 1000"), (13, "SystemExit")])
def test_a_model_that_insists_fails_the_task(cents, why):
    task = run(replace(ADVISOR, retries=1), "Go.", model=[says({"cents": cents})] * 2)
    assert (task.status, why in task.error.detail) == ("failed", True)


def test_a_strict_type_takes_its_own_json():
    class Due(BaseModel):
        model_config = ConfigDict(strict=True)
        day: date

    answer = {"day": "2030-01-31"}
    assert run(Agent("due", output=Due), "Go.", model=[says(answer)]).output == answer


def test_a_refused_intent_is_dropped():
    agent = Agent("advisor", intent=Intent(Advice))
    task = run(agent, "Go.", model=[says({"cents": 9000}), says("Done.")])
    assert "9000" not in task.prompts[0]["messages"][-1]["content"]


def test_a_validator_that_hangs_refuses_the_answer(monkeypatch):
    release = threading.Event()

    class Slow(BaseModel):
        @model_validator(mode="after")
        def wait(self):
            release.wait()
            return self

    monkeypatch.setattr(validators, "TIMEOUT_SECONDS", 0.01)
    try:
        task = run(replace(ADVISOR, output=Slow), "Go.", model=[says({})] * 2)
    finally:
        release.set()
    assert "did not finish" in task.error.detail


class Claim(State):
    paid: int
    cents: int = 0
    advice: dict = {}  # noqa: RUF012

    @field_validator("cents")
    @classmethod
    def positive(cls, cents):
        if cents <= 0:
            raise ValueError("must be positive")
        return cents


class Capped(State):
    paid: int
    cents: int = 0

    @model_validator(mode="after")
    def within_payment(self):
        if self.cents > self.paid:
            raise ValueError("more than was paid")
        return self


@pytest.mark.parametrize(
    ("state", "into", "output", "bad", "good"),
    [
        (Capped, "cents", None, 9000, 50),
        (Claim, "cents", None, -5, 50),
        # The default of `cents` is refused too, but this answer did not cause that.
        (Claim, "advice", Advice, {"cents": 9000}, {"cents": 50}),
    ],
)
def test_a_workflow_takes_only_an_answer_that_its_validators_accept(state, into, output, bad, good):
    claim = Workflow("claim", state)
    claim.step("advise", Agent("advisor", input="{paid}", output=output), into=into)
    claim.step("end", End("advised", output=[into]))
    assert run(claim, {"paid": 100}, model=[says(bad), says(good)]).output == {into: good}
