"""A backtest's report: one HTML page that needs nothing else."""

import math
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shardfit.learning.metrics.tallies import Metrics
from shardfit.reports.drawing import ACCENT, OTHER, OWN, WIDTH, chart, shortened
from shardfit.reports.page import template
from shardfit.reports.served_errors import compared_tasks, error_in, error_title, policy_table, unscored_nights
from shardfit.storage.runs.replay_results import IDLE, PROMOTED, BacktestResult, PolicyResult, ReplayedNight
from shardfit.storage.runs.run_history import REPORT

_HEIGHT = 3.6
_MOST_TICKS = 8
_LONGEST_TITLE = 60
_MARK_COLOUR = "#c53030"
_MARKERS = {"rejected": "v", "stopped": "X", "failed": "s"}
_OTHER_MARKER = "D"
# A broken file can give an error that would flatten all others on a linear axis.
_WIDEST_LINEAR_RANGE = 20


def render_backtest(name: str, result: BacktestResult) -> str:
    """Render the page of one backtest."""
    charts = {task: _error_lines(result.nights, task, summary.metric) for task, summary in result.errors.items()}
    return template("backtest.html").render(
        name=name, result=result, charts=charts, error_in=error_in, error_title=error_title
    )


def render_policies(name: str, policies: Sequence[PolicyResult]) -> str:
    """Render the page that sets several policies side by side."""
    charts = {
        task: (_error_by_cost(policies, task, metric), _policy_lines(policies, task, metric))
        for task, metric in compared_tasks(policies).items()
    }
    headings, rows = policy_table(policies)
    links = [f"../{PurePosixPath(policy.folder).name}/{REPORT}" for policy in policies]
    return template("policies.html").render(
        name=name,
        first=policies[0],
        charts=charts,
        headings=headings,
        rows=zip(links, rows, strict=True),
        gaps=unscored_nights(policies),
    )


@chart
def _error_by_cost(figure: Figure, policies: Sequence[PolicyResult], task: str, metric: str) -> None:
    """Draw each policy's mean error against the rows that it trained on."""
    figure.set_size_inches(WIDTH, _HEIGHT)
    axes = figure.add_subplot()
    for policy in policies:
        # One with no mean keeps its colour in the legend, which serves the chart by night too.
        served = policy.errors[task].served if task in policy.errors else math.nan
        axes.plot(policy.trained_rows, served, "o", label=shortened(policy.title, _LONGEST_TITLE))
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlabel("rows trained")
    axes.set_ylabel(f"mean {shortened(error_title(metric))}")
    figure.legend(loc="outside upper left", ncols=2)


@chart
def _policy_lines(figure: Figure, policies: Sequence[PolicyResult], task: str, metric: str) -> None:
    """Draw each policy's served error by night."""
    figure.set_size_inches(WIDTH, _HEIGHT)
    axes = figure.add_subplot()
    for policy in policies:
        errors = [error_in(night.on_next_rows, task, metric) for night in policy.nights]
        numbers = [night.number for night in policy.nights]
        axes.plot(numbers, [math.nan if each is None else each for each in errors], marker=".")
    _label_axes(axes, policies[0].nights, metric)


@chart
def _error_lines(figure: Figure, nights: Sequence[ReplayedNight], task: str, metric: str) -> None:
    """Draw the error by night: as served, when never retraining, and when promoting every challenger."""

    def errors(scores: list[dict[str, Metrics]]) -> list[float]:
        """Give the task's error on each night, with NaN where it has none, which leaves a gap in the line."""
        found = (error_in(each, task, metric) for each in scores)
        return [math.nan if error is None else error for error in found]

    figure.set_size_inches(WIDTH, _HEIGHT)
    axes = figure.add_subplot()
    numbers = [night.number for night in nights]
    served = errors([night.on_next_rows for night in nights])
    never = errors([night.first_on_next_rows for night in nights])
    always = errors([night.challenger_on_next_rows for night in nights])
    reported = errors([night.reported for night in nights])
    axes.plot(numbers, served, color=OWN, linewidth=2.5, marker="o", markersize=4, label="served")
    axes.plot(numbers, never, color=OTHER, marker=".", zorder=1, label="never retraining")
    axes.plot(numbers, always, color=ACCENT, linestyle="--", linewidth=1.2, marker=".", label="every challenger")
    axes.plot(numbers, reported, color=OWN, linestyle=":", linewidth=1, label="reported")
    _mark_decisions(axes, {night.number: night.decision for night in nights})

    drawn = [error for error in (*served, *never, *always, *reported) if not math.isnan(error)]
    if min(drawn) > 0 and max(drawn) > _WIDEST_LINEAR_RANGE * min(drawn):
        axes.set_yscale("log")
        # The usual labels of this scale are formulas, which the page's style leaves unparsed.
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    elif min(drawn) >= 0:
        axes.set_ylim(bottom=0)
    _label_axes(axes, nights, metric)
    figure.legend(loc="outside upper left", ncols=len(axes.lines))


def _label_axes(axes: Axes, nights: Sequence[ReplayedNight], metric: str) -> None:
    """Label a few of the nights by where their data ends, and name the error on the vertical axis."""
    labelled = nights[:: math.ceil(len(nights) / _MOST_TICKS)]
    axes.set_xticks([night.number for night in labelled], [shortened(night.until, 18) for night in labelled])
    axes.set_ylabel(f"{shortened(error_title(metric))} on the next rows")


def _mark_decisions(axes: Axes, decisions: Mapping[int, str]) -> None:
    """Mark the nights without a promotion on the lower edge, where those that have no score show too."""
    for decision in sorted(set(decisions.values()) - {PROMOTED, IDLE}):
        numbers = [number for number, each in decisions.items() if each == decision]
        axes.plot(
            numbers,
            [0] * len(numbers),
            transform=axes.get_xaxis_transform(),
            linestyle="none",
            marker=_MARKERS.get(decision, _OTHER_MARKER),
            color=_MARK_COLOUR if decision in _MARKERS else OTHER,
            clip_on=False,
            zorder=3,
            label=decision,
        )
