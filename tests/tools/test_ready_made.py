"""Tests the tools in `handrail_tools` by calling them as functions."""

import gzip
import os
from datetime import UTC, datetime

import pytest
from aiohttp import web

from handrail import Context, ToolError, TryAgain
from handrail_tools.arithmetic import calculate
from handrail_tools.clock import current_time
from handrail_tools.files import Folder
from handrail_tools.web import fetcher
from support.world import World

CTX = Context(
    tenant="acme",
    task_id="t",
    idempotency_key="key",
    attempt=1,
    requester=None,
    context={},
    now=lambda: datetime(2026, 5, 1, 20, tzinfo=UTC),
)


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("0.1 + 0.2", "0.3"),
        (" (2 + 3) *\n1.5", "7.5"),
        ("2 * 3^2", "18"),
        ("-7 // 2", "-4"),
        ("-7 % 2", "1"),
        ("round(2.665, 2)", "2.67"),
        ("max(sqrt(16), abs(-3)) * 1_000", "4000"),
        ("12345678901234567890.5 + 1", "12345678901234567891.5"),
    ],
)
async def test_arithmetic_is_decimal(expression, value):
    assert await calculate(expression) == value


@pytest.mark.parametrize(
    ("expression", "why"),
    [
        ("9**9**9**9", "too large"),
        ("1e999999999", "too large"),
        ("1/0", "zero"),
        ("0 ** -1", "zero"),
        ("sqrt(-1)", "undefined"),
        ("round(1, 1e50)", "undefined"),
        ("1+" * 300 + "1", "500 characters"),
        *((text, "not an expression") for text in ("", "x", "'a' * 9", "len([])", "1 .real")),
        *((text, "not an expression") for text in ("True", "1 << 9", "abs()", "(" * 400, "\0")),
    ],
)
async def test_arithmetic_refuses_other_expressions(expression, why):
    with pytest.raises(ToolError, match=why):
        await calculate(expression)


async def test_the_clock_is_the_fleets_in_any_zone():
    now = {"time": "2026-05-02T04:00:00+08:00", "weekday": "Saturday"}
    assert await current_time(CTX, "Asia/Shanghai") == now
    for zone in ("Mars/Olympus", "../UTC", "Asia", ""):
        with pytest.raises(ToolError, match="not a time zone"):
            await current_time(CTX, zone)


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "acme").mkdir()
    (root / "acme/note.txt").write_text("a打印机🙂" * 5)
    (root / "image").write_bytes(b"\x89\0")
    (tmp_path / "outside.txt").write_text("outside")
    (root / "link.txt").symlink_to(tmp_path / "outside.txt")
    (root / "up").symlink_to(tmp_path)
    os.mkfifo(root / "pipe")
    return root


def pages(tool, part, *arguments):
    offset = 0
    while offset is not None:
        page = tool(CTX, *arguments, offset=offset)
        offset = page["next_offset"]
        yield page[part]


@pytest.mark.parametrize("size", [4, 5, 14, 70, 71])
def test_pages_add_up_to_the_file_and_split_no_character(root, size):
    read = list(pages(Folder(root).reader(size), "text", "acme/note.txt"))
    assert "".join(read) == "a打印机🙂" * 5
    assert all(0 < len(page.encode()) <= size for page in read)


def test_a_listing_is_paged_and_leaves_out_links(root):
    assert list(pages(Folder(root).lister(2), "names")) == [["acme/", "image"], ["pipe"]]


@pytest.mark.parametrize(
    "path",
    [
        *("../outside.txt", "acme/../../outside.txt", "{root}/../outside.txt", "{root}/image"),
        *("link.txt", "up/outside.txt", "up", "pipe", "image", "absent", "a\0", "x" * 5000),
    ],
    ids=lambda path: path[:25],
)
def test_only_text_files_under_the_root_are_opened(root, path):
    for tool in (Folder(root).reader(), Folder(root).lister()):
        with pytest.raises(ToolError):
            tool(CTX, path.format(root=root))


def test_a_tenant_may_be_kept_to_its_own_folder(root):
    assert Folder(root, per_tenant=True).lister()(CTX)["names"] == ["note.txt"]


def redirect(location):
    return lambda _: web.Response(status=302, headers={"Location": location})


async def test_a_fetch_follows_redirects_on_its_host_and_stops_at_the_cap(world):
    packed, headers = gzip.compress(b"x" * 5_000_000), {"Content-Encoding": "gzip"}
    world.tools["big"] = lambda _: web.Response(
        body=packed, headers=headers, content_type="text/plain"
    )
    world.tools["old"] = redirect("new")
    fetch = fetcher([f"127.0.0.1:{world.port}"], max_bytes=20)

    assert await fetch(f"{world.url}/tools/old") == {"text": '{"ok": true}', "truncated": False}
    assert await fetch(f"{world.url}/tools/big") == {"text": "x" * 20, "truncated": True}


async def test_a_fetch_reaches_no_other_host_or_port(world):
    async with World() as other:
        here, alias = f"127.0.0.1:{world.port}", f"localhost:{other.port}"
        world.tools["port"] = redirect(f"{other.url}/tools/x")
        world.tools["host"] = redirect(f"http://{alias}/tools/x")
        world.tools["loop"] = redirect("loop")
        for hosts, url, why in [
            ([here], f"{other.url}/tools/x", "only these hosts"),
            (["127.0.0.1"], f"{other.url}/tools/x", "only these hosts"),
            ([f"*.{alias}"], f"http://{alias}/tools/x", "only these hosts"),
            ([here], f"http://{here}@{alias}/tools/x", "no login"),
            ([here], f"ftp://{here}/", "must start with"),
            ([here], "http://[", "not a URL"),
            ([here], f"{world.url}/tools/port", "only these hosts"),
            ([here, alias], f"{world.url}/tools/host", "not followed"),
            ([here], f"{world.url}/tools/loop", "more than 5"),
        ]:
            with pytest.raises(ToolError, match=why):
                await fetcher(hosts)(url)
        assert other.requests == []


@pytest.mark.parametrize(("status", "error"), [(404, ToolError), (503, TryAgain)])
async def test_a_failed_fetch_says_whether_to_retry(world, status, error):
    world.tools["page"] = lambda _: web.Response(status=status)
    with pytest.raises(error, match=str(status)):
        await fetcher([f"127.0.0.1:{world.port}"])(f"{world.url}/tools/page")
