"""What each champion scored on its dev rows, beside how it did on the rows that came after it, night by night."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shardfit.configs.schema import Config
from shardfit.promotion.limits import CLEAR_ERRORS
from shardfit.reports.drawing import ACCENT, OTHER, WIDTH, chart, shortened
from shardfit.reports.state import Night, champion_dev_scores, gate_metric
from shardfit.storage.registry.entries import Decision
from shardfit.storage.registry.registry import Registry

_PANELS_PER_ROW = 2


@dataclass
class TrackRecord:
    """One metric of a task, by night. Within `reach` of the dev score, a difference may be chance."""

    title: str
    nights: list[int] = field(default_factory=list)
    on_dev: list[float] = field(default_factory=list)
    on_new_rows: list[float] = field(default_factory=list)
    reach: list[float] = field(default_factory=list)


def track_records(config: Config, registry: Registry, nights: Sequence[Night]) -> list[TrackRecord]:
    """Collect, night by night, the champion's scores on its dev rows and on the rows that came after it.

    Each task gets a record for the gate's metric, and one for its loss or RMSE.
    """
    scored = [(number, each) for number, each in enumerate(nights, start=1) if isinstance(each, Decision)]
    newest = {task: found.metrics for _, each in scored for task, found in each.champion_on_new_rows.items()}
    records = []
    for task, measured in newest.items():
        error_metric = "rmse" if "rmse" in measured else "loss"
        for metric in dict.fromkeys([gate_metric(config, task, measured), error_metric]):
            record = TrackRecord(f"{shortened(task)}: {metric}" if len(newest) > 1 else metric)
            for number, decision in scored:
                later = decision.champion_on_new_rows.get(task)
                if later is None:
                    continue
                on_dev = champion_dev_scores(registry, decision, task)
                if metric in later.metrics and metric in on_dev:
                    record.nights.append(number)
                    record.on_dev.append(on_dev[metric])
                    record.on_new_rows.append(later.metrics[metric])
                    record.reach.append(CLEAR_ERRORS * later.errors.get(metric, 0.0))
            if record.nights:
                records.append(record)
    return records


@chart
def track_record_lines(figure: Figure, records: Sequence[TrackRecord]) -> None:
    """Draw a panel for each metric, with the champion's score by night on its dev rows and on later rows."""
    rows = math.ceil(len(records) / _PANELS_PER_ROW)
    figure.set_size_inches(WIDTH, 0.3 + 2.2 * rows)
    for place, record in enumerate(records):
        axes = figure.add_subplot(rows, _PANELS_PER_ROW, place + 1)
        style: dict[str, Any] = {"marker": "o", "markersize": 4}
        axes.errorbar(
            record.nights, record.on_dev, record.reach, color=OTHER, label="the champion on its dev rows", **style
        )
        axes.errorbar(record.nights, record.on_new_rows, color=ACCENT, label="on the rows that came after it", **style)
        axes.set(title=record.title, xlabel="night")
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper left", ncols=2)
