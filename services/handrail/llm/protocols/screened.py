"""Implements the `screened` protocol, for small models that call a tool even when none fits.

Such a model calls any tool whose parameters it can fill from the input. So the first turn takes up
to two model requests. `Screening` shows only the tools' names and descriptions, and the model
decides whether one fits. If it begins a call, `Calling` shows the parameters and constrains the
reply to a call. Later turns use the `json` protocol.
"""

from collections.abc import Mapping
from typing import ClassVar

from handrail.llm.protocols.base import (
    CALL_IN_TEXT,
    ParsedReply,
    ToolProtocol,
    message,
    spaced_json,
)
from handrail.llm.protocols.constrained import ConstrainedJson
from handrail.llm.protocols.tagged import CLOSE, OPEN, Tagged
from handrail.llm.wire import Completion, Constraints
from handrail.util.json import Json, JsonObject

_RULES = (
    "You are given tools and a query. Call the tool that answers the query, or is a step towards "
    "that. If no tool can, refuse."
)
_DECLINED = "The query cannot be answered with the provided tools."
_CALL_BEGUN = "a call needs the tools' parameters"


def _tagged_call(tool: str, **arguments: Json) -> str:
    return f"{OPEN}{spaced_json([{'name': tool, 'arguments': arguments}])}{CLOSE}"


# Each example is a query, the tools on offer and the right reply. Most are near misses, because
# the model is biased towards calling. None shows a write, which the model might think it had made.
_EXAMPLES = (
    (
        "Where is my parcel ZX81?",
        {"locate_parcel": "Find where a parcel is.", "list_orders": "List a customer's orders."},
        _tagged_call("locate_parcel", code="ZX81"),
    ),
    (
        "How many people live in Oslo?",
        {"get_weather": "Get the weather forecast for a city."},
        _DECLINED,
    ),
    (
        "Calculate the sales tax on 250 dollars at 8 percent.",
        {"loan_payment": "Calculate the monthly payment on a loan."},
        _DECLINED,
    ),
    (
        "Estimate the yield of a 12 hectare wheat field with 600 mm of rain and sandy soil.",
        {"crop_yield": "Estimate a harvest."},
        _tagged_call("crop_yield", crop="wheat", hectares=12, rain=600, soil="sandy"),
    ),
    (
        "Who owns the restaurant Noma?",
        {"find_table": "Find a free table at a restaurant."},
        _DECLINED,
    ),
    (
        "How many days does a 4 kg box take to ship?",
        {"shipping_cost": "Calculate the cost of shipping a box."},
        _DECLINED,
    ),
)


class Screened(ConstrainedJson):
    """Acts as the `json` protocol, except that the first turn is screened."""

    screening_protocol = "screening"


class Calling(ConstrainedJson):
    """Asks for the call itself, after the model has chosen during screening to make one."""

    must_call = True


class Screening(Tagged):
    """Asks whether any tool fits. An answer in words is final; a call is stopped after its name."""

    next_protocols: ClassVar[Mapping[str, str]] = {_CALL_BEGUN: "calling"}

    def guidance(self) -> str:
        return "\n".join(filter(None, [_RULES, ToolProtocol.guidance(self)]))

    def arrange(self, messages: list[JsonObject]) -> list[JsonObject]:
        """Inserts `_EXAMPLES` before the agent's tools, so that a server can cache the examples."""
        system, first, *rest = messages
        descriptions = {tool["name"]: tool["description"] for tool in self.options.tools}
        examples = []
        for query, tools, reply in _EXAMPLES:
            examples += [_query_message(tools, query), message("assistant", reply)]
        return [system, *examples, _query_message(descriptions, first["content"]), *rest]

    def constraints(self, may_call: bool) -> Constraints:
        return Constraints(stop=('"arguments":',))

    def read_calls(self, completion: Completion) -> ParsedReply:
        return ParsedReply("", problem=_CALL_BEGUN)

    def read_text(self, text: str) -> ParsedReply:
        parsed = self.read_answer(text)
        call_begun = OPEN in text or parsed.problem == CALL_IN_TEXT
        return ParsedReply("", problem=_CALL_BEGUN) if call_begun else parsed


def _query_message(descriptions: dict[str, str], query: str) -> JsonObject:
    """Returns a user message that lists tools by name and description, followed by the query."""
    tools = [
        {"name": name, "description": description} for name, description in descriptions.items()
    ]
    return message("user", f"<tools>{spaced_json(tools)}</tools>\n{query}")
