"""What a night found out beside its decision. It lies in the run's folder, so that the registry's log stays small."""

from pydantic import Field, TypeAdapter

from shardfit.core.records import Record
from shardfit.learning.metrics.differences import Difference
from shardfit.learning.metrics.tallies import Metrics
from shardfit.learning.profiles.profiles import Profile
from shardfit.storage.fs.json_records import pack_record, read_record
from shardfit.storage.runs.run_history import RunHistory

_NAME = "night.json"


class SegmentScores(Record):
    """Both models' metrics on the held-out rows that have one value in a column. Few rows give no `difference`."""

    column: str
    value: str
    rows: int
    challenger: Metrics
    champion: Metrics = Field(default_factory=dict)
    difference: Difference | None = None


class Breakdown(Record):
    """One task's scores by segment, and by metric the 95% interval of the challenger's less the champion's."""

    intervals: dict[str, tuple[float, float]] = Field(default_factory=dict)
    segments: tuple[SegmentScores, ...] = ()


class NightFindings(Record):
    """Each task's breakdown, and the profile of its `new_rows`, which the champion did not have."""

    breakdowns: dict[str, Breakdown] = Field(default_factory=dict)
    new_rows: dict[str, Profile] = Field(default_factory=dict)


def write_night_findings(run: RunHistory, findings: NightFindings) -> None:
    """Store what a retrain found beside its decision in the run's folder, for the report."""
    run.champion_folder.write(_NAME, pack_record(findings))


def read_night_findings(run: RunHistory) -> NightFindings:
    """Read a run's findings, which are empty if it has none."""
    if not run.champion_folder.exists(_NAME):
        return NightFindings()
    return read_record(run.champion_folder, _NAME, TypeAdapter(NightFindings))
