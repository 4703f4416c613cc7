"""What each version promised, beside how it did on the rows that came after it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shardfit.learning.metrics.tallies import headline_of
from shardfit.reports.drawing import ACCENT, OTHER, WIDTH, chart, shortened
from shardfit.storage.registry.entries import Decision

_PANELS_PER_ROW = 3


@dataclass
class TrackRecord:
    """One task's metric, by version."""

    metric: str
    promised: dict[int, float] = field(default_factory=dict)
    found: dict[int, float] = field(default_factory=dict)


def track_records(decisions: Sequence[Decision]) -> dict[str, TrackRecord]:
    """A version's last night as the champion had the most new rows, so that one counts."""
    records: dict[str, TrackRecord] = {}
    for decision in decisions:
        for task, later in decision.champion_on_new_rows.items():
            record = records.setdefault(task, TrackRecord(headline_of(later.promised) or ""))
            if decision.against and record.metric in later.promised.keys() & later.metrics.keys():
                record.promised[decision.against] = later.promised[record.metric]
                record.found[decision.against] = later.metrics[record.metric]
    return records


@chart
def track_record_lines(figure: Figure, records: dict[str, TrackRecord]) -> None:
    columns, rows = min(len(records), _PANELS_PER_ROW), -(-len(records) // _PANELS_PER_ROW)
    figure.set_size_inches(WIDTH * max(columns, 1.6) / _PANELS_PER_ROW, 2.4 * rows)
    for place, (task, record) in enumerate(records.items()):
        axes = figure.add_subplot(rows, columns, place + 1)
        for values, colour, label in [(record.promised, OTHER, "promised"), (record.found, ACCENT, "on new rows")]:
            versions = sorted(values)
            axes.plot(
                versions, [values[each] for each in versions], color=colour, marker="o", markersize=4, label=label
            )
        axes.set(title=f"{shortened(task)}: {record.metric}" if len(records) > 1 else record.metric, xlabel="version")
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        axes.legend()
