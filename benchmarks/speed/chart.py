"""The page's chart: each contender's median, with the range of its runs."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from speed.outcomes import Field

_PANELS = {"rate": "Rows per second (more is better)", "seconds": "Whole command, seconds (less is better)"}


def draw(field: Field, path: Path) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    names = sorted(field.runs, key=lambda name: median(field.values(name, "rate")))
    colours = ["#1f6feb" if name.startswith("shardfit") else "#9aa4af" for name in names]
    for axes, (measure, title) in zip(figure.subplots(1, 2, sharey=True), _PANELS.items(), strict=True):
        runs = [field.values(name, measure) for name in names]
        ranges = [[median(each) - min(each) for each in runs], [max(each) - median(each) for each in runs]]
        bars = axes.barh(names, list(map(median, runs)), xerr=ranges, color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=4)
        axes.set_title(title, loc="left", fontsize=11)
        axes.margins(x=0.15)
        axes.locator_params(axis="x", nbins=5)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)
