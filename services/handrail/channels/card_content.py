"""What a card shows, fitted to the room that a platform has. All of it is plain text."""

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

_SHORTEST_LINE = 24


def utf8_size(text: str) -> int:
    return len(text.encode())


class SizeLimits(Struct, frozen=True):
    title: int
    subtitle: int
    arguments: int
    text: int
    button: int
    size: Callable[[str], int] = len


class CardContent(Struct, frozen=True):
    title: str  # The tool.
    subtitle: str
    # The two stay apart on a card, so that a model's advice cannot pose as arguments.
    arguments: str
    text: str
    facts: list[tuple[str, str]]  # The deadline, approvals so far, and whether anything was cut.
    buttons: dict[str, str]  # Labels by decision.
    link: str | None

    @property
    def subject(self) -> str:
        return f"{self.title} · {self.subtitle}"

    @property
    def footer(self) -> str:
        return "\n".join(f"{label}: {value}" for label, value in self.facts)


def render(card: Card, settings: ChannelSettings, room: SizeLimits) -> CardContent:
    request, phrases, size = card.request, PHRASES[settings.language], room.size
    title = visible(request.tool or request.step)
    heading = phrases.reminder if card.reminder else phrases.headings[request.kind]
    lines = _argument_lines(request.arguments or {})
    text = "\n".join(map(visible, (request.text or "").strip().splitlines()))
    shown = (clip(title, room.title, size), _share(lines, room), _fit_text(text, room))

    facts = []
    if request.expires_at:
        zone = ZoneInfo(settings.timezone) if settings.timezone else UTC
        facts.append((phrases.deadline_label, f"{request.expires_at.astimezone(zone):%F %R %Z}"))
    if request.required > 1:
        facts.append((phrases.progress_label, f"{len(request.approved_by)}/{request.required}"))
    if shown != (title, "\n".join(lines), text):
        facts.append((phrases.note_label, phrases.cut))
    denial = {"retry": phrases.denial} if request.kind == "unknown_outcome" else {}
    buttons: dict[str, str] = {
        decision: clip(visible(card.buttons.get(decision) or label), room.button, size)
        for decision, label in {**phrases.buttons, **denial}.items()
        if decision in request.decisions
    }
    subtitle = clip(visible(f"{heading} · {card.task_id} · {card.agent}"), room.subtitle, size)
    return CardContent(
        title=shown[0],
        subtitle=subtitle,
        arguments=shown[1],
        text=shown[2],
        facts=facts,
        buttons=buttons,
        link=card.link,
    )


def status_of(closing: Closing, settings: ChannelSettings) -> str:
    phrases = PHRASES[settings.language]
    how, who = phrases.closings[closing.how], clip(visible(", ".join(closing.by)), 100)
    return phrases.closed_by.format(how=how, who=who) if who else how


def visible(text: str) -> str:
    """Spells out the characters that would hide or reorder their neighbours."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or category(c) == "Zs" else ascii(c)[1:-1] for c in text)


def clip(text: str, limit: int, size: Callable[[str], int] = len) -> str:
    if size(text) <= limit:
        return text
    fitting = bisect_right(range(1, limit), limit, key=lambda n: size(text[:n] + "…"))
    return text[:fitting] + "…"


def _argument_lines(arguments: JsonObject) -> list[str]:
    """Values are JSON, so that none can pass for a further argument."""
    return [
        visible(f"{k if re.fullmatch(r'[^ :]+', k) else encode(k).decode()}: {encode(v).decode()}")
        for k, v in arguments.items()
    ]


def _fit_text(text: str, room: SizeLimits) -> str:
    """Cut the middle. The start says who changed what, and the end what was done before."""
    if room.size(text) <= room.text:
        return text
    end = text[-(room.text // 4) :]
    while room.size(end) > room.text // 4:
        end = end[1:]
    end = end[end.index("\n") :] if "\n" in end else ""  # Half a line could pose as a whole one.
    return clip(text, room.text - room.size(end), room.size) + end


def _share(lines: list[str], room: SizeLimits) -> str:
    """Cuts the longest lines first, so that a long note cannot push the amount off the card."""

    def cut_to(width: int) -> str:
        return "\n".join(clip(line, width, room.size) for line in lines[: room.arguments])

    widths = range(_SHORTEST_LINE + 1, room.arguments + 1)
    spare = bisect_right(widths, room.arguments, key=lambda width: room.size(cut_to(width)))
    return clip(cut_to(_SHORTEST_LINE + spare), room.arguments, room.size)
