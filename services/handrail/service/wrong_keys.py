"""Counts, logs and throttles the wrong API keys that clients send to one replica.

A valid key is never throttled, so a client cannot lock out others who share its IP address.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from ipaddress import IPv6Address, IPv6Network

from handrail.api.messages import Refusal
from handrail.telemetry import metrics

log = logging.getLogger(__name__)

WINDOW_SECONDS = 60.0  # Each limit below applies to one window.
MAX_WRONG_KEYS = 20  # An address is throttled after this many wrong keys.
MAX_ADDRESSES = 10_000  # Addresses beyond this many share one count.
MAX_LOG_LINES = 20


class Throttled(Refusal):
    """Refuses a wrong key from an address that has sent too many."""

    def __init__(self, seconds: int) -> None:
        detail = "this key is wrong, and too many wrong keys have come from this address"
        super().__init__("too_many_wrong_keys", detail)
        self.headers = {"Retry-After": str(seconds)}


class WrongKeys:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._counts: Counter[str] = Counter()
        self._window_ends, self._logged_lines = -math.inf, 0

    def count(self, address: str, route: str) -> None:
        """Records a wrong key. Raises Throttled if its address has sent too many."""
        if (now := self._clock()) >= self._window_ends:
            self._counts.clear()
            self._window_ends, self._logged_lines = now + WINDOW_SECONDS, 0
        source = _network_of(address)
        if source not in self._counts and len(self._counts) >= MAX_ADDRESSES:
            source = "other addresses"
        self._counts[source] += 1
        count = self._counts[source]
        metrics.WRONG_KEYS.labels("throttled" if count > MAX_WRONG_KEYS else "refused").inc()
        if count == 1:
            self._log("unauthorized", "a wrong key came from %s", address, route)
        elif count == MAX_WRONG_KEYS + 1:
            self._log("wrong_keys_throttled", "too many wrong keys came from %s", source, route)
        if count > MAX_WRONG_KEYS:
            raise Throttled(math.ceil(self._window_ends - now))

    def _log(self, event: str, message: str, address: str, route: str) -> None:
        self._logged_lines += 1
        if self._logged_lines <= MAX_LOG_LINES:
            log.warning(
                message, address, extra={"event": event, "address": address, "route": route}
            )


def _network_of(address: str) -> str:
    """Returns an IPv6 address's /64, since one host may use all of it. IPv4 is not grouped."""
    try:
        parsed = IPv6Address(address)
    except ValueError:
        return address
    return str(parsed.ipv4_mapped or IPv6Network((int(parsed), 64), strict=False))
