"""Tests that a tool gets exactly the arguments that its approver was shown."""

import pytest

from handrail.config import ConfigError
from support.world import calls, says

MODULE = """
    import itertools, uuid
    from typing import Annotated
    from pydantic import AfterValidator, BaseModel, Field
    import handrail

    ran, counter = [], itertools.count()
    Cents = Annotated[int, AfterValidator(lambda euros: euros * 100)]

    class Payee(BaseModel):
        name: str
        ref: uuid.UUID = Field(default_factory=uuid.uuid4, serialization_alias="Ref")
        iban: str = Field("", exclude=True, alias="IBAN")

    class Renamed(BaseModel):
        full_name: str = ""

    def take_back(amount: Cents, account: str):
        ran.append(("undo", amount, account))

    @handrail.tool(level="critical", undo=take_back)
    def pay({}):
        ran.append({{name: value for name, value in locals().items()}})
"""
PLAIN = "amount: Cents, account: str = 'main'"


async def start(rig, world, signature, **arguments):
    world.script(calls("pay", **arguments), calls("ask_user", question="More?"), says("Done."))
    await rig.start(python=MODULE.format(signature), agent={"tools": ["pay", "ask_user"]})
    return await rig.submit()


async def deploy(rig, signature):
    await rig.reconfigure(python=MODULE.format(signature), agent={"tools": ["pay", "ask_user"]})


async def approve(rig):
    assert await rig.client().approve("t", request_id=(await rig.at_rest()).requests[0].request_id)


async def test_defaults_and_validators_apply_once_and_before_the_approval(rig, world):
    (request,) = (await start(rig, world, PLAIN, amount=5)).requests
    assert request.arguments == {"amount": 500, "account": "main"}
    await approve(rig)
    await rig.at_rest()
    assert await rig.client().abort("t")
    await rig.reaches("aborted")
    assert rig.module.ran == [request.arguments, ("undo", 500, "main")]


async def test_an_edit_that_a_validator_changes_is_shown_again(rig, world):
    await start(rig, world, PLAIN, amount=5)
    assert await rig.client().modify("t", {"amount": 7}, approve=True)
    (request,) = (await rig.at_rest()).requests
    assert (request.arguments["amount"], rig.module.ran) == (700, [])


async def test_an_edit_of_another_argument_is_approved_with_it(rig, world):
    await start(rig, world, PLAIN, amount=5)
    assert await rig.client().modify("t", {"amount": 500, "account": "spare"}, approve=True)
    await rig.at_rest()
    assert rig.module.ran == [{"amount": 500, "account": "spare"}]


async def test_a_random_default_runs_as_it_was_shown(rig, world):
    view = await start(rig, world, f"payee: Payee, {PLAIN}", amount=5, payee={"name": "Li"})
    await approve(rig)
    await rig.at_rest()
    (ran,) = rig.module.ran
    assert (str(ran["payee"].ref), ran["amount"]) == (
        view.requests[0].arguments["payee"]["ref"],
        500,
    )


async def test_arguments_that_differ_each_time_cannot_be_approved(rig, world):
    signature = f"n: Annotated[int, AfterValidator(lambda _: next(counter))], {PLAIN}"
    assert (await start(rig, world, signature, amount=5, n=-1)).requests[0].kind == "question"
    (refusal,) = await rig.events("call_abandoned")
    assert ("other arguments each time" in refusal["error"], rig.module.ran) == (True, [])


@pytest.mark.parametrize("arguments", [{}, {"amount": -5}, {"amount": 5}])
async def test_a_field_as_a_default_gives_its_bounds_and_its_value(rig, world, arguments):
    signature = "amount: int = Field(..., gt=0), account: str = Field(default='main')"
    (request,) = (await start(rig, world, signature, **arguments)).requests
    assert request.arguments == (
        {"amount": 5, "account": "main"} if arguments.get("amount") == 5 else None
    )


async def test_a_default_that_a_deploy_changes_runs_as_it_was_approved(rig, world):
    await start(rig, world, PLAIN, amount=5)
    await deploy(rig, PLAIN.replace("main", "other"))
    await approve(rig)
    await rig.at_rest()
    assert rig.module.ran == [{"amount": 500, "account": "main"}]


async def test_an_argument_that_a_deploy_adds_needs_a_new_approval(rig, world):
    await start(rig, world, PLAIN, amount=5)
    await deploy(rig, f"{PLAIN}, fee: int = 9")
    await approve(rig)
    assert ((await rig.at_rest()).requests[0].arguments["fee"], rig.module.ran) == (9, [])


async def test_a_call_waits_if_a_deploy_renames_its_argument(rig, world):
    await start(rig, world, f"{PLAIN}, cap: int | None = None", amount=5, cap=3)
    await deploy(rig, f"{PLAIN}, most: int | None = None")
    await approve(rig)
    (view,) = await rig.parked(1)
    assert view.waiting_for.reason == "a worker that has the argument cap of tool pay"
    await deploy(rig, f"{PLAIN}, cap: int | None = None")
    await rig.reaches("queued", "running", "waiting")
    assert (await rig.client().get("t", wait=30)).requests[0].kind == "question"
    assert rig.module.ran == [{"amount": 500, "account": "main", "cap": 3}]


async def test_integers_are_sent_as_integers(rig, world):
    either = {"anyOf": [{"type": "integer"}, {"type": "null"}]}
    properties = {"n": {"type": "integer"}, "all": {"items": either}, "x": {"type": "number"}}
    world.script(calls("pay", n=50.0, all=[1.0], x=2.0), calls("pay", n=1e22), says("Done."))
    await rig.start(rig.tool("pay", parameters={"properties": properties}))
    await rig.submit()
    assert [repr(request.body) for request in world.requests] == ["{'n': 50, 'all': [1], 'x': 2.0}"]
    assert "may have lost digits" in (await rig.events("call_abandoned"))[0]["error"]


async def test_an_argument_that_the_request_has_no_place_for_is_refused(rig, world):
    world.script(calls("pay", amount=5), says("Done."))
    http, parameters = {"body": {"amount": "{cents}"}}, {"properties": {"cents": {}}}
    await rig.start(rig.tool("pay", "critical", http=http, parameters=parameters))
    assert ((await rig.submit()).status, world.requests) == ("succeeded", [])


async def test_a_deploy_cannot_loosen_the_patterns_in_a_flow_snapshot(rig, world):
    def mail(pattern):
        return rig.tool("mail", parameters={"properties": {"to": {}}}, allow={"to": [pattern]})

    world.script(calls("mail", to="x@evil.example"), says("Done."))
    await rig.start(mail("*@acme.example"), workers=0)
    await rig.enqueue(["t"])
    await rig.reconfigure(mail("*"))
    await rig.run("worker")
    assert ((await rig.at_rest()).status, world.requests) == ("succeeded", [])


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_write_that_is_a_generator_is_refused_at_load(rig, kind):
    with pytest.raises(ConfigError, match="ship is a generator"):
        rig.configure(python=f"import handrail\n@handrail.tool\n{kind} ship():\n    yield 1")


async def test_a_field_that_a_model_would_not_serialise_is_shown(rig, world):
    payee = {"name": "Li", "IBAN": "DE02"}
    view = await start(rig, world, f"payee: Payee, {PLAIN}", amount=5, payee=payee)
    assert view.requests[0].arguments["payee"]["iban"] == "DE02"


async def test_a_call_waits_if_a_deploy_renames_a_nested_field(rig, world):
    await start(rig, world, f"payee: Payee, {PLAIN}", amount=5, payee={"name": "Li"})
    await deploy(rig, f"payee: Renamed, {PLAIN}")
    await approve(rig)
    assert "the argument payee.name" in (await rig.parked(1))[0].waiting_for.reason


GENERATED = """
    import uuid, handrail
    from pydantic import BaseModel, Field
    refs = []

    class Refund(BaseModel):
        ref: uuid.UUID = Field(default_factory=uuid.uuid4)

    def find(refund: Refund):
        return refund.ref in refs

    @handrail.tool(reconcile=find, timeout="1s")
    def pay(refund: Refund):
        refs.append(refund.ref)
        raise ConnectionResetError
"""


async def test_reconcile_gets_the_generated_default_that_was_paid(rig, world):
    world.script(calls("pay", refund={}), says("Done."))
    await rig.start(python=GENERATED, agent={"tools": ["pay"]})
    assert ((await rig.submit()).status, len(rig.module.refs)) == ("succeeded", 1)


async def test_a_write_whose_argument_contains_a_redaction_mark_is_not_sent(rig, world):
    world.script(calls("look"), calls("pay", to="acct-[secret]"), says("Done."))
    world.tools["look"] = lambda _: "acct-10004217"
    look = rig.tool("look", "read", http={"headers": {"X-Merchant": "10004217"}})
    await rig.start(look | rig.tool("pay"))
    await rig.submit()
    assert world.called == ["look"]
