"""Tests the settings of channels, and the loading of a user's own channel."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError
from ruamel.yaml import YAML

from handrail.channels import Channel, Receipt, open_channel
from handrail.config.channels import KINDS
from handrail.util.errors import describe_errors
from support.chat import Bot, WeComApp
from support.chat.host import read_settings, refund

MANUAL = (Path(__file__).parents[2] / "docs/reference/channels.md").read_text()
WECOM = {"kind": "wecom_app", "corp_id": "ww1", "agent_id": "7", "secret": "hush", "token": "hush"}
WECOM |= {"encoding_aes_key": WeComApp.aes_key}


class Pager(Channel):
    async def send(self, card):
        return Receipt(handle=self.settings.options)

    async def update(self, card, handle, closing):
        pass


@pytest.mark.parametrize(
    "section, complaint",
    [
        (WECOM | {"kind": "wecom_ap"}, "did you mean 'wecom_app'?"),
        (WECOM | {"corpid": "x"}, "unknown key 'corpid'; did you mean 'corp_id'?"),
        (WECOM | {"encoding_aes_key": "hush"}, "encoding_aes_key: must be the 43 characters"),
        (WECOM | {"token": ""}, "token: must be ASCII"),
        (WECOM | {"timezone": "../Mars"}, "not a time zone"),
        (WECOM | {"base_url": "http://a:hush@127.0.0.1"}, "base_url: must not hold"),
        ({"kind": "slack", "bot_token": "hush"}, "either signing_secret"),
        (
            {"kind": "webhook", "endpoints": {"acme": {"url": "http://a", "secret": "hush"}}},
            "endpoints.acme.secret: must be whsec_",
        ),
        ("slack", "a mapping with a kind"),
    ],
)
def test_an_error_names_the_problem_but_no_secret(section, complaint):
    with pytest.raises(ValidationError) as error:
        read_settings(section)
    (line,) = describe_errors(error.value)
    assert complaint in line
    assert "hush" not in line


def test_secrets_are_not_printed_and_wecom_ids_have_no_case():
    settings = read_settings(WECOM)
    assert "hush" not in repr(settings)
    assert settings.same_account("Alice.Wang", "alice.wang")


def test_the_manual_configures_every_kind():
    values = {"AES_KEY": WeComApp.aes_key, "BOT_SECRET": Bot.secret}
    kinds = set()
    for block in re.findall(r"```yaml\n(channels:.*?)```", MANUAL, re.DOTALL):
        text = re.sub(r"\$\{(?:WECOM_)?(\w+)\}", lambda m: values.get(m[1], "x"), block)
        kinds |= {read_settings(s).kind for s in YAML(typ="safe").load(text)["channels"].values()}
    assert kinds >= KINDS.keys()


async def test_a_users_own_channel_gets_its_options():
    settings = read_settings({"kind": f"{__name__}:Pager", "language": "zh", "room": 7})
    assert (await open_channel(settings, None).send(refund())).handle == {"room": 7}


@pytest.mark.parametrize(
    "kind, complaint",
    [
        ("nonesuch:Pager", "No module named"),
        ("json:loads", "not a subclass"),
        ("handrail.channels:Channel", "must define send and update"),
    ],
)
def test_a_channel_that_cannot_be_loaded_says_why(kind, complaint):
    with pytest.raises(ValueError, match=complaint):
        open_channel(read_settings({"kind": kind}), None)


def test_reading_settings_loads_no_adapter():
    code = "import sys, handrail.config.channels; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"aiohttp", "cryptography", "handrail.channels.chat"} & set(loaded)
