"""Listing, search and the console over many tasks."""

import statistics
from datetime import datetime, timedelta
from urllib.parse import quote

from harness import printer
from harness.callers import HttpCaller, each, expect
from harness.table import judged

LIMIT_MS = 50


async def fill(stage, count):
    """With tasks that wait for approval. The oldest, `task0`, is the hardest to find."""

    async def park(n):
        labels = {"ticket": str(n), "parity": str(n % 2), "shift": "day" if n % 2 else "night"}
        await stage.park(printer.task(n, "careful", task_id=f"task{n}", labels=labels))

    await park(0)
    await each(range(1, count), park)


async def signed_in(stage):
    service = stage.caller("intervention")
    link = f"{service.url}/sign-in?ticket={(await service.request('POST', '/ticket'))['ticket']}"
    async with service.http.get(link, allow_redirects=False) as reply:
        (cookie,) = reply.cookies.values()
    browser = HttpCaller(service.http, service.url, "")
    browser.headers = {"Cookie": f"{cookie.key}={cookie.value}"}
    return browser


async def browse(bench, stage, count):
    async def timed(figure, caller, path, check):
        async def get(_):
            check(await caller.get(path))

        usage = await stage.measure(range(times := bench.size(50)), get, width=1)
        ms, cpu = 1000 * statistics.median(usage.times), 1000 * usage.cpu / times
        measured = f"{ms:.1f} ms ({cpu:.1f} ms of CPU)"
        judged(f"{count:,} tasks: {figure}", measured, f"under {LIMIT_MS} ms", ms < LIMIT_MS)

    def lists(wanted):
        return lambda page: expect(len(page["tasks"]), min(wanted, page_size))

    def shows(text):
        return lambda html: expect(text in html.decode(), True, f"The page lacks {text!r}.")

    intake, browser, page_size = stage.caller(), await signed_in(stage), min(count, 50)
    oldest = await intake.get("/v1/tasks/task0")
    just_after = datetime.fromisoformat(oldest["created_at"]) + timedelta(milliseconds=1)
    for figure, query, wanted in (
        ("the newest", "", count),
        ("those that need a person", "needs_person=true&agent=careful", count),
        ("one by its label", "label=ticket=0", 1),
        ("two common labels that never meet", "label=parity=0&label=shift=day", 0),
        ("the oldest by its time", f"agent=careful&until={quote(just_after.isoformat())}", 1),
    ):
        await timed(f"list {figure}", intake, f"/v1/tasks?limit={page_size}&{query}", lists(wanted))
    request = f"/request?task=task0&id={oldest['requests'][0]['request_id']}"
    for figure, path, text in (
        ("inbox", "/", "replace_printer"),
        ("tasks", "/tasks", "careful"),
        ("search", "/tasks?label=ticket=0", "task0"),
        ("task", "/task?task=task0", "check_printer_status"),
        ("request", request, "replace_printer"),
    ):
        await timed(f"the console's {figure} page", browser, path, shows(text))
    await timed("`/metrics`", intake, "/metrics", shows("handrail_open_requests"))


async def browsing(bench):
    """`targets.py parked` does the same over 100,000 tasks."""
    async with bench.stage(printer.with_approval(bench.world, bench.world)) as stage:
        await fill(stage, count := bench.size(2000))
        await browse(bench, stage, count)
