"""Decodes the escapes in a text, and maps positions in the result back to the original."""

import html
import re
from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import TypeAlias

Span: TypeAlias = tuple[int, int]  # A start and an end, as in a slice.

_HEX = "[0-9a-fA-F]"
_PERCENT = "%(?:25)*"  # A percent sign, which may itself have been URL-encoded several times.
# Each match decodes to at most one character. A run of backslashes counts as a single backslash,
# so JSON inside JSON decodes in one pass. An escape that ends at "…" was cut in two.
_ESCAPE = re.compile(
    rf"(\\++(?:u[dD][89abAB]{_HEX}{{2}}\\++u{_HEX}{{4}}|u{_HEX}{{4}}"
    rf"|x[c-f]{_HEX}(?:\\++x[89ab]{_HEX}){{1,3}}|x{_HEX}{{2}}|[ux]{_HEX}{{0,3}}(?=…)|[^…%&]?)"
    rf"|{_PERCENT}(?:[c-fC-F]{_HEX}(?:{_PERCENT}[89abAB]{_HEX}){{0,3}}|{_HEX}{{2}}|{_HEX}?(?=…))"
    rf"|&(?:amp;)*(?:quot|apos|amp|lt|gt|nbsp|#[0-9]{{1,7}}|#[xX]{_HEX}{{1,6}});)"
)
_CONTROL_CHARS = {"n": "\n", "r": "\r", "t": "\t"}


class RewrittenText:
    """Holds a text in which every match of a pattern is replaced by at most one character."""

    def __init__(
        self, original: str, pattern: re.Pattern[str], replacement: Callable[[str], str]
    ) -> None:
        """Rewrites `original` into `text`. The whole pattern must be one capturing group."""
        self.original = original
        # The matches are the pieces at odd indexes.
        self._old_pieces = pattern.split(original)
        self._new_pieces = self._old_pieces.copy()
        self._new_pieces[1::2] = map(replacement, self._old_pieces[1::2])
        self.text = "".join(self._new_pieces)

    def original_span(self, start: int, end: int) -> Span:
        """Returns where a span of `text`, which must not be empty, is in the original."""
        original_start = self._original_char_span(start)[0]
        if self.text.startswith("…", end):
            # The text was cut here. Include any escape that the cut broke, up to the "…".
            return original_start, self._original_char_span(end)[0]
        return original_start, self._original_char_span(end - 1)[1]

    def original_char(self, index: int) -> str:
        """Returns how the original writes one character of `text`, such as `%22` for a quote."""
        return self.original[slice(*self._original_char_span(index))]

    def index_in_text(self, original_index: int) -> int:
        """Returns the index in `text` that corresponds to an index in the original."""
        old_starts, new_starts = self._piece_starts
        piece = bisect_right(old_starts, original_index) - 1
        return new_starts[piece] + (0 if piece % 2 else original_index - old_starts[piece])

    def _original_char_span(self, index: int) -> Span:
        old_starts, new_starts = self._piece_starts
        piece = bisect_right(new_starts, index) - 1
        if piece % 2:
            return old_starts[piece], old_starts[piece + 1]
        start = old_starts[piece] + index - new_starts[piece]
        return start, start + 1

    @cached_property
    def _piece_starts(self) -> tuple[list[int], list[int]]:
        """Returns where each piece starts in the original, and where it starts in `text`."""
        old_starts = [0, *accumulate(map(len, self._old_pieces))]
        new_starts = [0, *accumulate(map(len, self._new_pieces))]
        return old_starts, new_starts


def unescaped(text: str) -> RewrittenText:
    """Decodes the escapes of JSON, Python, URLs and XML. Drops an escape that was cut in two."""
    # Only short escapes are cached, because a run of backslashes can be of any length.
    return RewrittenText(text, _ESCAPE, lambda e: _decode_cached(e) if len(e) < 32 else _decode(e))


def _decode(escape: str) -> str:
    """Returns the character that an escape stands for, or "" if it is incomplete."""
    if escape[0] == "&":
        return html.unescape(escape.replace("amp;", ""))
    body = escape.lstrip("\\")
    if len(body) < 2:
        return _CONTROL_CHARS.get(body, body.strip("%ux"))
    if body[0] == "u":
        units = "".join(re.findall(f"u({_HEX}{{4}})", body))
        return bytes.fromhex(units).decode("utf-16-be", "ignore")[:1]
    data = bytes.fromhex("".join(re.findall(f"(?:x|{_PERCENT})({_HEX}{{2}})", body)))
    return data.decode("latin-1" if body[0] == "x" and len(data) == 1 else "utf-8", "ignore")[:1]


_decode_cached = lru_cache(4096)(_decode)
