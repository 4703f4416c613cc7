"""How training went: the learning curves, and when each worker was busy."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shardfit.learning.metrics.tallies import headline_of
from shardfit.reports.drawing import ACCENT, OTHER, OWN, WIDTH, chart, shortened
from shardfit.storage.runs.run_log import EpochEnd, RoundEnd, Stint

_PANELS_PER_ROW = 3
_MOST_SHAPES = 2_000
_LEAST_PAUSE_SECONDS = 30
_LEAST_PAUSE_IN_SHARDS = 10


@chart
def learning_curves(figure: Figure, rounds: Sequence[RoundEnd], epochs: Sequence[EpochEnd], saved: int) -> None:
    """Draw the training loss and the dev scores by epoch, and mark the `saved` epoch."""
    curves = list(_dev_curves(epochs))
    columns = min(len(curves) + 1, _PANELS_PER_ROW)
    rows = len(curves) // _PANELS_PER_ROW + 1
    figure.set_size_inches(WIDTH * max(columns, 2) / _PANELS_PER_ROW, 2.4 * rows)
    first, *others = (figure.add_subplot(rows, columns, place + 1) for place in range(len(curves) + 1))
    if len(rounds) > len(epochs):
        places = [each.epoch - 1 + each.span[1] for each in rounds]
        first.plot(places, [each.loss for each in rounds], color=OTHER, linewidth=0.8, label="by round")
    _plot_by_epoch(first, "training loss", {end.epoch: end.loss for end in epochs}, saved)
    first.legend(frameon=True, edgecolor="none", framealpha=0.9)
    for axes, (title, values) in zip(others, curves, strict=True):
        _plot_by_epoch(axes, title, values, saved)


def _dev_curves(epochs: Sequence[EpochEnd]) -> Iterator[tuple[str, dict[int, float]]]:
    """Yield the title and the values by epoch of each task's dev loss and main metric."""
    tasks = epochs[-1].dev
    for task, metrics in tasks.items():
        drawn = [name for name in metrics if name in ("loss", headline_of(metrics))]
        for name in drawn:
            title = f"{shortened(task)}: dev {name}" if len(tasks) > 1 else f"dev {name}"
            yield title, {end.epoch: end.dev[task][name] for end in epochs if name in end.dev.get(task, {})}


def _plot_by_epoch(axes: Axes, title: str, values: dict[int, float], saved: int) -> None:
    """Draw one value by epoch, with a dashed line at the `saved` epoch."""
    axes.plot(list(values), list(values.values()), color=OWN, marker="o", markersize=3, label="by epoch")
    axes.axvline(saved, color=ACCENT, linestyle="--", linewidth=1, label="saved")
    axes.set(title=title, xlabel="epoch")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


@chart
def timeline(figure: Figure, rounds: Sequence[RoundEnd]) -> None:
    """Draw a lane for each worker, with a bar for each shard that it trained."""
    stints = sorted(((stint, each.epoch) for each in rounds for stint in each.stints), key=lambda pair: pair[0].began)
    starts, pauses = _without_pauses([stint for stint, _ in stints])
    lanes: dict[str, list[tuple[float, float, int]]] = defaultdict(list)
    for start, (stint, epoch) in zip(starts, stints, strict=True):
        lanes[stint.worker].append((start, stint.seconds, epoch))
    figure.set_size_inches(WIDTH, 0.8 + min(0.32 * len(lanes), 8))
    axes = figure.add_subplot()
    for lane, bars in enumerate(lanes.values()):
        axes.broken_barh(
            [(start, seconds) for start, seconds, _ in bars],
            (lane - 0.35, 0.7),
            facecolors=[OWN if epoch % 2 else "#7fb0e0" for _, _, epoch in bars],
            rasterized=len(stints) > _MOST_SHAPES,
        )
    for pause in pauses:
        axes.axvline(pause, color=ACCENT, linestyle=":")
    axes.set_yticks(range(len(lanes)), [shortened(worker, 30) for worker in lanes])
    axes.set(xlabel="seconds", xlim=(0, None), ylim=(len(lanes) - 0.5, -0.5))


def _without_pauses(stints: Sequence[Stint]) -> tuple[list[float], list[float]]:
    """Cut the long pauses, as before a resume, out of a timeline of `stints`, each a worker's time on one shard.

    Return when each stint then starts, and where the cuts are, in seconds.
    """
    longest_gap = max(_LEAST_PAUSE_SECONDS, _LEAST_PAUSE_IN_SHARDS * median(stint.seconds for stint in stints))
    origin = stints[0].began
    busy_until = origin
    starts = []
    pauses = []
    for stint in stints:
        if stint.began - busy_until > longest_gap:
            pauses.append(busy_until - origin)
            origin += stint.began - busy_until
        starts.append(stint.began - origin)
        busy_until = max(busy_until, stint.began + stint.seconds)
    return starts, pauses
