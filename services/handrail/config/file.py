"""Defines the structure of `handrail.yaml`, and reads it."""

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
from handrail.sdk.fields import Duration, Name, definition, matching, millis, require_http_url
from handrail.util.json import JsonObject

__all__ = ["VARIABLE", "ConfigError", "ConfigFile", "Model", "Number", "from_document", "read"]

VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")
# These keys hold plain JSON, in which numbers stay numbers and null stays null.
_JSON_KEYS = ("parameters", "examples", "extra_body", "output", "body", "arguments")
# These settings are restrictions, which do not apply if they are left out. A blank value is an
# error, so that a mistake or an empty environment variable cannot lift a restriction.
_MUST_NOT_BE_BLANK = re.compile(
    r"tenants/[^/]+/((roles/[^/]+/)?(agents|tools)|(api_keys|operators)/[^/]+/role"
    r"|quotas/[^/]+(/rate)?)|(tools|(openapi|mcp)/[^/]+/tools)/[^/]+/(guard|modifiable)"
)


def _require_an_hour_or_more(retention: object) -> object:
    # A task must be kept long enough to recognise a resend of it, which would otherwise run again.
    if millis(retention) < 3_600_000:
        raise ValueError("must be at least 1h; write days as 30d")
    return retention


def _with_names(section: Any) -> Any:
    """Copies each key of a section into its entry as `name`."""
    if not isinstance(section, dict):
        return section
    return {k: v | {"name": k} if isinstance(v, dict) else v for k, v in section.items()}


def _one_or_more_urls(value: object) -> object:
    for url in value if isinstance(value, list) and value else [value]:
        require_http_url(str(url))
    return value


@definition
class Price:
    """Holds the price of a million tokens, in the currency of your budgets."""

    input: NonNegativeFloat = 0
    output: NonNegativeFloat = 0

    def of(self, prompt_tokens: int, completion_tokens: int) -> float:
        return (prompt_tokens * self.input + completion_tokens * self.output) / 1_000_000


@definition
class Model:
    """Says how to reach and call a model."""

    kind: Literal["openai", "tgi"]
    url: Annotated[str | Sequence[str], PlainValidator(_one_or_more_urls)]
    name: str | None = None
    api_key: Annotated[str, matching(r"[ -~]*", "ASCII on one line")] | None = field(
        default=None, repr=False
    )
    protocol: Literal["native", "json", "tagged", "screened", "actions"] | None = None
    """How tools are called. By default `native` for `openai` and `json` for `tgi`."""
    temperature: NonNegativeFloat = 0
    max_tokens: PositiveInt = 1024
    timeout: Duration = "2m"
    extra_body: JsonObject = field(default_factory=dict)
    """Fields that are added to every model request. A null removes the field."""
    fallback: str | None = None
    breaker: Breaker = field(default_factory=Breaker)
    price: Price = field(default_factory=Price)
    context_tokens: PositiveInt | None = None
    """The size of the context window. By default the size that the server reports."""
    max_concurrency: PositiveInt | None = None
    """The most concurrent model requests per endpoint and worker. Overload lowers the limit."""
    stream: bool | None = None
    """Whether replies are streamed. By default only while someone watches the task."""
    route: Literal["chat", "generate"] = "chat"
    chat_template: Path | None = None
    """The path of the model's tokenizer_config.json, which holds its chat template.

    `/generate` needs it if the TGI server is too old to apply the template itself.
    """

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
    """Holds the contents of `handrail.yaml`."""

    imports: Sequence[str] = ()
    models: Mapping[str, Model] = field(default_factory=dict)
    tools: Annotated[Mapping[str, Tool], BeforeValidator(_with_names)] = field(default_factory=dict)
    openapi: Mapping[Name, OpenApiSource] = field(default_factory=dict)
    mcp: Mapping[Name, McpSource] = field(default_factory=dict)
    agents: Annotated[Mapping[str, Agent], BeforeValidator(_with_names)] = field(
        default_factory=dict
    )
    retention: Annotated[Duration, AfterValidator(_require_an_hour_or_more)] = "30d"
    archive: Path | None = None
    """A directory that gets each task's journal before retention erases it."""
    tenants: Mapping[Name, Tenant] = field(default_factory=dict)
    channels: Mapping[Name, AnyChannelSettings] = field(default_factory=dict)


def read(path: Path) -> ConfigFile:
    """Reads and validates a configuration file. Raises ConfigError."""
    hint = "name another with --config, or make one with `handrail init DIR`"
    return from_document(path, read_yaml(path, hint))


def from_document(path: Path, document: Any) -> ConfigFile:
    """Expands the variables in a parsed file, and validates it. Raises ConfigError."""
    problems: list[str] = []
    settings = _expand(document, (), problems)
    if problems:
        raise ConfigError(path, problems)
    return validated(path, ConfigFile, settings)


def _expand(node: Any, path: tuple[str, ...], problems: list[str]) -> Any:
    """Returns a node with each `${VARIABLE}` filled in, and appends any errors to `problems`.

    This happens after parsing, so that no variable's value can change the file's structure.
    """

    def variable(match: re.Match[str]) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        value = os.environ.get(name) if default is None else os.environ.get(name) or default
        if value is None:
            problems.append(f"{'.'.join(path)}: the environment variable {name} is not set")
        return (value or "").strip("\r\n")  # A value that came from a file may end in a newline.

    is_json = path[:1] != ("tenants",) and any(part in _JSON_KEYS for part in path[2:])
    if isinstance(node, Number):
        return node.value if is_json else node.text
    if isinstance(node, dict):
        # YAML reads `{api_key:secret}` as one key with no value. Report that here by the name
        # alone, because the later "unknown key" error would show the secret.
        may_be_blank = is_json or path[2:] in (("operators",), ("tools",))
        for key in (k for k, v in node.items() if v is None and not may_be_blank):
            if name := re.match(r"[\w-]+(?=[:=：\s])", str(key)):
                problems.append(f"{'.'.join((*path, name[0]))}: needs a colon and a space after it")
        items = {str(k): _expand(v, (*path, str(k)), problems) for k, v in node.items()}
        return items if is_json else _fill_blanks(items, path)
    if isinstance(node, list):
        return [_expand(item, (*path, str(n)), problems) for n, item in enumerate(node)]
    value = VARIABLE.sub(variable, node) if isinstance(node, str) else node
    if value in (None, "") and _MUST_NOT_BE_BLANK.fullmatch("/".join(path)):
        problems.append(f"{'.'.join(path)}: it is blank; give it a value, or leave it out")
    return value


def _fill_blanks(items: dict[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    """Treats a blank section, tenant, operator or approval as empty. Other blanks stay None."""
    if path in ((), ("tenants",)) or path[2:] == ("operators",):
        return {k: {} if v is None else v for k, v in items.items() if path or v is not None}
    if (len(path) == 2 or path[2:-1] == ("tools",)) and items.get("approval", "") is None:
        return items | {"approval": {}}  # A blank `approval:` still requires approval.
    return items
