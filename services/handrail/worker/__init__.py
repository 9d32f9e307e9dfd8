"""Claims tasks while there are free slots, and runs them."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Worker"]

if TYPE_CHECKING:
    from handrail.worker.service import Worker
else:

    def __getattr__(name: str) -> object:
        # `Worker` is imported on demand, so that the test kit can import the dispatcher without
        # loading Redis's client and a web server.
        if name != "Worker":
            raise AttributeError(f"handrail.worker has no {name!r}")
        return import_module("handrail.worker.service").Worker
