"""Optuna's suggestions and pruning, as pure functions of the seed, a trial's number and the trials before it.

Each answer comes from a new study in memory. One that lived on would hold the order in which trials happened to end.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import count, product
from math import prod
from random import Random
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from shardfit.configs.schema import Config
from shardfit.configs.tuning import Range
from shardfit.core.seeds import derive_seed
from shardfit.flows.tuning.space import Space, Values
from shardfit.flows.tuning.trials import ShouldPrune
from shardfit.storage.runs.results import Trial

_RANDOM_TRIALS = 6
_GUIDED_ATTEMPTS = 3
_MOST_ATTEMPTS = 30
# A larger one is never near its end, with 1,000 trials at most.
_LARGEST_GRID = 4_000
_DIGITS = 3
# Optuna's usual median would also stop the slow starters, such as those with more dropout.
_KEPT_PERCENT = 75.0
_FEWEST_TO_COMPARE = 3


class Advisor:
    """Suggests a trial's values, and decides when a trial is pruned."""

    def __init__(self, space: Space, config: Config) -> None:
        self._dimensions = space.dimensions
        self._config = config
        self._distributions = {key: _distribution(space, key) for key in space.dimensions}
        self._grid = _grid(space)

    def suggestions(self, number: int, ended: Sequence[Trial], pending: Sequence[Values]) -> Iterator[dict[str, Any]]:
        """Yield values for one trial, until the caller finds some that were not tried yet.

        TPE may keep offering values that were tried, so later suggestions are random: new draws, or the untried cells
        of the grid if all combinations can be listed. `pending` has the values of the other trials that start with this
        one.
        """
        attempts = _GUIDED_ATTEMPTS if self._grid else _MOST_ATTEMPTS
        for attempt in range(attempts):
            seed = derive_seed(self._config.seed, "trial", number, attempt) % 2**32
            if attempt < _GUIDED_ATTEMPTS:
                guided = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
                study = _study(guided, self._history(ended, pending))
            else:
                study = _study(optuna.samplers.RandomSampler(seed), [])
            yield {key: self._from_optuna(key, each) for key, each in study.ask(self._distributions).params.items()}
        # Random draws would often miss the last cells of a grid.
        tried = [*(each.settings for each in ended), *pending]
        cells = Random(derive_seed(self._config.seed, "trial", number)).sample(self._grid, len(self._grid))
        yield from (cell for cell in cells if cell not in tried)

    def pruner(self, ended: Sequence[Trial]) -> ShouldPrune:
        """Return a function that tells from a trial's scores so far whether it should stop.

        It should if its best score is below a percentile of the completed trials' best scores at the same epoch.
        """
        if not self._config.tune.prune:
            return lambda scores: False
        training = self._config.training
        # No trial is pruned in the first quarter of its epochs, or within its patience if that is shorter.
        warmup = min(training.patience, max(training.max_epochs // 4, 2))
        pruner = optuna.pruners.PercentilePruner(_KEPT_PERCENT, _FEWEST_TO_COMPARE, n_warmup_steps=warmup)
        curves = [each.scores for each in ended if each.state == "complete"]
        epochs = max(map(len, curves), default=0)
        steps = [_best_by_epoch(curve, epochs) for curve in curves]
        study = _study(None, [create_trial(value=each[epochs], intermediate_values=each) for each in steps])

        @cache
        def should_prune(scores: tuple[float, ...]) -> bool:
            """Ask Optuna whether a trial with these dev scores, one for each epoch so far, should stop."""
            trial = create_trial(state=TrialState.RUNNING, intermediate_values=dict(enumerate(scores, 1)))
            return pruner.prune(study, trial)

        return should_prune

    def _history(self, ended: Sequence[Trial], pending: Sequence[Values]) -> Iterator[FrozenTrial]:
        """Yield the ended and the pending trials as Optuna's."""
        known: list[tuple[Values, dict[str, Any]]] = []
        known += [(each.settings, _optuna_outcome(each)) for each in ended if each.state != "repeated"]
        known += [(values, {"state": TrialState.RUNNING}) for values in pending]
        for values, outcome in known:
            params = {key: self._to_optuna(key, values.get(key)) for key in self._dimensions}
            # The config's own values may lie outside the space.
            if None not in params.values():
                yield create_trial(params=params, distributions=self._distributions, **outcome)

    def _from_optuna(self, key: str, param: Any) -> Any:
        """Turn what Optuna suggests for a key into the setting's value."""
        dimension = self._dimensions[key]
        if not isinstance(dimension, Range):
            return dimension[param]
        if isinstance(param, int):
            return param
        # Few digits read well in a config. A narrow range needs more, to keep its values apart.
        width = (dimension.high - dimension.low) / max(abs(dimension.low), abs(dimension.high))
        digits = next(each for each in count(_DIGITS) if 10 ** (2 - each) <= width)
        rounded = float(f"{param:.{digits}g}")
        return float(min(max(rounded, dimension.low), dimension.high))

    def _to_optuna(self, key: str, value: Any) -> float | None:
        """Turn a setting's value into Optuna's parameter, or None if it lies outside the space."""
        dimension = self._dimensions[key]
        if isinstance(dimension, Range):
            is_number = type(value) is int or (type(value) is float and self._is_continuous(key))
            return value if is_number and dimension.low <= value <= dimension.high else None
        return dimension.index(value) if value in dimension else None

    def _is_continuous(self, key: str) -> bool:
        """Tell whether a key is searched over a range of floats, and not of whole numbers or choices."""
        return isinstance(self._distributions[key], FloatDistribution)


def _best_by_epoch(scores: Sequence[float], epochs: int) -> dict[int, float]:
    """Map each epoch up to `epochs` to the best score so far.

    A trial that ended early keeps its best score, or only the slow ones would be left to compare with.
    """
    return {epoch: max(scores[:epoch]) for epoch in range(1, epochs + 1)}


def _optuna_outcome(trial: Trial) -> dict[str, Any]:
    """Describe how a trial ended, as arguments of `create_trial`.

    Optuna ranks a pruned trial below all complete ones, and last of all if it has no score.
    """
    if trial.state == "complete":
        return {"value": trial.score}
    if trial.state == "pruned":
        return {"state": TrialState.PRUNED, "intermediate_values": {trial.epochs: trial.score}}
    return {"state": TrialState.PRUNED}


def _grid(space: Space) -> list[dict[str, Any]]:
    """List all combinations of values, or none if a range is continuous or they are too many."""
    axes: list[Sequence[Any]] = []
    for key, dimension in space.dimensions.items():
        if not isinstance(dimension, Range):
            axes.append(dimension)
        elif space.is_whole(key):
            axes.append(range(int(dimension.low), int(dimension.high) + 1))
        else:
            return []
    if prod(map(len, axes)) > _LARGEST_GRID:
        return []
    return [dict(zip(space.dimensions, cell, strict=True)) for cell in product(*axes)]


def _distribution(space: Space, key: str) -> BaseDistribution:
    """Describe one key's values as an Optuna distribution."""
    dimension = space.dimensions[key]
    if not isinstance(dimension, Range):
        # Optuna takes no lists or mappings as choices, so it chooses a position.
        return CategoricalDistribution(range(len(dimension)))
    if space.is_whole(key):
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _study(sampler: optuna.samplers.BaseSampler | None, trials: Iterable[FrozenTrial]) -> optuna.Study:
    """Make a study in memory that holds these trials."""
    # Optuna would log each new study.
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
    study.add_trials(trials)
    return study
