"""Tests that a state's validators convert input once, and check values that are set later."""

FLOWS = """
    from pydantic import field_validator
    from handrail import Ask, End, Next, State, Workflow

    class Claim(State):
        amount: int
        tip: int = 0
        cents: int = 0

        @field_validator("amount")
        @classmethod
        def _to_cents(cls, dollars):
            assert dollars < 100, "too many dollars"
            return dollars * 100

        @field_validator("tip")
        @classmethod
        def _is_modest(cls, tip):
            assert tip < 50, "too large a tip"
            return tip

    claim = Workflow("claim", Claim)
    claim.step("ask", Ask("Tip?"), into="tip")
    claim.step("add", lambda s: Next().set(cents=s.amount + s.tip))
    claim.step("done", End("paid", output=["cents"]))
"""


async def test_a_rule_sees_input_converted_once_and_an_answer_is_still_checked(rig):
    await rig.start(python=FLOWS)
    await rig.submit({"amount": 5}, "claim")
    await rig.at_rest()
    refused = await rig.request("POST", "/v1/tasks/t/answers", "alice", json={"answer": 50})
    assert "too large a tip" in refused.json()["detail"]
    await rig.request("POST", "/v1/tasks/t/answers", "alice", json={"answer": 7})
    assert (await rig.reaches("succeeded", "failed")).output == {"cents": 507}
