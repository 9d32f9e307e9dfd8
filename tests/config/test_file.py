"""Checks how `handrail.yaml` is read, as people really write and save it."""

import codecs
from datetime import timedelta

import pytest

from handrail.config import ConfigError, load
from handrail.sdk.fields import millis

CLEAN = """\
models:
  default:
    kind: openai
    url: http://127.0.0.1:8000/v1
    name: small
tools:
  restart:
    description: 重启打印机
    parameters: {type: object, properties: {copies: {type: integer, minimum: 1}}}
    http: {method: POST, url: "http://127.0.0.1:9000/restart"}
    level: critical
    timeout: 1.5s
    approval: {approvers: [alice], expires_in: 5m}
agents:
  printer:
    instructions: |
      Fix printers.
      Be brief.
    tools: [restart]
    limits: {steps: 10}
tenants:
  acme:
    api_keys: [acme-key-0123456789]
    operators:
      alice: {api_key: alice-key-0123456789}
"""


@pytest.fixture
def read(tmp_path):
    def write_and_load(content):
        path = tmp_path / "handrail.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path)

    return write_and_load


@pytest.fixture
def error_with(read, tmp_path):
    """Returns a function that gives the error for the clean file with one text replaced."""

    def error_after(old, new):
        assert old in CLEAN
        with pytest.raises(ConfigError) as error:
            read(CLEAN.replace(old, new))
        prefix = f"{tmp_path / 'handrail.yaml'}: "
        assert all(line.startswith(prefix) for line in str(error.value).splitlines())
        return str(error.value).replace(prefix, "")

    return error_after


SAVED = {
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell's UTF-16": codecs.BOM_UTF16_LE + CLEAN.replace("\n", "\r\n").encode("utf-16-le"),
    "big-endian UTF-16": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "no last newline": CLEAN.rstrip(),
    "markers and comments": f"# 配置\n---\n{CLEAN}\n\n...\n",
    "wider indent": CLEAN.replace("  ", "    "),
    "trailing spaces": CLEAN.replace(":\n", ":  \n").replace("critical", "critical  "),
    "from a web page": CLEAN.replace("  ", "\xa0 ").replace(": ", ":\xa0").replace("]", "\xa0]"),
    "quoted number": CLEAN.replace("steps: 10", "steps: '10'"),
    "plain seconds": CLEAN.replace("1.5s", "1.50").replace("5m", "300"),
    "empty section": f"imports:\n{CLEAN}",
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_means_the_same_however_it_is_saved(read, content):
    clean, saved = read(CLEAN), read(content)
    assert (saved.models, saved.tenants) == (clean.models, clean.tenants)
    assert saved.programs["printer"].flow_hash == clean.programs["printer"].flow_hash


@pytest.mark.parametrize("text", ["0123", "3.10", "1e5", "0x1F", "1_000", "2024-05-13", "no"])
def test_text_that_looks_like_something_else_keeps_its_spelling(read, text):
    project = read(CLEAN.replace("small", text).replace("acme-key-0123456789", "0123" * 4))
    key = project.tenants["acme"].api_keys[0].key
    assert (project.models["default"].name, key) == (text, "0123" * 4)
    assert project.tools["restart"].parameters["properties"]["copies"]["minimum"] == 1


@pytest.mark.parametrize(
    ("right", "wrong", "place"),
    [
        ("tenants", "tenant", ""),
        ("kind", "knid", "models.default: "),
        ("level", "levle", "tools.restart: "),
        ("method", "methd", "tools.restart.http: "),
        ("expires_in", "expire_in", "tools.restart.approval: "),
        ("steps", "step", "agents.printer.limits: "),
        ("api_key", "apikey", "tenants.acme.operators.alice: "),
    ],
)
def test_an_unknown_key_names_its_place_and_the_nearest_valid_one(error_with, right, wrong, place):
    expected = f"{place}unknown key {wrong!r}; did you mean {right!r}?"
    assert error_with(f"{right}:", f"{wrong}:") == expected


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (CLEAN, "# to do\n", "it is empty"),
        (CLEAN, "- models\n", "should be a mapping"),
        ("    kind", "\tkind", "line 3: found character '\\t'"),
        ("kind: ", "kind：", "full-width colon"),
        ("kind: ", "kind:", "a colon needs a space"),
        ("[acme-key-0123456789]", "[${ACME_KEY}]", "in quotes"),
        ("level: critical", "level: critical\n    level: read", 'duplicate key "level"'),
        ("critical", "Critical", "tools.restart.level: Input should be 'read', 'write' or"),
        ("critical", "", "tools.restart.level: "),
        ("重启打印机", "{{ name }}", "line 8: a value that starts with {{ or [ needs quotes"),
        ("minimum", "minimun", "unknown keyword 'minimun'; did you mean 'minimum'?"),
        ("timeout: 1.5s", "cost: inf", "tools.restart.cost: Input should be a finite number"),
        ("timeout: 1.5s", "guard:", "tools.restart.guard: it is blank"),
        ("    operators:", "    tools:\n    operators:", "tenants.acme.tools: it is blank"),
        (
            "alice-key-0123456789}",
            "alice-key-0123456789, role: '${UNSET_KEY:-}'}",
            "alice.role: it is blank",
        ),
        ("name: small", "api_key: 密钥", "api_key: must be ASCII"),
        ("critical", "read", "approval is for writes"),
        ("1.5s", "1,5s", "tools.restart.timeout: '1,5s' is not a duration such as"),
        ("5m}", "5m, on_expiry: escalate}", "needs escalate_to"),
        ("5m}", "5m, remind_before: 5m}", "shorter than expires_in"),
        ("5m}", "5m, card: 'Print {copy}?'}", "argument 'copy'; did you mean 'copies'?"),
        ("[restart]", "[restrat]", "agents.printer: there is no tool 'restrat'; did you mean"),
        ("  default:", "  defualt:", "there is no model 'default'"),
        ("type: integer", "type: int", "tools.restart.parameters: not a JSON Schema"),
        ("9000/restart", "9000/{id}", "needs 'id', which is not an argument"),
        ("http://127.0.0.1:8000", "127.0.0.1:8000", "models.default.url: must be a URL"),
        ("acme-key-0123456789", "$ACME_KEY", "write it as ${NAME}"),
        ("acme-key-0123456789", '"${ACME_KEY:x}"', "write it as ${NAME}"),
        ("acme-key-0123456789", '"${UNSET_KEY:-}"', "not empty"),
        (
            "acme-key-0123456789",
            '"${UNSET_KEY}"',
            "acme.api_keys.0: the environment variable UNSET_KEY is",
        ),
        ("    operators:", "    groups: {desk: [bob]}\n    operators:", "'bob', who is not an"),
        ("models:", "imports: [no_such_module]\nmodels:", "No module named 'no_such_module'"),
    ],
)
def test_a_mistake_is_named(error_with, old, new, expected):
    assert expected in error_with(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("api_key: alice-key-0123456789", "api_key:s3cret"),
        ("api_key: alice-key-0123456789", "api_key=s3cret"),
        ("api_key: alice-key-0123456789", "api_key s3cret"),
        ("api_key: alice-key-0123456789", "api_ky: s3cret"),
        ("api_key: alice-key-0123456789", "api_key: s3cret, api_key: s3cret2"),
        ("alice-key-0123456789", '"s3cret'),
        ("alice-key-0123456789", "*s3cret"),
        ("alice-key-0123456789", "!s3cret "),
        ("alice-key-0123456789", "s3cret with spaces"),
        ("alice-key-0123456789", "[[s3cret]]"),
        ("[acme-key-0123456789]", "s3cret"),
        (
            "acme-key-0123456789]\n    operators:\n      alice: {api_key: alice-key-0123456789",
            "s3cret]\n    operators:\n      alice: {api_key: s3cret",
        ),
        ("method: POST", "headers: {Authorization:Bearer s3cret}"),
        ("http://127.0.0.1:8000", "http://user:s3cret/x@127.0.0.1:8000"),
        ("http://127.0.0.1:8000", "ftp://user:s3cret@127.0.0.1:8000"),
    ],
)
def test_no_error_shows_a_secret(error_with, old, new):
    assert "s3cret" not in error_with(old, new)


def test_a_file_that_cannot_be_read_says_why(read, tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: No such file.*handrail init"):
        load(tmp_path / "absent.yaml")
    with pytest.raises(ConfigError, match="line 8: not UTF-8 or UTF-16"):
        read(CLEAN.encode("gbk"))


@pytest.mark.parametrize(
    ("written", "value", "meant"),
    [
        ("${MODEL}", "a: [b # c", "a: [b # c"),
        ("${MODEL}", "${HOME}", "${HOME}"),
        ("${MODEL}", "big\r\n", "big"),
        ("${MODEL:-tiny}", "", "tiny"),
        ("$${MODEL}", "big", "${MODEL}"),
    ],
)
def test_a_variable_is_only_ever_text(read, monkeypatch, written, value, meant):
    monkeypatch.setenv("MODEL", value)
    assert read(CLEAN.replace("small", written)).models["default"].name == meant


def test_a_surrogate_pair_is_read_as_one_emoji(read):
    project = read(CLEAN.replace("重启打印机", '"\\ud83d\\udda8"'))
    assert project.tools["restart"].description == "🖨"


def test_a_blank_approval_still_asks(read):
    text = CLEAN.replace("critical", "write").replace("{approvers: [alice], expires_in: 5m}", "")
    assert read(text).tools["restart"].approval


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [("500ms", 0.5), ("1h 30m", 5400), ("1w", 604_800), (2, 2), (timedelta(days=1), 86_400)],
)
def test_durations(duration, seconds):
    assert millis(duration) == seconds * 1000


@pytest.mark.parametrize(
    "duration", ["", "5M", "5 minutes", "-1s", 0, True, None, "1:30", "99999d"]
)
def test_what_is_not_a_duration_is_never_guessed_at(duration):
    with pytest.raises(ValueError, match=r"not a duration|must be between"):
        millis(duration)
