"""Measures listing, search and the console's pages when there are many tasks."""

import statistics
from datetime import datetime, timedelta
from urllib.parse import quote

from harness import printer
from harness.callers import HttpCaller, expect, run_concurrently
from harness.table import print_figure

LIMIT_MS = 50


async def fill(deployment, count):
    """Submits tasks that wait for approval. The oldest, `task0`, is the hardest to find."""

    async def park(n):
        labels = {"ticket": str(n), "parity": str(n % 2), "shift": "day" if n % 2 else "night"}
        await deployment.park(printer.task(n, "careful", task_id=f"task{n}", labels=labels))

    await park(0)
    await run_concurrently(range(1, count), park)


async def signed_in(deployment):
    service = deployment.caller("intervention")
    link = f"{service.url}/sign-in?ticket={(await service.request('POST', '/ticket'))['ticket']}"
    async with service.http.get(link, allow_redirects=False) as reply:
        (cookie,) = reply.cookies.values()
    browser = HttpCaller(service.http, service.url, "")
    browser.headers = {"Cookie": f"{cookie.key}={cookie.value}"}
    return browser


async def browse(bench, deployment, count):
    async def timed(figure, caller, path, check):
        async def get(_):
            check(await caller.get(path))

        usage = await deployment.measure(range(times := bench.size(50)), get, concurrency=1)
        ms, cpu = 1000 * statistics.median(usage.times), 1000 * usage.cpu / times
        measured = f"{ms:.1f} ms ({cpu:.1f} ms of CPU)"
        print_figure(f"{count:,} tasks: {figure}", measured, f"under {LIMIT_MS} ms", ms < LIMIT_MS)

    def lists(wanted):
        return lambda page: expect(len(page["tasks"]), min(wanted, page_size))

    def shows(text):
        return lambda html: expect(text in html.decode(), True, f"The page lacks {text!r}.")

    intake, browser, page_size = deployment.caller(), await signed_in(deployment), min(count, 50)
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
    """Browses 2,000 tasks. `targets.py parked` does the same with 100,000."""
    async with bench.deploy(printer.with_approval(bench.world, bench.world)) as deployment:
        await fill(deployment, count := bench.size(2000))
        await browse(bench, deployment, count)
