"""What a user should hear about a model, though its scores look fine."""

from collections.abc import Iterator, Mapping

from shardfit.core.errors import listed
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.targets.base import Target
from shardfit.learning.targets.classes import ClassTarget
from shardfit.promotion.limits import MOST_SHOWN

_ALL_THE_SAME = "To replace it all the same, retrain once with --ignore-champion."


def unpredicted_labels(findings: Mapping[str, TaskEvaluation], targets: Mapping[str, Target]) -> Iterator[str]:
    """Name the labels that a model never predicts on the held-out rows."""
    for task, found in findings.items():
        if labels := [targets[task].labels[position] for position in found.never_predicted]:
            remark = f"On {task!r} the model never predicts {listed(labels, MOST_SHOWN)} on the held-out rows."
            if _has_two_classes(targets[task]):
                remark += f" Set tasks.{task}.threshold to f1, or lower it."
            yield remark


def _has_two_classes(target: Target) -> bool:
    return isinstance(target, ClassTarget) and len(target.labels) == 2


def missed_goals(findings: Mapping[str, TaskEvaluation]) -> Iterator[str]:
    """Name the thresholds that fall short of their goal."""
    return (f"On {task!r} {found.shortfall}." for task, found in findings.items() if found.shortfall)


def lacking_outputs(challenger: Mapping[str, Target], champion: Mapping[str, Target]) -> Iterator[str]:
    """Name the outputs and thresholds that the champion lacks, which a rejection would keep from the user."""
    for task, old in champion.items():
        new = challenger[task]
        if lacking := [name for name in new.value_columns[1:] if name not in old.value_columns]:
            yield f"The champion does not predict {listed(lacking)}. {_ALL_THE_SAME}"
        if new.threshold_setting != old.threshold_setting:
            yield f"On {task!r} the champion keeps another threshold. {_ALL_THE_SAME}"
