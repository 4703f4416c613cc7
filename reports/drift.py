"""How a task's training data differs from what the champion was trained on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from shardfit.learning.profiles.profiles import Distribution, Profile
from shardfit.learning.targets.row_weights import WEIGHT
from shardfit.reports.drawing import OTHER, OWN, WIDTH, chart, shortened

_PANELS_PER_ROW = 3
_MOST_DRAWN_LEVELS = 6


@dataclass(frozen=True)
class Shift:
    """A column's distribution before and now."""

    column: str
    before: Distribution
    now: Distribution

    @property
    def share(self) -> float:
        """The least share of rows that would have to change to make the two alike."""
        return self.now.shift_from(self.before)


def shifts_between(before: Profile, now: Profile) -> list[Shift]:
    """List the target, and then the inputs that both have, from the most changed down."""
    shared = (name for name in now.inputs if name in before.inputs)
    inputs = [
        Shift("(row weight)" if name == WEIGHT else name, before.inputs[name], now.inputs[name]) for name in shared
    ]
    return [Shift("(target)", before.target, now.target), *sorted(inputs, key=lambda shift: -shift.share)]


@chart
def distributions(figure: Figure, shifts: Sequence[Shift], subject: str) -> None:
    """Draw a panel for each column, as distributed in the champion's rows and in those that `subject` names."""
    rows = math.ceil(len(shifts) / _PANELS_PER_ROW)
    figure.set_size_inches(WIDTH, 0.3 + 1.9 * rows)
    for place, shift in enumerate(shifts):
        axes = figure.add_subplot(rows, _PANELS_PER_ROW, place + 1)
        if shift.now.shares:
            _draw_shares(axes, shift)
        else:
            _draw_quantiles(axes, shift)
        axes.set_title(f"{shortened(shift.column)}: {shift.share:.1%}")
    keys = [Patch(color=OWN, label=subject), Patch(color=OTHER, label="the champion's rows")]
    figure.legend(handles=keys, loc="outside upper left", ncols=2)


def _draw_shares(axes: Axes, shift: Shift) -> None:
    """Draw bars for the shares, before and now, of the categories whose share has changed most."""
    before = shift.before.shares
    now = shift.now.shares
    by_change = sorted(now | before, key=lambda level: -abs(now.get(level, 0) - before.get(level, 0)))
    levels = by_change[:_MOST_DRAWN_LEVELS]
    for shares, offset, colour in [(now, -0.19, OWN), (before, 0.19, OTHER)]:
        axes.barh(np.arange(len(levels)) + offset, [shares.get(level, 0) for level in levels], 0.38, color=colour)
    axes.set_yticks(range(len(levels)), [shortened(level, 16) for level in levels])
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.locator_params("x", nbins=4)


def _draw_quantiles(axes: Axes, shift: Shift) -> None:
    """Draw the cumulative distribution of a numeric column, before and now."""
    for quantiles, colour, width in [(shift.before.quantiles, OTHER, 3), (shift.now.quantiles, OWN, 1.2)]:
        axes.plot(quantiles, (np.arange(len(quantiles)) + 0.5) / max(len(quantiles), 1), color=colour, linewidth=width)
    axes.set(ylabel="rows below", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.locator_params(nbins=4)
