"""Loads a model's chat template, for TGI's `/generate` route, which takes only plain text."""

from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from handrail.util.json import parse

if TYPE_CHECKING:
    from jinja2 import Template


def load_chat_template(tokenizer_config: Path) -> "Template":
    """Compiles the template in a `tokenizer_config.json`, with the model's special tokens."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    config = parse(tokenizer_config.read_bytes())
    source = config["chat_template"]
    if isinstance(source, list):
        source = next(entry["template"] for entry in source if entry["name"] == "default")
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token")
    }
    # Transformers renders chat templates with these settings.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    return sandbox.from_string(source, special_tokens | {"raise_exception": _raise_exception})


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)
