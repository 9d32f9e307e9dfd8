"""Renders a card as plain text that fits a platform's size limits."""

import re
from bisect import bisect_right
from collections.abc import Callable
from datetime import UTC
from unicodedata import category
from zoneinfo import ZoneInfo

from msgspec import Struct

from handrail.channels.i18n import PHRASES
from handrail.channels.interface import Card, Closing
from handrail.config.channels import ChannelSettings
from handrail.util.json import JsonObject, encode

_MIN_LINE_SIZE = 24


def utf8_size(text: str) -> int:
    return len(text.encode())


class SizeLimits(Struct, frozen=True):
    """Holds the maximum size of each part of a card, as measured by `size`."""

    title: int
    subtitle: int
    arguments: int
    text: int
    button: int
    size: Callable[[str], int] = len


class CardContent(Struct, frozen=True):
    """Holds the text of each part of a card. In Redis and in webhooks its JSON key is `face`."""

    title: str  # The tool's name, or the step's if there is no tool.
    subtitle: str
    # A card shows `arguments` and `text` apart, so that a model's text cannot pose as arguments.
    arguments: str
    text: str
    # Labels and values: when the request expires, the approvals so far, and a note if text was cut.
    facts: list[tuple[str, str]]
    buttons: dict[str, str]  # Labels by decision.
    link: str | None

    @property
    def subject(self) -> str:
        return f"{self.title} · {self.subtitle}"

    @property
    def footer(self) -> str:
        return "\n".join(f"{label}: {value}" for label, value in self.facts)


def render(card: Card, settings: ChannelSettings, limits: SizeLimits) -> CardContent:
    """Returns the card's content, truncated to fit, with a note if anything was truncated."""
    request = card.request
    phrases = PHRASES[settings.language]
    size = limits.size
    title = visible(request.tool or request.step)
    heading = phrases.reminder if card.reminder else phrases.headings[request.kind]
    lines = _argument_lines(request.arguments or {})
    text = "\n".join(map(visible, (request.text or "").strip().splitlines()))
    fitted_title = clip(title, limits.title, size)
    fitted_arguments = _fit_arguments(lines, limits)
    fitted_text = _fit_text(text, limits)

    facts = []
    if request.expires_at:
        zone = ZoneInfo(settings.timezone) if settings.timezone else UTC
        facts.append((phrases.deadline_label, f"{request.expires_at.astimezone(zone):%F %R %Z}"))
    if request.required > 1:
        facts.append((phrases.progress_label, f"{len(request.approved_by)}/{request.required}"))
    if (fitted_title, fitted_arguments, fitted_text) != (title, "\n".join(lines), text):
        facts.append((phrases.note_label, phrases.truncated))
    retry_label = (
        {"retry": phrases.not_happened_button} if request.kind == "unknown_outcome" else {}
    )
    buttons: dict[str, str] = {
        decision: clip(visible(card.buttons.get(decision) or label), limits.button, size)
        for decision, label in {**phrases.buttons, **retry_label}.items()
        if decision in request.decisions
    }
    subtitle = clip(visible(f"{heading} · {card.task_id} · {card.agent}"), limits.subtitle, size)
    return CardContent(
        title=fitted_title,
        subtitle=subtitle,
        arguments=fitted_arguments,
        text=fitted_text,
        facts=facts,
        buttons=buttons,
        link=card.link,
    )


def closing_status(closing: Closing, settings: ChannelSettings) -> str:
    """Returns the line that says how a request ended, such as "Approved by Alice"."""
    phrases = PHRASES[settings.language]
    how = phrases.closings[closing.how]
    who = clip(visible(", ".join(closing.by)), 100)
    return phrases.closed_by.format(how=how, who=who) if who else how


def visible(text: str) -> str:
    """Escapes the characters that are invisible, or that would hide or reorder other text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or category(c) == "Zs" else ascii(c)[1:-1] for c in text)


def clip(text: str, limit: int, size: Callable[[str], int] = len) -> str:
    """Truncates the text with an ellipsis, so that its size is at most `limit`."""
    if size(text) <= limit:
        return text
    fitting = bisect_right(range(1, limit), limit, key=lambda n: size(text[:n] + "…"))
    return text[:fitting] + "…"


def _argument_lines(arguments: JsonObject) -> list[str]:
    """Returns a line for each argument. Values are JSON, so none can pose as another argument."""
    lines = []
    for name, value in arguments.items():
        label = name if re.fullmatch(r"[^ :]+", name) else encode(name).decode()
        lines.append(visible(f"{label}: {encode(value).decode()}"))
    return lines


def _fit_text(text: str, limits: SizeLimits) -> str:
    """Truncates the middle of a long text.

    Both ends of a request's text matter to an approver. The start says who has changed what, and
    the end holds any warning about the task's earlier calls.
    """
    if limits.size(text) <= limits.text:
        return text
    end = text[-(limits.text // 4) :]
    while limits.size(end) > limits.text // 4:
        end = end[1:]
    # Keep only whole lines of the end, because part of a line could be misread as a whole one.
    end = end[end.index("\n") :] if "\n" in end else ""
    return clip(text, limits.text - limits.size(end), limits.size) + end


def _fit_arguments(lines: list[str], limits: SizeLimits) -> str:
    """Truncates the longest lines first, so that a long note cannot push an amount off the card."""

    def cut_to(width: int) -> str:
        return "\n".join(clip(line, width, limits.size) for line in lines[: limits.arguments])

    widths = range(_MIN_LINE_SIZE + 1, limits.arguments + 1)
    spare = bisect_right(widths, limits.arguments, key=lambda width: limits.size(cut_to(width)))
    return clip(cut_to(_MIN_LINE_SIZE + spare), limits.arguments, limits.size)
