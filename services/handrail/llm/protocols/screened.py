"""For small models, which call a tool whenever the request can fill its parameters.

The first turn is therefore asked twice. Shown only what the tools are for, the model decides
whether one fits. Only if it begins a call is it shown their parameters, and held to
their schemas. Later turns are constrained JSON.
"""

from collections.abc import Mapping
from typing import ClassVar

from handrail.llm.protocols.base import CALL_IN_TEXT, ParsedReply, Protocol, message, spaced
from handrail.llm.protocols.constrained import ConstrainedJson
from handrail.llm.protocols.tagged import CLOSE, OPEN, Tagged
from handrail.llm.wire import Completion, Constraints
from handrail.util.json import Json, JsonObject

_RULES = (
    "You are given tools and a query. Call the tool that answers the query, or is a step towards "
    "that. If no tool can, refuse."
)
_DECLINED = "The query cannot be answered with the provided tools."
_BEGUN = "a call needs the tools' parameters"


def _calling(tool: str, **arguments: Json) -> str:
    return f"{OPEN}{spaced([{'name': tool, 'arguments': arguments}])}{CLOSE}"


# Query, tools, reply. Most are near misses, because the model's own leaning is to call.
# None is a write, which the model might take for something that it has done.
_PRACTICE = (
    (
        "Where is my parcel ZX81?",
        {"locate_parcel": "Find where a parcel is.", "list_orders": "List a customer's orders."},
        _calling("locate_parcel", code="ZX81"),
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
        _calling("crop_yield", crop="wheat", hectares=12, rain=600, soil="sandy"),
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
    screen = "screening"


class Calling(ConstrainedJson):
    """The second asking. The model has chosen to call, so only the call is left to write."""

    must_call = True


class Screening(Tagged):
    """The first asking. An answer in words stands; a call is stopped once it has a name."""

    sequels: ClassVar[Mapping[str, str]] = {_BEGUN: "calling"}

    def guidance(self) -> str:
        return "\n".join(filter(None, [_RULES, Protocol.guidance(self)]))

    def arrange(self, messages: list[JsonObject]) -> list[JsonObject]:
        """The practice goes ahead of the tools, where a server need read it only once."""
        system, first, *rest = messages
        purposes = {tool["name"]: tool["description"] for tool in self.setting.tools}
        practice = []
        for query, tools, reply in _PRACTICE:
            practice += [_offering(tools, query), message("assistant", reply)]
        return [system, *practice, _offering(purposes, first["content"]), *rest]

    def constraints(self, may_call: bool) -> Constraints:
        return Constraints(stop=('"arguments":',))

    def read_calls(self, completion: Completion) -> ParsedReply:
        return ParsedReply("", problem=_BEGUN)

    def read_text(self, text: str) -> ParsedReply:
        reading = self.answer(text)
        begun = OPEN in text or reading.problem == CALL_IN_TEXT
        return ParsedReply("", problem=_BEGUN) if begun else reading


def _offering(purposes: dict[str, str], query: str) -> JsonObject:
    tools = [{"name": name, "description": purpose} for name, purpose in purposes.items()]
    return message("user", f"<tools>{spaced(tools)}</tools>\n{query}")
