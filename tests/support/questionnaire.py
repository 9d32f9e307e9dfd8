"""Holds the source of a workflow that pays, and then asks a person for a value of each type."""

QUESTIONNAIRE = """
    from typing import Literal
    from handrail import Ask, End, State, Workflow

    class Order(State):
        n: int
        receipt: str = ""
        version: str = ""
        rush: bool = False
        size: int = 0
        speed: Literal["slow", "fast"] = "slow"

    flow = Workflow("flow", Order)
    flow.step("pay", "pay", into="receipt")
    for name in ("version", "rush", "size", "speed"):
        flow.step(name, Ask(name + "?"), into=name)
    flow.step("done", End("done", output=["receipt", "version", "rush", "size", "speed"]))
"""
