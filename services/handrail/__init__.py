"""Runs LLM agents with durable steps, safe side effects and people in the loop."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from handrail.api.responses import RequestView as RequestView
    from handrail.api.responses import TaskView as TaskView
    from handrail.api.responses import Verdict as Verdict
    from handrail.client import *  # noqa: F403
    from handrail.sdk import *  # noqa: F403
else:
    # Every other public name is in `handrail.sdk`.
    _PACKAGES = {
        **dict.fromkeys(("AsyncClient", "Client", "HandrailError"), "client"),
        **dict.fromkeys(("RequestView", "TaskView", "Verdict"), "api.responses"),
    }

    def __getattr__(name: str) -> object:
        # Names load on first use, so that `handrail --help` need not wait for pydantic and httpx.
        if name == "__all__":
            return [*import_module("handrail.sdk").__all__, *_PACKAGES]
        package = import_module(f"handrail.{_PACKAGES.get(name, 'sdk')}")
        if name not in (*_PACKAGES, *getattr(package, "__all__", ())):
            raise AttributeError(f"handrail has no {name!r}")
        return getattr(package, name)
