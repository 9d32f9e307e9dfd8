"""Serves the fleet's page, and computes its charts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from aiohttp import web

from handrail.api.overview import HEALTHY_DRIFT, HEALTHY_STEP_SUCCESS, Overview
from handrail.intervention.admin.overview import overview
from handrail.intervention.console.browser import Browser
from handrail.intervention.console.i18n import Translator

WIDTH, HEIGHT = 300, 80


@dataclass(frozen=True)
class Chart:
    """Holds what `fleet.html` needs to draw one health figure over the last hour."""

    title: str
    figure: str  # The value for the whole hour.
    note: str
    is_healthy: bool | None  # None if the figure has no limit, or there is no data.
    top_label: str
    bottom_label: str
    lines: list[str]  # SVG points, for each unbroken run of minutes that have a value.
    threshold: float | None  # The y coordinate of the limit.


async def fleet(browser: Browser) -> web.Response:
    figures = await overview(browser.app, browser.caller.tenant, browser.caller.admin)
    pauses = await browser.app.store.gates.pauses(figures.tenant)
    return browser.page(
        "fleet", fleet=figures, pauses=pauses, charts=_charts(figures, browser.translator)
    )


def _charts(figures: Overview, _: Translator) -> list[Chart]:
    hour = figures.last_hour
    minutes = figures.minutes
    return [
        _chart(
            _("Step success"),
            _("Healthy above {limit}", limit=_percent(HEALTHY_STEP_SUCCESS)),
            hour.step_success,
            [minute.step_success for minute in minutes],
            _percent,
            span=(0.9, 1),
            limit=HEALTHY_STEP_SUCCESS,
            is_healthy=lambda rate: rate > HEALTHY_STEP_SUCCESS,
        ),
        _chart(
            _("State drift"),
            _("Healthy below {limit}", limit=_percent(HEALTHY_DRIFT)),
            hour.drift,
            [minute.drift for minute in minutes],
            _percent,
            span=(0, 2 * HEALTHY_DRIFT),
            limit=HEALTHY_DRIFT,
            is_healthy=lambda drift: drift < HEALTHY_DRIFT,
        ),
        _chart(
            _("Interventions per 1,000 tasks"),
            _("Tasks: {n}", n=f"{hour.tasks:,}"),
            hour.interventions_per_1000,
            [minute.interventions_per_1000 for minute in minutes],
            "{:,.0f}".format,
            span=(0, 10),
        ),
    ]


def _chart(
    title: str,
    note: str,
    figure: float | None,
    values: Sequence[float | None],
    format_value: Callable[[float], str],
    *,
    span: tuple[float, float],
    limit: float | None = None,
    is_healthy: Callable[[float], bool] | None = None,
) -> Chart:
    """Builds a chart whose y axis covers at least `span`, so that small changes look small."""
    known = [*span, *(value for value in values if value is not None)]
    low, high = min(known), max(known)

    def y(value: float) -> float:
        return round(HEIGHT * (high - value) / (high - low), 1)

    step = WIDTH / (len(values) - 1)
    points = ("" if v is None else f"{n * step:.1f},{y(v)}" for n, v in enumerate(values))
    runs = (list(run) for has_values, run in groupby(points, bool) if has_values)
    return Chart(
        title=title,
        figure="–" if figure is None else format_value(figure),
        note=note,
        is_healthy=is_healthy(figure) if is_healthy and figure is not None else None,
        top_label=format_value(high),
        bottom_label=format_value(low),
        # The first point is doubled, so that a run of one point is drawn as a dot.
        lines=[" ".join([run[0], *run]) for run in runs],
        threshold=None if limit is None else y(limit),
    )


def _percent(share: float) -> str:
    return f"{round(share * 100, 2):g}%"
