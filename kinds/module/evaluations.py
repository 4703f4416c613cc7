"""A module's scores as the gate takes them: against untrained weights, and paired with the champion's."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from shardfit.configs.metric_names import SKILL, Directions, has_direction, is_lower_better
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.learning.metrics.differences import Difference
from shardfit.learning.metrics.evaluation import TaskEvaluation
from shardfit.learning.modules.constant_output import ConstantModel
from shardfit.learning.modules.items import ScoredBatch
from shardfit.learning.modules.scores import FEWEST_MEASUREMENTS, Scores
from shardfit.learning.modules.values import ValueTally
from shardfit.promotion.evidence import Paired
from shardfit.promotion.limits import FEWEST_COMPARED_ROWS, FOLDS, LEAST_LOSS_SCALE

# Of accuracy, recall and the like.
_PERFECT_SCORE = 1.0


def evaluation_of(tally: Scores, base: Scores) -> TaskEvaluation:
    """Evaluate a model's scores against `base`, those of untrained weights on the same items.

    The skill is the share of their loss that the model removes, and `evidence` is its lead over them in standard
    errors. A loss that is not finite is refused.
    """
    if not math.isfinite(tally.loss + base.loss):
        raise InputError("The loss on the dev items is not finite, or they have no target. Check the dev files.")
    metrics = tally.metrics() | {SKILL: _skill(tally.loss, base)}
    return TaskEvaluation(rows=tally.rows, metrics=metrics, evidence=tally.lead_over(base))


def stored_evaluation(stored: Scores, base: Scores) -> TaskEvaluation:
    """Make an evaluation of a champion's stored scores, with their skill against `base`, the untrained weights.

    Its `evidence` of having learnt is 0, since that is not measured from stored scores.
    """
    metrics = stored.metrics() | {SKILL: _skill(stored.loss, base)}
    return TaskEvaluation(rows=base.rows, metrics=metrics, evidence=0.0)


def _skill(loss: float, base: Scores) -> float:
    """Compute the share of the untrained weights' loss that a model removes."""
    return (base.loss - loss) / (abs(base.loss) or 1)


def other_metrics(names: Iterable[str], config: Config) -> list[str]:
    """Pick the metrics beside the loss of which it is known which way is better, in order of name."""
    others = sorted(set(names) - {"loss", SKILL})
    return [name for name in others if has_direction(name, config.training.directions)]


def least_scale(base: Scores, constant: ConstantModel) -> float:
    """Give the least loss of which a change is measured as a share, since near zero any noise is a large one.

    It is a small share of the loss of a model that ignores the inputs: untrained weights (`base`), or a `constant`.
    Where the targets are far from zero, the untrained loss alone would make any change look small.
    """
    share = LEAST_LOSS_SCALE**2 if constant.has_squared_loss else LEAST_LOSS_SCALE
    return share * min(abs(base.loss), abs(constant.metrics.get("loss", math.inf)))


def compare_losses(base: Scores, ours: Scores, theirs: Scores, constant: ConstantModel) -> Paired | None:
    """Compare the challenger's losses (`ours`) with the champion's, or return None if there are too few.

    `base` has those of untrained weights. Squared errors have too heavy a tail, so their roots are compared: a few
    wrong labels would outweigh what the other items show.
    """
    least = least_scale(base, constant)
    if constant.has_squared_loss and ours.is_by_target and theirs.is_by_target:
        difference = _difference(_roots_of(ours), _roots_of(theirs), math.sqrt(least))
    else:
        difference = _difference(ours, theirs, least)
    if difference is None:
        return None
    return Paired(difference, evaluation_of(ours, base), evaluation_of(theirs, base))


def differences_in_metrics(
    base: Scores, ours: Scores, theirs: Scores, constant: ConstantModel, directions: Directions
) -> Iterator[Difference]:
    """Compare the challenger (`ours`) with the champion in each metric but the loss that their steps both return.

    `base` has the scores of untrained weights. A metric is left out if nothing says which way is better, or if higher
    is better and it is no share, since it then has no perfect score to measure an error from.
    """
    every = (base, ours, theirs)
    for name in sorted(ours.measurements.keys() - {"loss"}):
        if not (has_direction(name, directions) and all(each.measurements.get(name) for each in every)):
            continue
        is_an_error = is_lower_better(name, directions)
        if not is_an_error and any(each.metrics()[name] > _PERFECT_SCORE for each in every):
            continue
        untrained, own, others = (_with_errors_as_losses(each, name, is_an_error=is_an_error) for each in every)
        errors = {}
        if name in constant.metrics:
            errors["loss"] = constant.metrics[name] if is_an_error else _PERFECT_SCORE - constant.metrics[name]
        difference = _difference(own, others, least_scale(untrained, ConstantModel(errors)))
        if difference and math.isfinite(difference.change):
            yield difference


def _with_errors_as_losses(scores: Scores, metric: str, *, is_an_error: bool) -> Scores:
    """Return scores whose loss is this metric, or what it lacks of a perfect score unless it `is_an_error` itself."""
    batches = []
    for batch in scores.batches:
        errors = {"loss": batch[metric] if is_an_error else _PERFECT_SCORE - batch[metric]}
        batches.append(ScoredBatch(errors, ValueTally.of(errors), {}))
    return replace(Scores.gathered(batches), measurements={"loss": scores.measurements[metric]})


def _roots_of(scores: Scores) -> Scores:
    """Turn each target's squared error into an absolute one. A loss below zero, as a likelihood has, keeps its sign."""
    roots = ({"loss": batch["loss"].sign() * batch["loss"].abs().sqrt()} for batch in scores.batches)
    return Scores.gathered(ScoredBatch(each, ValueTally.of(each), {}) for each in roots)


def _difference(ours: Scores, theirs: Scores, least: float) -> Difference | None:
    """Measure by how much the challenger's loss (`ours`) is above the champion's. Return None if they are too few.

    The change is a share of the champion's loss, or of `least` if that is larger.
    """
    count = min(FOLDS, ours.independent_losses, theirs.independent_losses)
    if min(ours.rows, theirs.rows) < FEWEST_COMPARED_ROWS or count < FEWEST_MEASUREMENTS:
        return None
    own = ours.folds(count)
    # The champion may count other targets, as when it leaves out a label that it does not know.
    others = []
    for (total, their_weight), (_, weight) in zip(theirs.folds(count), own, strict=True):
        others.append((total * weight / their_weight, weight))
    return Difference.of(ours.rows, own, others, least)
