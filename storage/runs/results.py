"""The results of `train`, `tune` and `retrain`."""

from typing import Literal

from pydantic import Field, JsonValue

from shardfit.core.records import Record
from shardfit.learning.metrics.tallies import Metrics
from shardfit.storage.runs.row_changes import RowChanges


class TrainResult(Record):
    """What `train` returns, and what `--json` prints.

    Attributes:
        run: The run's name in the store.
        model: The model folder, which `shardfit.load` opens.
        epochs: How many epochs were trained.
        best_epoch: The epoch that was saved.
        weights_sha256: The hash of the weights, which is the same whenever the run is repeated.
        rows: By task, the rows that were trained on.
        dropped_rows: By task, the rows of stragglers that were left out.
        depends_on_timing: The settings, if any, that keep the run from repeating.
        rows_per_second: The speed of the median epoch.
        metrics: By task, the `dev` and `test` metrics.
        report: The path of the HTML report.
        refit_run: The run that trained again on the dev rows too, if one did.

    Example:
        >>> result = shardfit.train("income.yaml")
        >>> result.metrics["income"]["dev"]["accuracy"]
    """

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
    """One trial of a search. `scores` has each epoch's dev score, where higher is better.

    `score` and `dev` are the best epoch's. The first trial `is_config` if it has the config's own settings, and other
    trials must then beat it by more than its `margin`.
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
    """What `tune` returns. The fields of TrainResult describe the best trial, but `report` is the search's.

    Attributes:
        best: The best trial's settings.
        best_trial: Its number.
        trials: Every trial, in order.
        config: The path of a config with the best settings.

    Example:
        >>> result = shardfit.tune("income.yaml")
        >>> shardfit.train(result.config)
    """

    best: dict[str, JsonValue]
    best_trial: int
    trials: tuple[Trial, ...]
    config: str

    @property
    def verdict(self) -> str:
        """A sentence that says which trial won."""
        first = self.trials[0]
        best = self.trials[self.best_trial]
        if not best.is_config:
            rest = ", and beats your config." if first.is_config else ". Your config lies outside the space."
            return f"Trial {best.number} is the best of {len(self.trials)}{rest}"
        if any(each.state == "complete" and max(each.scores) > max(best.scores) for each in self.trials):
            return "Your config stays, since no trial beat it by more than the standard error of its dev score."
        return f"Your config stays, since none of the {len(self.trials)} trials beat it."


class RetrainResult(Record):
    """What `retrain` returns. The fields that it shares with TrainResult describe the champion, if there is one.

    Attributes:
        decision: Whether the new model was promoted, rejected or held, or the night was skipped.
        reason: Why, in words.
        version: The champion's version after the decision.
        challenger: The result of training the new model.
        champion_on_new_rows: By task, the earlier champion's metrics on the rows that came after it.
        champion_promised: By task, the dev metrics that it was promoted with.
        row_changes: By task, how the rows differ from that champion's.

    Example:
        >>> result = shardfit.retrain("income.yaml")
        >>> result.decision, result.version
        ('promoted', 1)
    """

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
        """A line that gives the decision and names the champion."""
        if self.decision == "promoted":
            return f"Promoted: version {self.version} is the champion"
        standing = f"version {self.version} stays the champion" if self.version else "there is no champion yet"
        if self.decision == "held":
            return f"Held: {standing}, and `shardfit approve` promotes the challenger"
        return f"{self.decision.capitalize()}: {standing}"
