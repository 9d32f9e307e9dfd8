"""The ways of having a model call tools."""

from handrail.llm.protocols.actions import Actions
from handrail.llm.protocols.base import Protocol, ProtocolOptions
from handrail.llm.protocols.constrained import ConstrainedJson
from handrail.llm.protocols.native import Native
from handrail.llm.protocols.screened import Calling, Screened, Screening
from handrail.llm.protocols.tagged import Tagged

__all__ = ["PROTOCOLS", "Protocol", "ProtocolOptions"]

PROTOCOLS: dict[str, type[Protocol]] = {
    "native": Native,
    "json": ConstrainedJson,
    "tagged": Tagged,
    "screened": Screened,
    "screening": Screening,
    "calling": Calling,
    "actions": Actions,
}
