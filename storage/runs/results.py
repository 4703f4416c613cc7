"""What a finished run, a search or a retraining came to."""

from typing import Literal

from pydantic import Field, JsonValue

from shardfit.core.records import Record
from shardfit.learning.metrics.tallies import Metrics
from shardfit.storage.runs.row_changes import RowChanges


class TrainResult(Record):
    """What `train` returns, and what `--json` prints."""

    run: str
    model: str
    epochs: int
    best_epoch: int
    weights_sha256: str
    rows: dict[str, int]
    dropped_rows: dict[str, int]
    depends_on_timing: tuple[str, ...]
    rows_per_second: float
    metrics: dict[str, dict[str, Metrics]]
    report: str | None = None
    refit_run: str | None = None


TrialState = Literal["complete", "pruned", "diverged", "repeated"]


class Trial(Record):
    """`scores` has each epoch's dev score, of which higher is better. `score` and `dev` are the best epoch's.

    The first trial `is_config` as it stands, if the space includes that. Others must beat it by over its `margin`.
    """

    number: int
    settings: dict[str, JsonValue]
    state: TrialState
    run: str
    score: float | None
    dev: dict[str, Metrics]
    epochs: int
    scores: tuple[float, ...]
    depends_on_timing: tuple[str, ...]
    is_config: bool = False
    margin: float = 0.0


class TuneResult(TrainResult):
    """What `tune` returns. The fields of TrainResult describe the best trial, but `report` is the search's."""

    best: dict[str, JsonValue]
    best_trial: int
    trials: tuple[Trial, ...]
    config: str

    @property
    def verdict(self) -> str:
        first = self.trials[0]
        best = self.trials[self.best_trial]
        if not best.is_config:
            rest = ", and beats your config." if first.is_config else ". Your config lies outside the space."
            return f"Trial {best.number} is the best of {len(self.trials)}{rest}"
        if any(each.state == "complete" and max(each.scores) > max(best.scores) for each in self.trials):
            return "Your config stays, since no trial beat it by more than the standard error of its dev score."
        return f"Your config stays, since none of the {len(self.trials)} trials beat it."


class RetrainResult(Record):
    """What `retrain` returns. The fields that it shares with TrainResult describe the champion, if there is one."""

    decision: Literal["promoted", "rejected", "held", "skipped"]
    reason: str
    version: int | None = None
    challenger: TrainResult | None = None
    champion_on_new_rows: dict[str, dict[str, int | float]] | None = None
    row_changes: dict[str, RowChanges] | None = None
    champion_promised: dict[str, Metrics] | None = None
    run: str | None = None
    model: str | None = None
    epochs: int | None = None
    best_epoch: int | None = None
    weights_sha256: str | None = None
    rows: dict[str, int] = Field(default_factory=dict)
    dropped_rows: dict[str, int] = Field(default_factory=dict)
    depends_on_timing: tuple[str, ...] = ()
    rows_per_second: float | None = None
    metrics: dict[str, dict[str, Metrics]] = Field(default_factory=dict)
    report: str | None = None
    refit_run: str | None = None

    @property
    def headline(self) -> str:
        if self.decision == "promoted":
            return f"Promoted: version {self.version} is the champion"
        standing = f"version {self.version} stays the champion" if self.version else "there is no champion yet"
        if self.decision == "held":
            return f"Held: {standing}, and `shardfit approve` promotes the challenger"
        return f"{self.decision.capitalize()}: {standing}"
