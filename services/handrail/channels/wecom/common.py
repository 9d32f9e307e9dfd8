"""Holds the card format, error codes and rate limit that WeCom's three channels share."""

import re
import secrets

from handrail.channels.api import StaleToken
from handrail.channels.card_content import CardContent, SizeLimits
from handrail.channels.i18n import Phrases
from handrail.channels.interface import Card, Host, TryLater, Undeliverable
from handrail.util.json import JsonObject

# The limit for `text` is Handrail's own, because WeCom documents none for a card's quote area.
APP_LIMITS = SizeLimits(title=36, subtitle=44, arguments=160, text=2000, button=10)
ROBOT_LIMITS = SizeLimits(title=26, subtitle=30, arguments=112, text=2000, button=10)

# WeCom allows 30 messages a minute and 1,000 an hour to one chat. Each message takes one of the
# chat's slots for `_SLOT_LIFETIME_MS`. That keeps Handrail below both limits, and leaves room for
# the replies to clicks, which take no slot.
_SLOTS_PER_CHAT = 25
_SLOT_LIFETIME_MS = 100_000

_BUTTON_STYLES = {"reject": 3, "escalate": 2}
_MARKUP = re.compile(r"[<>\[\]*`~#|@&\\]|\.(?=\w)|:(?=/)|(?<![^\W_])_|_(?![^\W_])")
_FULL_WIDTH_OFFSET = 0xFEE0

_STALE_TOKEN_CODES = (40014, 42001)
# Each code has a description, and the delay in milliseconds before the next attempt.
_TRANSIENT_ERRORS = {
    -1: ("busy", 2000),
    45009: ("rate limit", 60_000),
    45033: ("too many calls at once", 2000),
    846607: ("rate limit, or nobody in this chat has written to the robot yet", 60_000),
    846609: ("the robot is not subscribed", 2000),
}
_PERMANENT_ERRORS = {
    40001: "wrong secret, or the app is disabled",
    40013: "wrong corp_id",
    40056: "wrong agent_id",
    43012: "the app has no callback URL",
    60020: "this address is not among the app's trusted IPs",
    81013: "the account is unknown, or outside the app's visible range",
    93000: "wrong key, or the webhook was removed from its group",
    93001: "the group forbids webhooks",
    93004: "the webhook is disabled",
    301002: "the secret is another app's",
    846601: "the robot is not in long-connection mode",
    853000: "wrong bot_id or secret",
}


def checked(answer: JsonObject, status: int = 200) -> JsonObject:
    """Returns the API's answer, or raises a ChannelError if it reports an error."""
    if not (code := answer.get("errcode")):
        if status >= 300:
            raise Undeliverable(f"WeCom answered HTTP {status}")
        return answer
    if not isinstance(code, int):
        raise Undeliverable("the answer is not WeCom's: its errcode is not a number")
    if code in _STALE_TOKEN_CODES:
        raise StaleToken(f"WeCom error {code}: the access token was refused")
    if code in _TRANSIENT_ERRORS:
        description, delay = _TRANSIENT_ERRORS[code]
        raise TryLater(f"WeCom error {code}: {description}", delay)
    raise Undeliverable(
        f"WeCom error {code}: {_PERMANENT_ERRORS.get(code, 'see its list of error codes')}"
    )


async def take_rate_slot(host: Host, chat_id: str) -> None:
    """Takes one of the chat's message slots, or raises TryLater if none is free.

    Handrail counts the messages itself, because WeCom silently drops those over an app's limit.
    """
    for slot in range(_SLOTS_PER_CHAT):
        if await host.store.add(f"pace:{chat_id.lower()}:{slot}", 1, _SLOT_LIFETIME_MS):
            return
    raise TryLater(f"{chat_id} has had as many messages as WeCom allows for now", 30_000)


def new_task_id(card: Card) -> str:
    """Returns a new id for a WeCom card, which WeCom calls a task id. It starts with `card.id`.

    Each attempt needs a new id, because WeCom accepts an id only once, even if its reply was lost.
    """
    return f"{card.id}-{secrets.token_hex(6)}"


def card_id_in(task_id: str) -> str:
    """Returns the card's id from an id that `new_task_id` made."""
    return task_id.partition("-")[0]


def template_card(content: CardContent, phrases: Phrases, task_id: str | None = None) -> JsonObject:
    """Returns a WeCom card with buttons, or a `text_notice` that only links to the request's page.

    `task_id` is WeCom's id for the card, from `new_task_id`. Without it, or without buttons, the
    card is a `text_notice`. Raises Undeliverable if such a card has no link.
    """
    rows: list[JsonObject] = [{"keyname": label, "value": value} for label, value in content.facts]
    if content.link:
        link = {"type": 1, "url": content.link}
        rows.append({"keyname": phrases.link_label, "value": phrases.open_link, **link})
    card: JsonObject = {
        "main_title": {"title": content.title, "desc": content.subtitle},
        "sub_title_text": content.arguments,
        "quote_area": content.text and {"quote_text": content.text},
        "horizontal_content_list": rows,
    }
    if task_id and content.buttons:
        buttons = [
            {"text": label, "key": decision, "style": _BUTTON_STYLES.get(decision, 1)}
            for decision, label in content.buttons.items()
        ]
        card |= {"card_type": "button_interaction", "task_id": task_id, "button_list": buttons}
    elif content.link:
        card |= {"card_type": "text_notice", "card_action": link}
    else:
        raise Undeliverable("a WeCom card without buttons needs a link; set --public-url")
    return {key: value for key, value in card.items() if value}


def vote_count_text(card: Card, content: CardContent, phrases: Phrases) -> str:
    """Returns a message that says how many have approved.

    It is sent separately, because a WeCom card cannot be changed without losing its buttons.
    """
    votes = f"{len(card.request.approved_by)}/{card.request.required}"
    return f"{phrases.progress_label}: {votes}\n{content.subject}"


def escape_markup(text: str) -> str:
    """Disables markup and links in a text or Markdown message.

    WeCom has no escaping, so each special character is replaced by its full-width form.
    """
    return _MARKUP.sub(lambda match: chr(ord(match[0]) + _FULL_WIDTH_OFFSET), text)
