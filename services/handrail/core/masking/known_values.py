"""Finds known values in a text, in time that hardly grows with the number of values.

A value is also found if it is escaped, is in another case, has its digits grouped differently, or
was *cut* short by a length limit.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from functools import cached_property

from handrail.core.masking.escapes import RewrittenText, Span, unescaped

# A value of at least this length is found anywhere, and a shorter one only as a whole word.
MIN_LONG_CHARS = 8
_PREFIX_CHARS = 64  # A value is identified by this many of its first characters.
_MIN_UNMARKED_CUT_CHARS = 100  # A text of this length may have been cut without a "…".
_INDEX_SIZE_RATIO = 8  # Each index is more than this many times as large as the next.

# Maps full-width characters to ASCII, and "+" (a space in a URL) and unusual spaces to a space.
# "İ" is listed because `str.lower` would turn it into two characters.
_FOLD_TABLE = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_FOLD_TABLE |= {ord(char): ord(" ") for char in "+＋\u3000\xa0"} | {ord("İ"): ord("i")}
_DIGIT_SEPARATOR = re.compile(r"((?<=[0-9])[ ()-]{1,2}(?=[0-9]))")
_CUT_MARK = re.compile(r"…|\.\.\.|\n\[(?:cut|go on)")
# Each of these matches two adjacent characters that have no word boundary between them.
_TWO_LETTERS_OR_TWO_DIGITS = re.compile(r"[a-z]{2}|[0-9]{2}")
_TWO_ALPHANUMERICS = re.compile(r"[a-z0-9]{2}")
# Matches a decimal point or a thousands separator inside a number.
_NUMBER_PUNCTUATION = re.compile(r"(?<=[0-9])(?:\.[0-9]|,[0-9]{3}(?![0-9]))")


def fold_case(text: str) -> str:
    """Removes differences of case and character width. Every character keeps its position."""
    return (text.replace("+", " ") if text.isascii() else text.translate(_FOLD_TABLE)).lower()


def search_forms(value: str) -> set[str]:
    """Returns the case-folded forms in which a value is searched for.

    They are the value itself, the value unescaped, and the value without separators between its
    digits. A very short value has no forms, because it would match everywhere.
    """
    decoded = fold_case(unescaped(value).text).strip()
    ungrouped = _DIGIT_SEPARATOR.sub("", decoded).lstrip("(")
    forms = {fold_case(value).strip(), decoded}
    if len(ungrouped) >= MIN_LONG_CHARS:
        forms.add(ungrouped)
    return {form for form in forms if len(form) >= (3 if form.isascii() else 2)}


class KnownValues:
    """Holds a growing set of values to search for.

    The values are spread over a few immutable indexes of decreasing size. New values are merged
    only with indexes of a similar size, so adding them one at a time stays cheap.
    """

    def __init__(self) -> None:
        self._pending: list[str] = []
        self._indexes: list[_Index] = []

    def add(self, forms: Collection[str]) -> None:
        """Adds forms that `search_forms` has returned."""
        self._pending += forms

    def find(self, text: str) -> list[Span]:
        """Returns the spans of the known values in a text. They may overlap."""
        return [span for index in self._updated_indexes() for span in index.find(text)]

    def find_tail(self, text: str) -> list[Span]:
        """Returns the span of a value's remainder, if the text begins partway through it."""
        return [span for index in self._updated_indexes() for span in index.find_tail(text)]

    def _updated_indexes(self) -> "list[_Index]":
        if self._pending:
            forms, self._pending = self._pending, []
            while self._indexes and len(self._indexes[-1].forms) <= _INDEX_SIZE_RATIO * len(forms):
                forms += self._indexes.pop().forms
            self._indexes.append(_Index(forms))
        return self._indexes


class _Index:
    """Finds a fixed set of search forms in a text, by binary search."""

    def __init__(self, forms: Collection[str]) -> None:
        self.forms = sorted(forms)
        self._short_forms = {form for form in forms if len(form) < MIN_LONG_CHARS}
        self._short_lengths = sorted(set(map(len, self._short_forms)), reverse=True)
        # The prefixes of the long forms. No prefix begins with another, so one binary search finds
        # the prefix that a text begins with.
        prefixes: list[str] = []
        for form in self.forms:
            if len(form) >= MIN_LONG_CHARS and not (prefixes and form.startswith(prefixes[-1])):
                prefixes.append(form[:_PREFIX_CHARS])
        self._prefixes = prefixes
        # The forms' first one and two characters rule out most positions in a text cheaply.
        self._first_pairs = {form[:2] for form in forms}
        first_chars = re.escape("".join(sorted({pair[0] for pair in self._first_pairs})))
        self._first_char = re.compile(f"[{first_chars}]")

    def find(self, text: str) -> Iterator[Span]:
        """Searches the text as it is, then unescaped, then without separators between digits."""
        decoded = unescaped(text)
        # Search the raw text too. Unescaping reads the '%41' in '%4111%' as 'A', which hides 4111.
        if decoded.text != text:
            yield from self._find(fold_case(text), self._short_lengths)
        folded = fold_case(decoded.text)
        for span in self._find(folded, self._short_lengths):
            yield decoded.original_span(*span)
        ungrouped = RewrittenText(folded, _DIGIT_SEPARATOR, lambda _: "")
        if ungrouped.text != folded:
            for span in self._find(ungrouped.text, []):
                yield decoded.original_span(*ungrouped.original_span(*span))

    def find_tail(self, text: str) -> Iterator[Span]:
        decoded = unescaped(text)
        folded, joined = fold_case(decoded.text), self._joined_forms
        # Find the longest prefix of the text that occurs anywhere in a form.
        lengths = range(1, len(folded) + 1)
        length = bisect_left(lengths, True, key=lambda n: folded[:n] not in joined)
        # That prefix is a match if it is too long to be a coincidence, or if a form ends with it.
        if length >= _PREFIX_CHARS or (length and f"{folded[:length]}\0" in joined):
            yield decoded.original_span(0, length)

    @cached_property
    def _joined_forms(self) -> str:
        return "".join(f"{form}\0" for form in self.forms)

    def _find(self, text: str, short_lengths: list[int]) -> Iterator[Span]:
        """Yields the matches in a case-folded text. Short forms must have one of these lengths."""
        cuts = [cut.start() for cut in _CUT_MARK.finditer(text)]
        first_pairs, prefixes = self._first_pairs, self._prefixes
        end = 0
        for candidate in self._first_char.finditer(text):
            start = candidate.start()
            if start < end or text[start : start + 2] not in first_pairs:
                continue
            ahead = text[start : start + _PREFIX_CHARS]
            if (index := bisect_right(prefixes, ahead)) and ahead.startswith(prefixes[index - 1]):
                length = self._match_long(text, start)
            else:
                length = self._match_cut(text, start, cuts)
                length = length or self._match_short(text, start, short_lengths)
            if length:
                end = start + length
                yield start, end

    def _match_long(self, text: str, start: int) -> int:
        """Returns the length of the longest common prefix of `text[start:]` and any form."""
        length = window = _PREFIX_CHARS // 2
        while length == window:  # The whole window agrees, so try one twice as long.
            window *= 2
            ahead = text[start : start + window]
            index = bisect_left(self.forms, ahead)
            nearest = self.forms[max(index - 1, 0) : index + 1]
            length = max(_common_prefix_length(ahead, form) for form in nearest)
        return length

    def _match_cut(self, text: str, start: int, cuts: list[int]) -> int:
        """Returns the length of a form that begins at `start` and was cut short, or 0.

        The text from `start` to the next cut must be a prefix of the form. `cuts` holds the
        positions of marks such as "…". The end of a long text also counts as a cut.
        """
        next_cut = bisect_right(cuts, start)
        is_marked = next_cut < len(cuts)
        length = (cuts[next_cut] if is_marked else len(text)) - start
        may_be_cut = is_marked or (len(text) >= _MIN_UNMARKED_CUT_CHARS and length > 4)
        if length > _PREFIX_CHARS or not may_be_cut:
            return 0
        part = text[start : start + length]
        index = bisect_left(self.forms, part)
        if index == len(self.forms) or not self.forms[index].startswith(part):
            return 0
        return length if length > 3 or _is_boundary(text, start, _TWO_LETTERS_OR_TWO_DIGITS) else 0

    def _match_short(self, text: str, start: int, lengths: list[int]) -> int:
        """Returns the length of a short form that is a whole word at `start`, or 0."""
        for length in lengths:
            end = start + length
            if len(part := text[start:end]) == length and part in self._short_forms:
                # A form of up to four characters needs a stricter word boundary, because it often
                # turns up inside an id, such as 1000 in "a1000b".
                in_word = _TWO_LETTERS_OR_TWO_DIGITS if length > 4 else _TWO_ALPHANUMERICS
                is_word = _is_boundary(text, start, in_word) and _is_boundary(text, end, in_word)
                in_number = _NUMBER_PUNCTUATION.match(text, end) or (
                    start and _NUMBER_PUNCTUATION.match(text, start - 1)
                )
                if is_word and not in_number:
                    return length
        return 0


def _is_boundary(text: str, position: int, in_word: re.Pattern[str]) -> bool:
    """Returns True unless the characters on both sides of a position match `in_word`."""
    return not (position and in_word.match(text, position - 1))


def _common_prefix_length(text: str, form: str) -> int:
    if text.startswith(form):
        return len(form)
    return bisect_left(range(1, len(text) + 1), True, key=lambda n: not form.startswith(text[:n]))
