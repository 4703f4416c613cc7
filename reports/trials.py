"""A search in pictures: the score by trial, by epoch and by each setting."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from shardfit.configs.tuning import Dimension, Range
from shardfit.reports.drawing import ACCENT, OTHER, OWN, WIDTH, chart, shortened
from shardfit.storage.runs.results import Trial

_PANELS_PER_ROW = 3
_COLOURS = {"pruned": OTHER, "complete": OWN, "best": ACCENT}
# How far below the best score the axis may reach, in gaps between the best and the median.
_MOST_DRAWN_GAPS = 5
_INK = "#1f2933"


@dataclass(frozen=True)
class TrialScores:
    """The scores of a search's trials. `sign` turns a score back into its `metric`, of which less may be better."""

    trials: Sequence[Trial]
    best: int
    metric: str
    sign: int

    @property
    def scored(self) -> list[tuple[Trial, float]]:
        """Each trial that has a score, with that score. Those that only repeated another are left out."""
        return [(each, each.score) for each in self.trials if each.score is not None and each.state != "repeated"]

    @property
    def floor(self) -> float:
        """The lowest score to draw. Those below it lie at the edge, or one bad trial would flatten all others."""
        scores = [score for _, score in self.scored]
        top = max(scores)
        middle = float(np.median(scores))
        if top == middle:
            return min(scores)
        return max(min(scores), top - _MOST_DRAWN_GAPS * (top - middle))

    def kind_of(self, trial: Trial) -> str:
        """Name a trial's entry in the legend: `best`, or else its state, such as `pruned`."""
        return "best" if trial.number == self.best else trial.state

    def scatter(self, axes: Axes, places: Mapping[int, float]) -> None:
        """Draw each trial's score at its horizontal position in `places`, which goes by the trial's number.

        Very bad and diverged trials lie at the edge. A dotted line shows the score of the user's own config.
        """
        floor = self.floor
        for kind, colour in _COLOURS.items():
            dots = [
                (places[each.number], score)
                for each, score in self.scored
                if self.kind_of(each) == kind and each.number in places
            ]
            if within := [(place, self.sign * score) for place, score in dots if score >= floor]:
                across, up = zip(*within, strict=True)
                axes.scatter(across, up, color=colour, s=50 if kind == "best" else 20, label=kind, zorder=3)
            if beyond := [place for place, score in dots if score < floor]:
                axes.scatter(
                    beyond, [self.sign * floor] * len(beyond), color=colour, s=20, marker="v" if self.sign > 0 else "^"
                )
        diverged = [each.number for each in self.trials if each.state == "diverged"]
        if across_diverged := [places[number] for number in diverged if number in places]:
            at_the_edge = [self.sign * floor] * len(across_diverged)
            axes.scatter(across_diverged, at_the_edge, color="#c53030", s=20, marker="x", label="diverged")
        first = self.trials[0]
        if first.is_config and first.score is not None and first.score >= floor:
            axes.axhline(self.sign * first.score, color=_INK, linestyle=":", linewidth=0.8, label="your config")


@chart
def history(figure: Figure, scores: TrialScores) -> None:
    """Draw two panels: each trial's best score with the best so far, and each trial's scores by epoch.

    A score is higher if better, and `sign` turns it back into the metric. Both panels cut off very bad scores, which
    would flatten the others.
    """
    figure.set_size_inches(WIDTH, 3.1)
    by_trial = figure.add_subplot(1, 2, 1)
    by_epoch = figure.add_subplot(1, 2, 2)
    scores.scatter(by_trial, {each.number: each.number for each in scores.trials})
    complete = {each.number: max(score, scores.floor) for each, score in scores.scored if each.state == "complete"}
    bests = [scores.sign * score for score in accumulate(complete.values(), max)]
    last = scores.trials[-1].number
    by_trial.step([*complete, last], [*bests, bests[-1]], where="post", color=ACCENT, linewidth=1, label="best so far")
    by_trial.set(title=f"best dev {shortened(scores.metric)}, by trial", xlabel="trial")
    figure.legend(*by_trial.get_legend_handles_labels(), loc="outside lower center", ncols=6)
    for trial, _ in scores.scored:
        kind = scores.kind_of(trial)
        values = [scores.sign * score for score in trial.scores]
        style: dict[str, Any] = {"linewidth": 2, "zorder": 3} if kind == "best" else {"linewidth": 0.7}
        by_epoch.plot(range(1, len(values) + 1), values, ".-", color=_COLOURS[kind], markevery=[-1], **style)
    top = max(score for _, score in scores.scored)
    lowest = min(min(trial.scores) for trial, _ in scores.scored)
    reach = top - lowest
    if top > scores.floor:
        reach = min(reach, 3 * (top - scores.floor))
    if reach:
        by_epoch.set_ylim(*sorted([scores.sign * (top - 1.05 * reach), scores.sign * (top + 0.05 * reach)]))
    by_epoch.set(title=f"dev {shortened(scores.metric)}, by epoch", xlabel="epoch")
    for axes in (by_trial, by_epoch):
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))


@chart
def by_setting(figure: Figure, scores: TrialScores, space: Mapping[str, Dimension]) -> None:
    """Draw the scores against each setting that was searched."""
    columns = min(len(space), _PANELS_PER_ROW)
    rows = math.ceil(len(space) / _PANELS_PER_ROW)
    figure.set_size_inches(WIDTH * max(columns, 1.5) / _PANELS_PER_ROW, 2.3 * rows)
    for place, (key, dimension) in enumerate(space.items()):
        axes = figure.add_subplot(rows, columns, place + 1)
        values = {each.number: each.settings[key] for each in scores.trials}
        if isinstance(dimension, Range):
            places = _on_a_scale(axes, dimension, values)
        else:
            places = _in_groups(axes, dimension, values)
        scores.scatter(axes, places)
        axes.set(title=shortened(key, 40), ylabel="" if place % _PANELS_PER_ROW else f"dev {shortened(scores.metric)}")


def as_written(value: Any) -> str:
    """Write a setting's value as a config has it."""
    if value is None:
        return "unset"
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def _on_a_scale(axes: Axes, dimension: Range, values: Mapping[int, Any]) -> dict[int, float]:
    """Set up a numeric axis, and return each trial's position on it.

    A trial is left out if its value is no number, or is not positive on a log scale.
    """
    if dimension.log:
        axes.set_xscale("log")
        decades = np.log10(dimension.high / dimension.low)
        if decades >= 1:
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if decades < 2.5 else (1,), numticks=6))
        else:
            axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    numbers = {trial: value for trial, value in values.items() if isinstance(value, int | float)}
    return {trial: value for trial, value in numbers.items() if value > 0 or not dimension.log}


def _in_groups(axes: Axes, choices: Sequence[Any], values: Mapping[int, Any]) -> dict[int, float]:
    """Set up an axis of choices, and return each trial's position on it.

    `values` goes by the trial's number. If trial 0, which has the config's own value, is not among the `choices`, its
    value gets a place before them.
    """
    groups = list(choices)
    if values[0] not in choices:
        groups.insert(0, values[0])
    labels = [shortened(as_written(each), 20) for each in groups]
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if len(labels) * max(map(len, labels)) > 40 else {}
    axes.set_xticks(range(len(groups)), labels, **slant)
    axes.set_xlim(-0.5, len(groups) - 0.5)
    # Within its group, a later trial lies further right.
    return {trial: groups.index(value) + 0.4 * (trial / len(values) - 0.5) for trial, value in values.items()}
