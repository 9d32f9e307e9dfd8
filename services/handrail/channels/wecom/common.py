"""Cards, errors and limits, which are much the same for WeCom's three kinds of sender."""

import re
import secrets

from handrail.channels.api import StaleToken
from handrail.channels.card_content import CardContent, SizeLimits
from handrail.channels.i18n import Phrases
from handrail.channels.interface import Card, Host, TryLater, Undeliverable
from handrail.util.json import JsonObject

# WeCom states no limit for the quote, which holds the text.
APP_ROOM = SizeLimits(title=36, subtitle=44, arguments=160, text=2000, button=10)
ROBOT_ROOM = SizeLimits(title=26, subtitle=30, arguments=112, text=2000, button=10)

# WeCom allows 30 messages a minute and 1,000 an hour to one chat. This leaves room for verdicts.
_SLOTS, _SLOT_LIFETIME = 25, 100_000

_BUTTON_STYLES = {"reject": 3, "escalate": 2}
_MARKUP = re.compile(r"[<>\[\]*`~#|@&\\]|\.(?=\w)|:(?=/)|(?<![^\W_])_|_(?![^\W_])")
_FULL_WIDTH = 0xFEE0

_STALE_TOKEN = (40014, 42001)
_PASSING = {
    -1: ("busy", 2000),
    45009: ("rate limit", 60_000),
    45033: ("too many calls at once", 2000),
    846607: ("rate limit, or nobody in this chat has written to the robot yet", 60_000),
    846609: ("the robot is not subscribed", 2000),
}
_LASTING = {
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
    if not (code := answer.get("errcode")):
        if status >= 300:
            raise Undeliverable(f"WeCom answered HTTP {status}")
        return answer
    if not isinstance(code, int):
        raise Undeliverable("the answer is not WeCom's: its errcode is no number")
    if code in _STALE_TOKEN:
        raise StaleToken(f"WeCom error {code}: the access token was refused")
    if code in _PASSING:
        why, delay = _PASSING[code]
        raise TryLater(f"WeCom error {code}: {why}", delay)
    raise Undeliverable(f"WeCom error {code}: {_LASTING.get(code, 'see its list of error codes')}")


async def pace(host: Host, chat_id: str) -> None:
    """What an app sends beyond the limit is dropped with no error, so the fleet counts."""
    for slot in range(_SLOTS):
        if await host.store.add(f"pace:{chat_id.lower()}:{slot}", 1, _SLOT_LIFETIME):
            return
    raise TryLater(f"{chat_id} has had as many messages as WeCom allows for now", 30_000)


def new_task_id(card: Card) -> str:
    """WeCom takes each only once, even if its answer was lost."""
    return f"{card.id}-{secrets.token_hex(6)}"


def card_id_in(task_id: str) -> str:
    return task_id.partition("-")[0]


def template_card(face: CardContent, phrases: Phrases, task_id: str | None = None) -> JsonObject:
    """With buttons if it has a `task_id` and any to show; otherwise a notice that is a link."""
    rows: list[JsonObject] = [{"keyname": label, "value": value} for label, value in face.facts]
    if face.link:
        link = {"type": 1, "url": face.link}
        rows.append({"keyname": phrases.link_label, "value": phrases.open_link, **link})
    card: JsonObject = {
        "main_title": {"title": face.title, "desc": face.subtitle},
        "sub_title_text": face.arguments,
        "quote_area": face.text and {"quote_text": face.text},
        "horizontal_content_list": rows,
    }
    if task_id and face.buttons:
        buttons = [
            {"text": label, "key": decision, "style": _BUTTON_STYLES.get(decision, 1)}
            for decision, label in face.buttons.items()
        ]
        card |= {"card_type": "button_interaction", "task_id": task_id, "button_list": buttons}
    elif face.link:
        card |= {"card_type": "text_notice", "card_action": link}
    else:
        raise Undeliverable("a WeCom card without buttons needs a link; set --public-url")
    return {key: value for key, value in card.items() if value}


def usage_stats(card: Card, face: CardContent, phrases: Phrases) -> str:
    """A message of its own, because a card cannot be changed and keep its buttons."""
    votes = f"{len(card.request.approved_by)}/{card.request.required}"
    return f"{phrases.progress_label}: {votes}\n{face.subject}"


def inert(text: str) -> str:
    """For text and Markdown messages. WeCom has no escape, so syntax becomes its wide twin."""
    return _MARKUP.sub(lambda match: chr(ord(match[0]) + _FULL_WIDTH), text)
