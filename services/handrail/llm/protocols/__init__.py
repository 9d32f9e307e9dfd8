"""Lists the protocols: the formats in which a model is offered tools and calls them."""

from handrail.llm.protocols.actions import Actions
from handrail.llm.protocols.base import ProtocolOptions, ToolProtocol
from handrail.llm.protocols.constrained import ConstrainedJson
from handrail.llm.protocols.native import Native
from handrail.llm.protocols.screened import Calling, Screened, Screening
from handrail.llm.protocols.tagged import Tagged

__all__ = ["PROTOCOLS", "ProtocolOptions", "ToolProtocol"]

# These names must not change, because journals store them. `screening` and `calling` are stages of
# `screened`, and cannot be chosen as a model's `protocol`.
PROTOCOLS: dict[str, type[ToolProtocol]] = {
    "native": Native,
    "json": ConstrainedJson,
    "tagged": Tagged,
    "screened": Screened,
    "screening": Screening,
    "calling": Calling,
    "actions": Actions,
}
