"""The results of a backtest."""

from collections import Counter

from pydantic import Field

from shardfit.core.records import Record
from shardfit.learning.metrics.tallies import Metrics

PROMOTED = "promoted"
# The decision of a night on which a policy does not retrain.
IDLE = "idle"


class ReplayedNight(Record):
    """One night. `version`, `weights_sha256`, `reported` and `on_next_rows` describe the model in use after it.

    The challenger is the newest one, which is an earlier night's if this night trained none.
    """

    number: int
    until: str
    decision: str
    reason: str
    version: int | None
    weights_sha256: str | None
    challenger_weights_sha256: str | None
    reported: dict[str, Metrics]
    on_next_rows: dict[str, Metrics]
    challenger_on_next_rows: dict[str, Metrics]
    first_on_next_rows: dict[str, Metrics]
    # By task, why a model could not be scored on the next rows.
    unscored: dict[str, str] = Field(default_factory=dict)
    # What its retrain cost: the rows of all epochs of all its runs.
    trained_rows: int = 0


class ErrorSummary(Record):
    """One task's mean error on the next rows, over the `nights` on which all three models were scored.

    The error is `metric`, or 1 minus that if more is better.
    """

    metric: str
    nights: int
    served: float
    never_retraining: float
    every_challenger: float
    # The median of the reported error over the served one.
    reported_ratio: float | None


class PolicyResult(Record):
    """One combination of the values of --vary. Its `errors` are over the nights that the scored policies share.

    It has none if another policy had a model sooner. Its costs leave out the first night, on which every policy trains
    from scratch.
    """

    settings: dict[str, str]
    errors: dict[str, ErrorSummary]
    retrains: int
    trained_rows: int
    seconds: float
    nights: tuple[ReplayedNight, ...]
    folder: str
    report: str | None = None

    @property
    def title(self) -> str:
        """The policy's settings, as key=value pairs."""
        return ", ".join(f"{key}={value}" for key, value in self.settings.items())


class BacktestResult(Record):
    """What `backtest` returns, and what `--json` prints.

    Attributes:
        nights: Each night's decision, and the scores on the rows that came next.
        errors: By task, the mean error of the served model, of never retraining and of taking every challenger.
        folder: Where the backtest is stored.
        report: The path of the HTML report.
        policies: With `vary`, a result for each combination of settings. The other fields then describe the first.

    Example:
        >>> result = shardfit.backtest("income.yaml", nights=8)
        >>> result.errors["income"].served
    """

    nights: tuple[ReplayedNight, ...]
    errors: dict[str, ErrorSummary]
    folder: str
    report: str | None = None
    policies: tuple[PolicyResult, ...] = ()

    @property
    def decisions(self) -> dict[str, int]:
        """The number of nights by decision, the commonest first."""
        return dict(Counter(night.decision for night in self.nights).most_common())

    @property
    def longest_stall(self) -> int:
        """The most retrains in a row without a promotion."""
        longest = 0
        current = 0
        for night in self.nights:
            if night.decision == PROMOTED:
                current = 0
            elif night.decision != IDLE:
                current += 1
            longest = max(longest, current)
        return longest

    @property
    def headline(self) -> str:
        """A sentence that counts the decisions."""
        counts = ", ".join(f"{count} {decision}" for decision, count in self.decisions.items())
        return f"Nights: {counts}. The longest run without a promotion is {self.longest_stall}."
