"""Finds the values of named fields in text: JSON, reprs, `key=value`, XML and pydantic's errors.

The text may be malformed, or cut short with a "…", so it is scanned rather than parsed. Each search
resumes where the last value ended, which keeps the time linear.
"""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

from handrail.core.masking.escapes import RewrittenText, Span, unescaped
from handrail.core.masking.values import MASKED, STARS
from handrail.util.text import normalize

# Matches an opening quote, or an opening bracket such as `[` or `Secret(`. It does not match the
# area code of a phone number, as in `(415) 555-0132`.
_OPENING = re.compile(r"""[bur]?(?P<quote>["'])|(?!\(\d{2,4}\)[ -]\d)[\w.]{0,40}+[(\[{]""")
_QUOTE_OR_LINE_END = re.compile(r"""["'\n]""")
_NESTED_TOKEN = re.compile(r"""["'()\[\]{}]|[^\s"'()\[\]{},:=]++""")
_AFTER_KEY = re.compile(r"\s{0,9}[:=(]")
_AFTER_VALUE = re.compile(r"\s{0,9}(?:[,}\]]|$)")
_XML_MARKUP = re.compile(r"<!\[CDATA\[|\]\]>|<[^<>]*+>")
_UP_TO_NEXT_TAG = re.compile(r"[^<\n]*")
_URL_VALUE = re.compile(r"[A-Za-z0-9%+._~@*-]*+")

_BARE_CHAR = r"""[^\s,;&|"'<>(){}\[\]…，；。、）]"""
_WORD_CHAR = rf"(?:{_BARE_CHAR}|(?<=\w)'(?=\w))"
_WORD_END = rf"(?<![:=])(?![:=]|{_BARE_CHAR})"
# Matches a value that has no quotes or brackets to show where it ends.
_BARE_VALUE = re.compile(
    # A value that is masked already.
    r"\*{4}[0-9]{0,4}+(?![0-9a-zA-Z*-])"
    # A number in groups, as cards, phones and accounts are written.
    r"|[A-Z]{2}\d\d(?: [A-Z0-9]{4}\b)++(?: [A-Z0-9]{1,3}\b)?"
    r"|(?:\+?\d{1,4}|[A-Z]{2}|\(\d{2,4}\))(?:[ +-]\d{1,7}(?![.,]?\d))++(?![a-zA-Z@_-])"
    # A house number and a street.
    rf"|\d{{1,5}}(?: [A-Z][a-z]++\.?{_WORD_END})++"
    # One word with a digit or an @. A number also ends at Chinese prose, which follows it with no
    # space.
    rf"|[0-9][0-9.xX-]*+(?=[\u4e00-\u9fff])|(?={_BARE_CHAR}*?[\d@]){_BARE_CHAR}++"
    # Words, up to a number or the next key.
    rf"|{_WORD_CHAR}++(?: (?:(?![\d:=]){_WORD_CHAR})++{_WORD_END})*+"
)
_NO_VALUE = re.compile(r"null|none|nil|undefined|true|false", re.I)
# After a field's name and a colon, these words begin an error message rather than a value.
_ERROR_MESSAGE = re.compile(
    r"(?:this|it|is|has|not|must|should|cannot|can't|does|expected|field|input|value|str|string"
    r"|invalid|required|missing|unknown|extra|too|already|declined|expired|HTTP)(?: |$)",
    re.I,
)
# Pydantic cuts the middle out of a long input, which can separate a value from its name.
_AFTER_CUT_INPUT = re.compile(r"""input_value=(?!["']).{1,30}?\.{3}(.{1,50}?)(?:, input_type=|…)""")


class FoundValue(NamedTuple):
    """Says where a field's value is in a text, and what it is."""

    span: Span
    values: list[str]  # The value with its escapes decoded, or the parts of a nested value.
    is_whole: bool  # False if the value may have been cut short.


class _Patterns(NamedTuple):
    before_value: re.Pattern[str]  # Matches a field's name and whatever leads up to its value.
    before_pydantic_input: re.Pattern[str]  # Matches a field's error up to `input_value=`.
    end_tag: re.Pattern[str]  # Matches the XML end tag of a field.


def find_fields(text: str, names: frozenset[str]) -> list[FoundValue]:
    """Returns the values of the fields with these names, which must come from `normalize`."""
    patterns = _patterns(names)
    decoded = unescaped(text)
    found: list[FoundValue] = []
    if patterns.before_value.search(decoded.text):
        found += _Scanner(decoded, names).scan(patterns.before_value)
    if "input_value=" in decoded.text:
        found += _Scanner(decoded, names).scan(patterns.before_pydantic_input)
        # What follows pydantic's "..." may belong to any field. It is hidden here, but is not
        # returned as a value to be hidden in other texts.
        tails = (tail for tail in _AFTER_CUT_INPUT.finditer(decoded.text) if STARS not in tail[1])
        found += (FoundValue(decoded.original_span(*tail.span(1)), [], False) for tail in tails)
    return found


@lru_cache(256)
def _patterns(names: Collection[str]) -> _Patterns:
    # A name may have a separator between any two characters: "cardnumber" matches `card_number`.
    name = "(?:{})".format("|".join("[_ -]?".join(map(re.escape, name)) for name in names))
    tag = rf"(?:[\w.-]{{1,40}}:)?{name}"
    gap = r"\s{0,200}+"
    before_value = (
        # <ssn>
        rf"""(?P<element><{tag}(?:\s(?!value=)[^<>]{{0,200}}+)?(?<!/)>)"""
        # ('ssn', '123') or ["ssn","123"]
        rf"""|[(\[]["']{name}["'], ?(?=["']?\+?\d)"""
        # <field name="ssn">
        rf"""|(?P<attribute>=["']{name}["']>)"""
        # "ssn": or ssn= or (ssn)= or **ssn:** or "ssn", "value":
        rf"""|(?<![a-z0-9_-])(?:--)?{name}(?P<closer>["'\])*`]{{0,2}}+){gap}"""
        rf"""(?:(?:,|(?<=\s)){gap}["']?(?:rejected_?)?value["']?{gap})?"""
        rf"""(?P<sign>=>|==?|[:：])(?:\*\*(?=\s))?"""
        rf"""(?:{gap}(?=["'\[{{]|(?<=[ \t])\d)|(?<!\w=)[ \t]{{0,200}}+|)"""
    )
    # Pydantic puts the field's path on one line, and the message and the input on the next.
    before_input = (
        rf"(?<![a-z0-9_-]){name}(?P<part>\.[^\n]{{1,200}}+)?\n[^\n]{{0,1000}}?"
        # Skip a missing field's error, whose input is the object that lacks the field.
        r" \[type=(?(part)|(?!missing))[\w.-]{1,80}+, input_value="
    )
    end_tag = rf"</{tag}\s{{0,9}}>"
    return _Patterns(*(re.compile(p, re.I) for p in (before_value, before_input, end_tag)))


class _Scanner:
    """Reads the value that follows each field's name in a decoded text.

    `scan` yields spans in the original text. The other methods return spans in the decoded text.
    """

    def __init__(self, decoded: RewrittenText, names: frozenset[str]) -> None:
        self._decoded = decoded
        self._text = decoded.text
        self._names = names
        self._end_tag = _patterns(names).end_tag
        # This is cleared once a search finds no end tag. Repeating it would take quadratic time.
        self._may_have_end_tag = True
        self._last_cut = self._text.rfind("…")

    def scan(self, before_value: re.Pattern[str]) -> Iterator[FoundValue]:
        """Yields the value after each match of the pattern, unless it is empty or masked."""
        position = 0
        while key := before_value.search(self._text, position):
            (start, end), values, is_whole = self._read_value(key)
            position = max(end, key.end())
            if values and start < end and not MASKED.fullmatch(self._text, start, end):
                yield FoundValue(self._decoded.original_span(start, end), values, is_whole)

    def _read_value(self, key: re.Match[str]) -> FoundValue:
        start = key.end()
        if key.lastgroup in ("element", "attribute"):
            return self._read_element(start, is_named_by_tag=key.lastgroup == "element")
        if not (opening := _OPENING.match(self._text, start)):
            return self._read_bare(key)
        if opening["quote"]:
            return self._read_quoted(opening.end())
        return self._read_nested(opening.end())

    def _read_quoted(self, start: int) -> FoundValue:
        """Reads up to the closing quote, or else up to a cut or the end of the line."""
        text = self._text
        opening = self._decoded.original_char(start - 1)
        end = len(text)
        for stop in _QUOTE_OR_LINE_END.finditer(text, start):
            index = stop.start()
            if stop[0] == text[start - 1] and self._is_closing_quote(opening, index):
                value = text[start:index]
                return FoundValue((start, index), [value], "…" not in value)
            # A line break that is escaped more deeply than the quote is part of the value.
            if stop[0] == "\n" and len(self._decoded.original_char(index)) <= len(opening):
                end = index
                break
        end = self._end_of_unclosed(start, end)
        return FoundValue((start, end), [text[start:end]], False)

    def _is_closing_quote(self, opening: str, index: int) -> bool:
        """Returns True if the quote at `index` closes the value.

        `opening` is the opening quote as the original text writes it, with its escapes. A quote
        inside the value is escaped one level more deeply than that.
        """
        quote = self._decoded.original_char(index)
        if len(quote) <= len(opening):
            return self._text[index - 1] != "\\"
        # A longer quote still closes the value if the excess is backslashes that end the value.
        # Each of those takes twice as many characters as the opening quote.
        extra = quote.removesuffix(opening)
        ends_in_backslashes = not extra.strip("\\") and len(extra) % (2 * len(opening)) == 0
        return ends_in_backslashes and bool(_AFTER_VALUE.match(self._text, index + 1))

    def _read_nested(self, start: int) -> FoundValue:
        """Reads up to the closing bracket, and collects the values inside but not their keys."""
        text = self._text
        depth = 1
        position = start
        values: list[str] = []
        while token := _NESTED_TOKEN.search(text, position):
            position = token.end()
            value = token[0]
            if value in "([{)]}":
                depth += 1 if value in "([{" else -1
                if not depth:
                    return FoundValue((start, token.start()), values, True)
                continue
            if value in "\"'":
                quoted = self._read_quoted(position)
                value = quoted.values[0]
                position = quoted.span[1] + 1
            if not (_AFTER_KEY.match(text, position) or _NO_VALUE.fullmatch(value)):
                values.append(value)
        return FoundValue((start, self._end_of_unclosed(start, len(text))), values, False)

    def _read_element(self, start: int, is_named_by_tag: bool) -> FoundValue:
        """Reads the content of `<ssn>`, or the first text in `<field name="ssn">`."""
        text = self._text
        end_tag = None
        if is_named_by_tag and self._may_have_end_tag:
            end_tag = self._end_tag.search(text, start)
            self._may_have_end_tag = end_tag is not None
        if end_tag:
            end = end_tag.start()
        elif is_named_by_tag and self._last_cut >= start:
            end = self._last_cut
        else:
            end = _end_of_match(_UP_TO_NEXT_TAG, text, start)
        values = [part for part in map(str.strip, _XML_MARKUP.split(text[start:end])) if part]
        return FoundValue((start, end), values, text.startswith("</", end))

    def _read_bare(self, key: re.Match[str]) -> FoundValue:
        """Reads a value without quotes or brackets, as in `ssn=078-05-1120`."""
        text, decoded = self._text, self._decoded
        start = key.end()
        end = _end_of_match(_BARE_VALUE, text, start)
        sign = key.groupdict().get("sign")
        if sign == "=" == decoded.original_char(start - 1) and start < len(text):
            # In a URL, an escaped space or & belongs to the value.
            url_start = decoded.original_span(start, start + 1)[0]
            url_end = _end_of_match(_URL_VALUE, decoded.original, url_start)
            if "%" in decoded.original[url_start:url_end]:
                end = max(end, decoded.index_in_text(url_end))
        value = text[start:end].rstrip(".?!:")
        is_error_message = sign in (":", "：") and _ERROR_MESSAGE.match(value)
        if is_error_message or _NO_VALUE.fullmatch(value) or normalize(value) in self._names:
            return FoundValue((start, start), [], True)
        # The match may include prose after the value, so a long first word is also returned as a
        # separate value.
        first_word = value.partition(" ")[0]
        values = [value, first_word] if len(first_word) >= 6 else [value]
        is_whole = not text.startswith(("…", "..."), end)
        return FoundValue((start, start + len(value)), values, is_whole)

    def _end_of_unclosed(self, start: int, limit: int) -> int:
        """Returns where a value that is never closed ends: at the last "…", or else at `limit`."""
        cut = self._text.rfind("…", start, limit)
        return limit if cut < 0 else cut


def _end_of_match(pattern: re.Pattern[str], text: str, start: int) -> int:
    """Returns where the pattern's match at `start` ends, or `start` if it does not match."""
    match = pattern.match(text, start)
    return match.end() if match else start
