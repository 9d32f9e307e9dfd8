"""Finds the values of named fields in text: JSON, reprs, `key=value`, XML and pydantic's errors.

The text may be cut or malformed, so it is scanned and not parsed. Each search resumes where the
last value ended, which keeps the time linear.
"""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

from handrail.core.masking.escapes import Rewritten, Span, unescaped
from handrail.util.text import normalize

STARS = "****"
MASKED = re.compile(r"\*{4}[0-9 -]{0,4}")

_OPENING = re.compile(r"""[bur]?(?P<quote>["'])|(?!\(\d{2,4}\)[ -]\d)[\w.]{0,40}+[(\[{]""")
_QUOTE_OR_LINE_END = re.compile(r"""["'\n]""")
_NESTED_TOKEN = re.compile(r"""["'()\[\]{}]|[^\s"'()\[\]{},:=]++""")
_AFTER_KEY = re.compile(r"\s{0,9}[:=(]")
_AFTER_VALUE = re.compile(r"\s{0,9}(?:[,}\]]|$)")
_XML_MARKUP = re.compile(r"<!\[CDATA\[|\]\]>|<[^<>]*+>")
_REST_OF_TAG = re.compile(r"[^<\n]*")
_URL_VALUE = re.compile(r"[A-Za-z0-9%+._~@*-]*+")

_CHAR = r"""[^\s,;&|"'<>(){}\[\]…，；。、）]"""
_WORD = rf"(?:{_CHAR}|(?<=\w)'(?=\w))"
_WORD_END = rf"(?<![:=])(?![:=]|{_CHAR})"
_BARE = re.compile(
    # A value that is masked already.
    r"\*{4}[0-9]{0,4}+(?![0-9a-zA-Z*-])"
    # A number in groups, as cards, phones and accounts are written.
    r"|[A-Z]{2}\d\d(?: [A-Z0-9]{4}\b)++(?: [A-Z0-9]{1,3}\b)?"
    r"|(?:\+?\d{1,4}|[A-Z]{2}|\(\d{2,4}\))(?:[ +-]\d{1,7}(?![.,]?\d))++(?![a-zA-Z@_-])"
    # A house number and a street.
    rf"|\d{{1,5}}(?: [A-Z][a-z]++\.?{_WORD_END})++"
    # One word with a digit or an @. Chinese prose follows a number with no space.
    rf"|[0-9][0-9.xX-]*+(?=[\u4e00-\u9fff])|(?={_CHAR}*?[\d@]){_CHAR}++"
    # Words, up to a number or the next key.
    rf"|{_WORD}++(?: (?:(?![\d:=]){_WORD})++{_WORD_END})*+"
)
_NO_VALUE = re.compile(r"null|none|nil|undefined|true|false", re.I)
# After a field's name and a colon, these words begin a complaint about the field.
_COMPLAINT = re.compile(
    r"(?:this|it|is|has|not|must|should|cannot|can't|does|expected|field|input|value|str|string"
    r"|invalid|required|missing|unknown|extra|too|already|declined|expired|HTTP)(?: |$)",
    re.I,
)
# Pydantic cuts the middle out of a long input, which can part a value from its name.
_AFTER_CUT_INPUT = re.compile(r"""input_value=(?!["']).{1,30}?\.{3}(.{1,50}?)(?:, input_type=|…)""")


class Found(NamedTuple):
    span: Span
    """Where the field's value is in the text."""
    values: list[str]
    """The value with its escapes decoded, or the parts of a nested one."""
    is_whole: bool


def find_fields(text: str, names: frozenset[str]) -> list[Found]:
    """Find the fields with these names, which must be squashed."""
    key, invalid_input, _ = _patterns(names)
    plain = unescaped(text)
    found = list(_Scanner(plain, names).scan(key)) if key.search(plain.text) else []
    if "input_value=" in plain.text:
        found += _Scanner(plain, names).scan(invalid_input)
        ends = (end for end in _AFTER_CUT_INPUT.finditer(plain.text) if STARS not in end[1])
        found += (Found(plain.origin(*end.span(1)), [], False) for end in ends)
    return found


@lru_cache(256)
def _patterns(names: Collection[str]) -> tuple[re.Pattern[str], ...]:
    """Return the patterns for a value's key, the same in pydantic's errors, and an end tag."""
    name = "(?:{})".format("|".join("[_ -]?".join(map(re.escape, one)) for one in names))
    tag, gap = rf"(?:[\w.-]{{1,40}}:)?{name}", r"\s{0,200}+"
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
    # The field's path is on one line, and the complaint and the input are on the next.
    before_input = (
        rf"(?<![a-z0-9_-]){name}(?P<part>\.[^\n]{{1,200}}+)?\n[^\n]{{0,1000}}?"
        # The input of a missing field is the object that lacks it.
        r" \[type=(?(part)|(?!missing))[\w.-]{1,80}+, input_value="
    )
    return tuple(re.compile(p, re.I) for p in (before_value, before_input, rf"</{tag}\s{{0,9}}>"))


class _Scanner:
    def __init__(self, plain: Rewritten, names: frozenset[str]) -> None:
        self._plain, self._text, self._names = plain, plain.text, names
        *_, self._end_tag = _patterns(names)
        self._has_end_tag = True
        self._last_cut = self._text.rfind("…")

    def scan(self, keys: re.Pattern[str]) -> Iterator[Found]:
        position = 0
        while key := keys.search(self._text, position):
            (start, end), values, is_whole = self._value(key)
            position = max(end, key.end())
            if values and start < end and not MASKED.fullmatch(self._text, start, end):
                yield Found(self._plain.origin(start, end), values, is_whole)

    def _value(self, key: re.Match[str]) -> Found:
        start = key.end()
        if key.lastgroup in ("element", "attribute"):
            return self._element(start, is_named=key.lastgroup == "element")
        if opening := _OPENING.match(self._text, start):
            return self._quoted(opening.end()) if opening["quote"] else self._nested(opening.end())
        return self._bare(key)

    def _quoted(self, start: int) -> Found:
        text, opening = self._text, self._plain.spelling(start - 1)
        end = len(text)
        for stop in _QUOTE_OR_LINE_END.finditer(text, start):
            at = stop.start()
            if stop[0] == text[start - 1] and self._closes(opening, at):
                return Found((start, at), [text[start:at]], "…" not in text[start:at])
            if stop[0] == "\n" and len(self._plain.spelling(at)) <= len(opening):
                end = at
                break
        end = self._cut(start, end)
        return Found((start, end), [text[start:end]], False)

    def _closes(self, opening: str, at: int) -> bool:
        """Tell a closing quote from one inside the value, which is escaped once more."""
        quote = self._plain.spelling(at)
        if len(quote) <= len(opening):
            return self._text[at - 1] != "\\"
        # The value may end in backslashes, each of which is twice as long as the opening quote.
        extra = quote.removesuffix(opening)
        is_doubled = not extra.strip("\\") and len(extra) % (2 * len(opening)) == 0
        return is_doubled and bool(_AFTER_VALUE.match(self._text, at + 1))

    def _nested(self, start: int) -> Found:
        text, depth, position = self._text, 1, start
        values: list[str] = []
        while token := _NESTED_TOKEN.search(text, position):
            position, value = token.end(), token[0]
            if value in "([{)]}":
                depth += 1 if value in "([{" else -1
                if not depth:
                    return Found((start, token.start()), values, True)
                continue
            if value in "\"'":
                (_, end), (value,), _ = self._quoted(position)
                position = end + 1
            if not (_AFTER_KEY.match(text, position) or _NO_VALUE.fullmatch(value)):
                values.append(value)
        return Found((start, self._cut(start, len(text))), values, False)

    def _element(self, start: int, is_named: bool) -> Found:
        text, closing = self._text, None
        if is_named and self._has_end_tag:
            closing = self._end_tag.search(text, start)
            self._has_end_tag = closing is not None
        if closing:
            end = closing.start()
        elif is_named and self._last_cut >= start:
            end = self._last_cut
        else:
            end = _end_of(_REST_OF_TAG, text, start)
        values = [part for part in map(str.strip, _XML_MARKUP.split(text[start:end])) if part]
        return Found((start, end), values, text.startswith("</", end))

    def _bare(self, key: re.Match[str]) -> Found:
        text, start, plain = self._text, key.end(), self._plain
        end, sign = _end_of(_BARE, text, start), key.groupdict().get("sign")
        if sign == "=" == plain.spelling(start - 1) and start < len(text):
            # In a URL, a space or an & that is escaped belongs to the value.
            first = plain.origin(start, start + 1)[0]
            last = _end_of(_URL_VALUE, plain.original, first)
            end = max(end, plain.position(last)) if "%" in plain.original[first:last] else end
        value = text[start:end].rstrip(".?!:")
        is_complaint = sign in (":", "：") and _COMPLAINT.match(value)
        if is_complaint or _NO_VALUE.fullmatch(value) or normalize(value) in self._names:
            return Found((start, start), [], True)
        # Words may run on past the value, so a first word that is long enough counts by itself.
        word = value.partition(" ")[0]
        values = [value, word] if len(word) >= 6 else [value]
        return Found((start, start + len(value)), values, not text.startswith(("…", "..."), end))

    def _cut(self, start: int, end: int) -> int:
        """Return where a value that never closes was cut."""
        cut = self._text.rfind("…", start, end)
        return end if cut < 0 else cut


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start
