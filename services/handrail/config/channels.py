"""The `channels` section of `handrail.yaml`."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import field, fields
from typing import Annotated, Any, ClassVar, Literal, TypeAlias
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, PlainValidator, PositiveInt, TypeAdapter

from handrail.sdk.fields import HttpUrl, definition, require_filled, shaped
from handrail.util.errors import suggest
from handrail.util.json import JsonObject

Language: TypeAlias = Literal["en", "zh"]

_WECOM_API = "https://qyapi.weixin.qq.com/cgi-bin"


def _time_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone such as Asia/Shanghai") from None
    return name


def _without_login(url: str) -> str:
    if "@" in urlsplit(url).netloc:
        raise ValueError("must not hold a user name or password")
    return url


Filled = Annotated[str, AfterValidator(require_filled)]
Word = Annotated[Filled, shaped(r"[!-~]+", "ASCII with no spaces, and not empty")]
AesKey = Annotated[str, shaped(r"[A-Za-z0-9+/]{43}", "the 43 characters of the EncodingAESKey")]
SocketUrl = Annotated[str, shaped(r"wss?://[^/\s]+\S*", "a URL that starts with wss:// or ws://")]
Url = Annotated[HttpUrl, AfterValidator(_without_login)]
WebhookSecret = Annotated[
    str,
    shaped(
        r"whsec_([A-Za-z0-9+/]{4}){8,21}([A-Za-z0-9+/]{2,3}={0,2})?",
        "whsec_ and then the base64 of 24 to 64 random bytes",
    ),
]


@definition
class ChannelSettings:
    kind: str
    language: Language = field(default="en", kw_only=True)
    timezone: Annotated[str, AfterValidator(_time_zone)] | None = field(default=None, kw_only=True)
    """For deadlines. By default UTC."""

    _adapter: ClassVar[str]

    @property
    def adapter(self) -> str:
        return f"handrail.channels.{self._adapter}"

    @property
    def tenants(self) -> Collection[str]:
        """The tenants that these settings name."""
        return ()

    def same_account(self, one: str, other: str) -> bool:
        return one == other


@definition
class GroupedSettings(ChannelSettings):
    groups: Mapping[str, Word] = field(default_factory=dict, kw_only=True)
    """The group chat of each tenant that has one. Other cards go to each approver."""

    @property
    def tenants(self) -> Collection[str]:
        return self.groups.keys()


@definition
class WeComAppSettings(ChannelSettings):
    corp_id: Word
    agent_id: PositiveInt
    secret: Word = field(repr=False)
    token: Word = field(repr=False)
    encoding_aes_key: AesKey = field(repr=False)
    base_url: Url = _WECOM_API
    language: Language = field(default="zh", kw_only=True)

    _adapter = "wecom.app:WeComApp"

    def same_account(self, one: str, other: str) -> bool:
        return one.lower() == other.lower()


@definition
class WeComRobotSettings(GroupedSettings):
    bot_id: Word
    secret: Word = field(repr=False)
    url: SocketUrl = "wss://openws.work.weixin.qq.com"
    language: Language = field(default="zh", kw_only=True)

    _adapter = "wecom.robot:WeComRobot"

    def same_account(self, one: str, other: str) -> bool:
        return one.lower() == other.lower()


@definition
class WeComWebhookSettings(ChannelSettings):
    keys: Mapping[str, Word] = field(repr=False)
    """The key of each tenant's group webhook."""
    base_url: Url = _WECOM_API
    language: Language = field(default="zh", kw_only=True)

    _adapter = "wecom.webhook:WeComWebhook"

    @property
    def tenants(self) -> Collection[str]:
        return self.keys.keys()


@definition
class SlackSettings(GroupedSettings):
    bot_token: Word = field(repr=False)
    signing_secret: Word | None = field(default=None, repr=False)
    app_token: Word | None = field(default=None, repr=False)
    base_url: Url = "https://slack.com/api"

    _adapter = "slack:Slack"

    def __post_init__(self) -> None:
        if (self.signing_secret is None) == (self.app_token is None):
            raise ValueError("give either signing_secret (callbacks) or app_token (Socket Mode)")


@definition
class FeishuSettings(GroupedSettings):
    app_id: Word
    app_secret: Word = field(repr=False)
    verification_token: Word = field(repr=False)
    encrypt_key: Annotated[Filled, shaped(r".+", "the app's Encrypt Key")] = field(repr=False)
    account_type: Literal["open_id", "user_id", "union_id"] = "open_id"
    base_url: Url = "https://open.feishu.cn/open-apis"
    language: Language = field(default="zh", kw_only=True)

    _adapter = "feishu:Feishu"


@definition
class DingTalkSettings(GroupedSettings):
    client_id: Word
    client_secret: Word = field(repr=False)
    template_id: Word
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
    """Each tenant's bot."""

    _adapter = "webhook:Webhook"

    @property
    def tenants(self) -> Collection[str]:
        return self.endpoints.keys()


@definition
class CustomSettings(GroupedSettings):
    """`kind: package.module:Class`. Keys that Handrail does not know arrive in `options`."""

    options: JsonObject = field(default_factory=dict, repr=False)

    @property
    def adapter(self) -> str:
        return self.kind


@definition
class Webhooks:
    """Where a tenant's results may be sent, and the secret that signs them."""

    secret: WebhookSecret = field(repr=False)
    allow: Sequence[
        Annotated[Url, shaped(r"[^*]+", "a URL with no *: it allows the paths below it")]
    ] = field(repr=False)
    """Each allows itself and the paths below it."""


KINDS: Mapping[str, type[ChannelSettings]] = {
    "wecom_app": WeComAppSettings,
    "wecom_robot": WeComRobotSettings,
    "wecom_webhook": WeComWebhookSettings,
    "slack": SlackSettings,
    "feishu": FeishuSettings,
    "dingtalk": DingTalkSettings,
    "webhook": WebhookSettings,
}


def _by_kind(section: Any) -> ChannelSettings:
    if not isinstance(section, dict) or not isinstance(kind := section.get("kind"), str):
        raise ValueError(f"a channel is a mapping with a kind; {suggest('', KINDS)}")
    if kind in KINDS:
        return TypeAdapter(KINDS[kind]).validate_python(section)
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", kind):
        raise ValueError(f"{kind!r} is no kind, nor a package.module:Class; {suggest(kind, KINDS)}")
    options = dict(section)
    known = {f.name: options.pop(f.name) for f in fields(GroupedSettings) if f.name in options}
    return TypeAdapter(CustomSettings).validate_python(known | {"options": options})


AnyChannelSettings = Annotated[ChannelSettings, PlainValidator(_by_kind)]
