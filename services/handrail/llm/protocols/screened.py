"""Tagged calls for small models, which call a tool whenever the request can fill its parameters.

The first turn is therefore asked twice. Shown only what the tools are for, the model decides
whether one fits. Only if it begins a call is it shown their parameters.
"""

from collections.abc import Iterator, Sequence

from handrail.core.values import Json, JsonObject
from handrail.llm.protocols.base import Protocol, Reading, message, spaced
from handrail.llm.protocols.tagged import CLOSE, OPEN, Tagged
from handrail.llm.wire import Completion, Constraints

_RULES = (
    "You are given tools and a query. Call a tool only if it gives exactly what the query asks "
    "for, or is a needed step towards that. If none does, say so and do not call any."
)
_DECLINED = "The query cannot be answered with the provided tools."


def _asking(query: str, tools: Sequence[JsonObject]) -> JsonObject:
    return message("user", f"<tools>{spaced(tools)}</tools>\n{query}")


def _offering(query: str, **purposes: str) -> JsonObject:
    return _asking(query, [{"name": name, "description": d} for name, d in purposes.items()])


def _declining(query: str, **purposes: str) -> Iterator[JsonObject]:
    yield _offering(query, **purposes)
    yield message("assistant", _DECLINED)


def _calling(tool: str, result: str, **arguments: Json) -> Iterator[JsonObject]:
    call = spaced([{"name": tool, "arguments": arguments}])
    yield message("assistant", f"{OPEN}{call}{CLOSE}")
    yield message("user", f"<tool_response>{result}</tool_response>")


# The same for every agent, and ahead of its tools, so that a server reads it only once.
# Nothing here is a write, which a model might take for something that it has done.
_PRACTICE = (
    _offering(
        "Where was the author of Emma born?",
        book_author="Find who wrote a book.",
        birthplace="Find where a person was born.",
    ),
    *_calling("book_author", "Jane Austen", title="Emma"),
    *_calling("birthplace", "Steventon", person="Jane Austen"),
    message("assistant", "Jane Austen was born in Steventon."),
    *_declining("How many people live in Oslo?", forecast="Get the weather forecast for a city."),
    *_declining(
        "Calculate the sales tax on 250 dollars at 8 percent.",
        loan_payment="Calculate the monthly payment on a loan.",
    ),
    _offering("What is 3 miles in km?", convert_units="Convert a quantity to another unit."),
    *_calling("convert_units", "4.83", value=3, unit="miles", to="km"),
    message("assistant", "3 miles is 4.83 km."),
    *_declining("Who owns the restaurant Noma?", free_tables="List free tables at a restaurant."),
    *_declining(
        "How many days does a 4 kg box take to ship?",
        shipping_cost="Calculate the cost of shipping a box.",
    ),
    *_declining(
        "Find the cheapest hotel in Rome for 2 nights.",
        find_flights="Find flights between two airports.",
    ),
    *_declining(
        "Estimate the calories burned in a 5 km run.",
        body_fat="Estimate body fat from waist and height.",
    ),
)


class Screened(Tagged):
    screen = "screening"

    def guidance(self) -> str:
        return "\n".join(filter(None, [_RULES, Protocol.guidance(self)]))

    def arrange(self, messages: list[JsonObject]) -> list[JsonObject]:
        system, first, *rest = messages
        return [system, *_PRACTICE, _asking(first["content"], self._shown()), *rest]

    def _shown(self) -> Sequence[JsonObject]:
        return self.setting.tools


class Screening(Screened):
    """The first asking. An answer in words stands; a call is stopped as soon as it begins."""

    def constraints(self, may_call: bool) -> Constraints:
        return Constraints(stop=('{"name"',))

    def read(self, completion: Completion) -> Reading:
        if completion.calls or OPEN in completion.text:
            return Reading("", problem="a call needs the tools' parameters")
        return self.answer(completion.text)

    def _shown(self) -> Sequence[JsonObject]:
        return [{key: tool[key] for key in ("name", "description")} for tool in self.setting.tools]
