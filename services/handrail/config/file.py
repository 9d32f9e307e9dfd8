"""The shape of `handrail.yaml`, and how it is read."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, NonNegativeFloat, PlainValidator, PositiveInt

from handrail.config.channels import AnyChannelSettings
from handrail.config.documents import ConfigError, Number, read_yaml, validated
from handrail.config.sources import McpSource, OpenApiSource
from handrail.config.tenants import Tenant
from handrail.sdk import Agent, Breaker, Tool
from handrail.sdk.fields import Duration, Name, definition, millis, require_http_url, shaped
from handrail.util.json import JsonObject

__all__ = ["VARIABLE", "ConfigError", "ConfigFile", "Model", "Number", "from_document", "read"]

VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")
# Where null and numbers are plain JSON.
_VERBATIM = ("parameters", "examples", "extra_body", "output", "body", "arguments")
# Where to leave a setting out allows more, a blank is likelier a slip or an empty variable.
_RESTRICTS = re.compile(
    r"tenants/[^/]+/((roles/[^/]+/)?(agents|tools)|(api_keys|operators)/[^/]+/role"
    r"|quotas/[^/]+(/rate)?)|(tools|(openapi|mcp)/[^/]+/tools)/[^/]+/(guard|modifiable)"
)


def _an_hour_or_more(retention: object) -> object:
    if millis(retention) < 3_600_000:  # An erased task's id no longer stops a resend.
        raise ValueError("must be at least 1h; write days as 30d")
    return retention


def _named(section: Any) -> Any:
    if not isinstance(section, dict):
        return section
    return {k: v | {"name": k} if isinstance(v, dict) else v for k, v in section.items()}


def _one_or_more_urls(value: object) -> object:
    for url in value if isinstance(value, list) and value else [value]:
        require_http_url(str(url))
    return value


@definition
class Price:
    """Of a million tokens, in the currency of your budgets."""

    input: NonNegativeFloat = 0
    output: NonNegativeFloat = 0

    def of(self, prompt_tokens: int, completion_tokens: int) -> float:
        return (prompt_tokens * self.input + completion_tokens * self.output) / 1_000_000


@definition
class Model:
    kind: Literal["openai", "tgi"]
    url: Annotated[str | Sequence[str], PlainValidator(_one_or_more_urls)]
    name: str | None = None
    api_key: Annotated[str, shaped(r"[ -~]*", "ASCII on one line")] | None = field(
        default=None, repr=False
    )
    protocol: Literal["native", "json", "tagged", "screened", "actions"] | None = None
    """How tools are called. By default `native` for `openai` and `json` for `tgi`."""
    temperature: NonNegativeFloat = 0
    max_tokens: PositiveInt = 1024
    timeout: Duration = "2m"
    extra_body: JsonObject = field(default_factory=dict)
    """Added to every request; null removes a field."""
    fallback: str | None = None
    breaker: Breaker = field(default_factory=Breaker)
    price: Price = field(default_factory=Price)
    context_tokens: PositiveInt | None = None
    """By default, what the server says."""
    max_concurrency: PositiveInt | None = None
    """Per endpoint and worker. Below it, the limit adapts to overload."""
    stream: bool | None = None
    """By default, when the task has a watcher."""
    route: Literal["chat", "generate"] = "chat"
    chat_template: Path | None = None
    """The model's tokenizer_config.json, for a TGI too old to apply it for `/generate`."""

    def __post_init__(self) -> None:
        if self.kind != "tgi" and (self.route != "chat" or self.chat_template):
            raise ValueError("route and chat_template are for kind: tgi")
        if self.route == "generate" and self.protocol == "native":
            raise ValueError("/generate has no native tool calls; choose another protocol")
        if self.api_key and any("@" in urlsplit(url).netloc for url in self.urls):
            raise ValueError("give either api_key or a login in the url")

    @property
    def urls(self) -> Sequence[str]:
        return [self.url] if isinstance(self.url, str) else self.url


@definition
class ConfigFile:
    imports: Sequence[str] = ()
    models: Mapping[str, Model] = field(default_factory=dict)
    tools: Annotated[Mapping[str, Tool], BeforeValidator(_named)] = field(default_factory=dict)
    openapi: Mapping[Name, OpenApiSource] = field(default_factory=dict)
    mcp: Mapping[Name, McpSource] = field(default_factory=dict)
    agents: Annotated[Mapping[str, Agent], BeforeValidator(_named)] = field(default_factory=dict)
    retention: Annotated[Duration, AfterValidator(_an_hour_or_more)] = "30d"
    archive: Path | None = None
    """A directory that gets each task's journal before retention erases it."""
    tenants: Mapping[Name, Tenant] = field(default_factory=dict)
    channels: Mapping[Name, AnyChannelSettings] = field(default_factory=dict)


def read(path: Path) -> ConfigFile:
    hint = "name another with --config, or make one with `handrail init DIR`"
    return from_document(path, read_yaml(path, hint))


def from_document(path: Path, document: Any) -> ConfigFile:
    faults: list[str] = []
    settings = _resolve(document, (), faults)
    if faults:
        raise ConfigError(path, faults)
    return validated(path, ConfigFile, settings)


def _resolve(node: Any, path: tuple[str, ...], faults: list[str]) -> Any:
    """Fill in `${VARIABLE}` after parsing, so that no value can change the file's structure."""

    def variable(match: re.Match[str]) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        value = os.environ.get(name) if default is None else os.environ.get(name) or default
        if value is None:
            faults.append(f"{'.'.join(path)}: the environment variable {name} is not set")
        return (value or "").strip("\r\n")  # Files of secrets and Windows leave line ends on.

    verbatim = path[:1] != ("tenants",) and any(part in _VERBATIM for part in path[2:])
    if isinstance(node, Number):
        return node.value if verbatim else node.text
    if isinstance(node, dict):
        # `{api_key:secret}` is one key with no value, which must not be shown as unknown.
        may_be_blank = verbatim or path[2:] in (("operators",), ("tools",))
        for key in (k for k, v in node.items() if v is None and not may_be_blank):
            if slip := re.match(r"[\w-]+(?=[:=：\s])", str(key)):
                faults.append(f"{'.'.join((*path, slip[0]))}: needs a colon and a space after it")
        items = {str(k): _resolve(v, (*path, str(k)), faults) for k, v in node.items()}
        return items if verbatim else _blanks(items, path)
    if isinstance(node, list):
        return [_resolve(item, (*path, str(n)), faults) for n, item in enumerate(node)]
    value = VARIABLE.sub(variable, node) if isinstance(node, str) else node
    if value in (None, "") and _RESTRICTS.fullmatch("/".join(path)):
        faults.append(f"{'.'.join(path)}: it is blank; give it a value, or leave it out")
    return value


def _blanks(items: dict[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    """A section or name with nothing under it is empty. A blank setting remains an error."""
    if path in ((), ("tenants",)) or path[2:] == ("operators",):
        return {k: {} if v is None else v for k, v in items.items() if path or v is not None}
    if (len(path) == 2 or path[2:-1] == ("tools",)) and items.get("approval", "") is None:
        return items | {"approval": {}}  # It was meant to need one, so it does.
    return items
