"""Defines the `channels` section of `handrail.yaml`."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import field, fields
from typing import Annotated, Any, ClassVar, Literal, TypeAlias
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, PlainValidator, PositiveInt, TypeAdapter

from handrail.sdk.fields import HttpUrl, definition, matching, require_filled
from handrail.util.errors import suggest
from handrail.util.json import JsonObject

Language: TypeAlias = Literal["en", "zh"]

_WECOM_API = "https://qyapi.weixin.qq.com/cgi-bin"


def _require_time_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone such as Asia/Shanghai") from None
    return name


def _require_no_login(url: str) -> str:
    if "@" in urlsplit(url).netloc:
        raise ValueError("must not hold a user name or password")
    return url


Expanded = Annotated[str, AfterValidator(require_filled)]
Token = Annotated[Expanded, matching(r"[!-~]+", "ASCII with no spaces, and not empty")]
AesKey = Annotated[str, matching(r"[A-Za-z0-9+/]{43}", "the 43 characters of the EncodingAESKey")]
SocketUrl = Annotated[str, matching(r"wss?://[^/\s]+\S*", "a URL that starts with wss:// or ws://")]
Url = Annotated[HttpUrl, AfterValidator(_require_no_login)]
WebhookSecret = Annotated[
    str,
    matching(
        r"whsec_([A-Za-z0-9+/]{4}){8,21}([A-Za-z0-9+/]{2,3}={0,2})?",
        "whsec_ and then the base64 of 24 to 64 random bytes",
    ),
]


@definition
class ChannelSettings:
    """Holds the settings that every kind of channel has."""

    kind: str
    language: Language = field(default="en", kw_only=True)
    timezone: Annotated[str, AfterValidator(_require_time_zone)] | None = field(
        default=None, kw_only=True
    )
    """The time zone in which cards show deadlines. By default UTC."""

    _adapter: ClassVar[str]

    @property
    def adapter(self) -> str:
        """Returns the class that implements the channel, as `package.module:Class`."""
        return f"handrail.channels.{self._adapter}"

    @property
    def tenants(self) -> Collection[str]:
        """Returns the tenants that these settings name."""
        return ()

    def same_account(self, one: str, other: str) -> bool:
        """Returns True if two account ids mean the same person in this chat service."""
        return one == other


@definition
class GroupedSettings(ChannelSettings):
    """Holds the settings of a channel that can post cards to group chats."""

    groups: Mapping[str, Token] = field(default_factory=dict, kw_only=True)
    """The group chat of each tenant. Without one, a tenant's cards go to each approver."""

    @property
    def tenants(self) -> Collection[str]:
        return self.groups.keys()


@definition
class WeComAppSettings(ChannelSettings):
    corp_id: Token
    agent_id: PositiveInt
    secret: Token = field(repr=False)
    token: Token = field(repr=False)
    encoding_aes_key: AesKey = field(repr=False)
    base_url: Url = _WECOM_API
    language: Language = field(default="zh", kw_only=True)

    _adapter = "wecom.app:WeComApp"

    def same_account(self, one: str, other: str) -> bool:
        return one.lower() == other.lower()


@definition
class WeComRobotSettings(GroupedSettings):
    bot_id: Token
    secret: Token = field(repr=False)
    url: SocketUrl = "wss://openws.work.weixin.qq.com"
    language: Language = field(default="zh", kw_only=True)

    _adapter = "wecom.robot:WeComRobot"

    def same_account(self, one: str, other: str) -> bool:
        return one.lower() == other.lower()


@definition
class WeComWebhookSettings(ChannelSettings):
    keys: Mapping[str, Token] = field(repr=False)
    """The key of each tenant's group webhook."""
    base_url: Url = _WECOM_API
    language: Language = field(default="zh", kw_only=True)

    _adapter = "wecom.webhook:WeComWebhook"

    @property
    def tenants(self) -> Collection[str]:
        return self.keys.keys()


@definition
class SlackSettings(GroupedSettings):
    bot_token: Token = field(repr=False)
    signing_secret: Token | None = field(default=None, repr=False)
    app_token: Token | None = field(default=None, repr=False)
    base_url: Url = "https://slack.com/api"

    _adapter = "slack:Slack"

    def __post_init__(self) -> None:
        if (self.signing_secret is None) == (self.app_token is None):
            raise ValueError("give either signing_secret (callbacks) or app_token (Socket Mode)")


@definition
class FeishuSettings(GroupedSettings):
    app_id: Token
    app_secret: Token = field(repr=False)
    verification_token: Token = field(repr=False)
    encrypt_key: Annotated[Expanded, matching(r".+", "the app's Encrypt Key")] = field(repr=False)
    account_type: Literal["open_id", "user_id", "union_id"] = "open_id"
    base_url: Url = "https://open.feishu.cn/open-apis"
    language: Language = field(default="zh", kw_only=True)

    _adapter = "feishu:Feishu"


@definition
class DingTalkSettings(GroupedSettings):
    client_id: Token
    client_secret: Token = field(repr=False)
    template_id: Token
    base_url: Url = "https://api.dingtalk.com/v1.0"
    language: Language = field(default="zh", kw_only=True)

    _adapter = "dingtalk:DingTalk"


@definition
class WebhookEndpoint:
    url: Url = field(repr=False)
    secret: WebhookSecret = field(repr=False)


@definition
class WebhookSettings(ChannelSettings):
    endpoints: Mapping[str, WebhookEndpoint]
    """The endpoint of each tenant's bot."""

    _adapter = "webhook:Webhook"

    @property
    def tenants(self) -> Collection[str]:
        return self.endpoints.keys()


@definition
class CustomSettings(GroupedSettings):
    """Configures a channel whose `kind` is `package.module:Class`. Unknown keys go in `options`."""

    options: JsonObject = field(default_factory=dict, repr=False)

    @property
    def adapter(self) -> str:
        return self.kind


@definition
class Webhooks:
    """Says where a tenant's results may be sent, and holds the secret that signs them."""

    secret: WebhookSecret = field(repr=False)
    allow: Sequence[
        Annotated[Url, matching(r"[^*]+", "a URL with no *: it allows the paths below it")]
    ] = field(repr=False)
    """The URLs that results may be sent to. Each also allows the paths below it."""


KINDS: Mapping[str, type[ChannelSettings]] = {
    "wecom_app": WeComAppSettings,
    "wecom_robot": WeComRobotSettings,
    "wecom_webhook": WeComWebhookSettings,
    "slack": SlackSettings,
    "feishu": FeishuSettings,
    "dingtalk": DingTalkSettings,
    "webhook": WebhookSettings,
}


def _parse_channel(section: Any) -> ChannelSettings:
    if not isinstance(section, dict) or not isinstance(kind := section.get("kind"), str):
        raise ValueError(f"a channel is a mapping with a kind; {suggest('', KINDS)}")
    if kind in KINDS:
        return TypeAdapter(KINDS[kind]).validate_python(section)
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", kind):
        hint = suggest(kind, KINDS)
        raise ValueError(f"{kind!r} is not a channel kind or a package.module:Class; {hint}")
    options = dict(section)
    known = {f.name: options.pop(f.name) for f in fields(GroupedSettings) if f.name in options}
    return TypeAdapter(CustomSettings).validate_python(known | {"options": options})


AnyChannelSettings = Annotated[ChannelSettings, PlainValidator(_parse_channel)]
