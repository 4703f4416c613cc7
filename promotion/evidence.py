"""What the gate is told: how both models did on the same rows, and the circumstances of the night."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from statistics import NormalDist

import numpy as np

from shardfit.learning.metrics.differences import Difference
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.promotion.limits import CLEAR_EVIDENCE, CLEAR_LOSS, FEWEST_PROMOTIONS, REWRITTEN_SHARE
from shardfit.storage.runs.night_findings import Breakdown

ByTask = Mapping[str, TaskEvaluation]


class UnknownRows(Enum):
    """What the challenger made of the new rows, if some have labels or ids that the champion cannot take."""

    LEARNT = auto()
    UNLEARNT = auto()
    # It would predict their labels about as well if those were shuffled.
    RANDOM = auto()


@dataclass(frozen=True)
class Paired:
    """Both models on the same rows."""

    difference: Difference
    challenger: TaskEvaluation
    champion: TaskEvaluation

    @property
    def follows_the_labels(self) -> bool:
        """Whether the challenger's predictions clearly correlate with the labels."""
        return self.challenger.evidence >= CLEAR_EVIDENCE


@dataclass
class TaskEvidence:
    """What one task's rows say about the two models. A pair is None if it has too few rows."""

    # The share of the champion's rows that changed, repeat, or vanished other than by age, and what happened to them.
    rewritten: float
    history: str
    is_replaced: bool = False
    # Whether an edit to a module may have made its loss smaller, with no other metric to go by.
    may_hide_harm: bool = False
    # On rows that the champion held out, as they were then.
    old: Paired | None = None
    # The same rows with the new rows' dates. A model may have learnt a fault for those dates alone, and serves at them.
    old_at_new_dates: Paired | None = None
    # Further labels or ids cost something on the old ones. So this adds the rows that only the challenger can take,
    # if it has learnt them, with the champion counted as untrained.
    old_and_unknown: Paired | None = None
    unknown: UnknownRows = UnknownRows.LEARNT
    # What shows that a class label of the new rows stands for a missing one.
    placeholder: str | None = None
    # On new dev rows, before any refit, and on new reference rows, after it.
    new: Paired | None = None
    new_after_refit: Paired | None = None
    # The same two, as far as there are rows that came after a night that was held for drift.
    later: Sequence[Paired] = ()
    # The challenger without the inputs that the champion lacks, against itself with them.
    further_columns: Sequence[str] = ()
    without_them: Difference | None = None
    # The columns in which the champion takes words, and the challenger only numbers.
    recoded_columns: Sequence[str] = ()

    @property
    def on_new_rows(self) -> list[Paired]:
        """The comparisons on new rows that could be made: before the challenger's refit, and after it."""
        return [each for each in (self.new, self.new_after_refit) if each]

    @property
    def is_rewritten(self) -> bool:
        """Whether more of the champion's rows changed, repeat or vanished than ordinary corrections explain."""
        return self.rewritten >= REWRITTEN_SHARE


@dataclass
class Comparison:
    """All that the gate knows of the two models. `own` is the challenger on all its dev rows.

    `challenger` and `champion` are on the dev rows that neither has seen. The latter has only the tasks on which the
    two can be compared.
    """

    own: dict[str, TaskEvaluation]
    challenger: dict[str, TaskEvaluation]
    champion: dict[str, TaskEvaluation] = field(default_factory=dict)
    # Whether the scores on dev rows are those of a challenger that was then refitted on them.
    is_before_refit: bool = False
    # Whether a module's code or options may have changed its loss. A tie on old rows then shows nothing.
    may_have_other_losses: bool = False
    # The metric in which the challenger must then lead, in place of the loss.
    metric: str | None = None
    # The model that would serve, on its own reference rows.
    on_own_reference: dict[str, TaskEvaluation] = field(default_factory=dict)
    evidence: dict[str, TaskEvidence] = field(default_factory=dict)
    breakdowns: dict[str, Breakdown] = field(default_factory=dict)
    # A reason to reject the challenger whatever its scores.
    objection: str | None = None
    # Why a challenger that is not rejected must wait for approval: no score of its compares with the champion's.
    reason_to_hold: str | None = None
    # Sentences for the decision's reason: in any case, and after a rejection. The `notes` are for the terminal.
    remarks: list[str] = field(default_factory=list)
    remarks_on_a_rejection: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Circumstances:
    """What else the gate knows of a night. `allowed` has the challenger's dev scores less their optimism."""

    # What has a skill of 0.
    baseline: str
    allowed: ByTask
    has_same_data: bool = False
    has_same_settings: bool = True
    # Whether new labels or ids have made it another model, and no challenger has lost to the champion yet.
    has_grown: bool = False
    is_accepted: bool = False
    # Whether a file has stopped an earlier night.
    is_suspect: bool = False
    # Whether a sliding window has fewer rows than the champion had, since files are left out.
    is_short_of_rows: bool = False
    # Whether rows are still there that looked like drift, and were then refuted.
    has_refuted_rows: bool = False
    # By task: whether the champion's predictions fail on the new rows, how far it is behind the best of its line, and
    # the loss that was accepted on an earlier night.
    fails_on_new_rows: Collection[str] = ()
    losses: Mapping[str, float] = field(default_factory=dict)
    accepted_losses: Mapping[str, float] = field(default_factory=dict)
    # By task: how the error on old rows changed with each earlier promotion at which only the data was new.
    earlier_changes: Mapping[str, Sequence[float]] = field(default_factory=dict)
    # The tasks on whose new rows the champion does as well as it promised, unless too many challengers have lost to it.
    has_usual_new_rows: Collection[str] = ()

    def clear_loss(self, task: str) -> float:
        """The share by which an error must rise, for that to be more than the luck of training."""
        return max(CLEAR_LOSS, CLEAR_EVIDENCE * self.luck(task))

    def luck(self, task: str) -> float:
        """Estimate how much retraining moves a task's error by chance, as a share of that error.

        It is a robust standard deviation, from the median absolute deviation, of the changes on old rows at earlier
        promotions. With too few promotions it is 0.
        """
        changes = np.array(self.earlier_changes.get(task, ()))
        if len(changes) < FEWEST_PROMOTIONS:
            return 0.0
        # A night of real drift or of far more data must not widen it.
        return float(np.median(np.abs(changes - np.median(changes)))) / NormalDist().inv_cdf(0.75)
