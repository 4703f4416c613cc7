"""Optuna's suggestions and pruning, as pure functions of the seed, a trial's number and the trials before it.

Each answer comes from a new study in memory. One that lived on would hold the order in which trials happened to end.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate, count, product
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
from shardfit.flows.tuning.trials import IsHopeless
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
    def __init__(self, space: Space, config: Config) -> None:
        self._dimensions = space.dimensions
        self._config = config
        self._distributions = {key: _distribution(space, key) for key in space.dimensions}
        self._grid = _grid(space)

    def suggestions(self, number: int, ended: Sequence[Trial], pending: Sequence[Values]) -> Iterator[dict[str, Any]]:
        """For one trial. TPE may keep offering values that were tried, so later ones are random."""
        for attempt in range(_GUIDED_ATTEMPTS if self._grid else _MOST_ATTEMPTS):
            seed = derive_seed(self._config.seed, "trial", number, attempt) % 2**32
            guided = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
            if attempt < _GUIDED_ATTEMPTS:
                study = _study(guided, self._history(ended, pending))
            else:
                study = _study(optuna.samplers.RandomSampler(seed), [])
            yield {key: self._value(key, each) for key, each in study.ask(self._distributions).params.items()}
        # Random draws would often miss the last cells of a grid.
        tried = [*(each.settings for each in ended), *pending]
        cells = Random(derive_seed(self._config.seed, "trial", number)).sample(self._grid, len(self._grid))
        yield from (cell for cell in cells if cell not in tried)

    def pruner(self, ended: Sequence[Trial]) -> IsHopeless:
        """From a trial's scores so far, whether it should stop."""
        training = self._config.training
        curves = [each.scores for each in ended if each.state == "complete"]
        if not self._config.tune.prune:
            return lambda scores: False
        warmup = min(training.patience, max(training.max_epochs // 4, 2))
        pruner = optuna.pruners.PercentilePruner(_KEPT_PERCENT, _FEWEST_TO_COMPARE, n_warmup_steps=warmup)
        # A trial that ended early keeps its best score, or only the slow ones would be left to compare with.
        epochs = max(map(len, curves), default=0)
        bests = (accumulate((*curve, *curve[-1:] * (epochs - len(curve))), max) for curve in curves)
        steps = [dict(enumerate(best, 1)) for best in bests]
        study = _study(None, [create_trial(value=each[epochs], intermediate_values=each) for each in steps])

        @cache
        def is_hopeless(scores: tuple[float, ...]) -> bool:
            trial = create_trial(state=TrialState.RUNNING, intermediate_values=dict(enumerate(scores, 1)))
            return pruner.prune(study, trial)

        return is_hopeless

    def _history(self, ended: Sequence[Trial], pending: Sequence[Values]) -> Iterator[FrozenTrial]:
        """Optuna ranks a pruned trial below all complete ones, and last of all if it has no score."""
        outcomes: dict[str, Callable[[Trial], dict[str, Any]]] = {
            "complete": lambda trial: {"value": trial.score},
            "pruned": lambda trial: {"state": TrialState.PRUNED, "intermediate_values": {trial.epochs: trial.score}},
            "diverged": lambda trial: {"state": TrialState.PRUNED},
        }
        known = [(each.settings, outcomes[each.state](each)) for each in ended if each.state in outcomes]
        for values, outcome in (*known, *((each, {"state": TrialState.RUNNING}) for each in pending)):
            params = {key: self._param(key, values.get(key)) for key in self._dimensions}
            # The config's own values may lie outside the space.
            if None not in params.values():
                yield create_trial(params=params, distributions=self._distributions, **outcome)

    def _value(self, key: str, param: Any) -> Any:
        dimension = self._dimensions[key]
        if not isinstance(dimension, Range):
            return dimension[param]
        if isinstance(param, int):
            return param
        # Few digits read well in a config. A narrow range needs more, to keep its values apart.
        width = (dimension.high - dimension.low) / max(abs(dimension.low), abs(dimension.high))
        digits = next(each for each in count(_DIGITS) if 10 ** (2 - each) <= width)
        return float(min(max(float(f"{param:.{digits}g}"), dimension.low), dimension.high))

    def _param(self, key: str, value: Any) -> float | None:
        dimension = self._dimensions[key]
        if isinstance(dimension, Range):
            is_number = type(value) is int or (type(value) is float and self._is_continuous(key))
            return value if is_number and dimension.low <= value <= dimension.high else None
        return dimension.index(value) if value in dimension else None

    def _is_continuous(self, key: str) -> bool:
        return isinstance(self._distributions[key], FloatDistribution)


def _grid(space: Space) -> list[dict[str, Any]]:
    """All choices of values, or none if they are too many."""
    axes: list[Sequence[Any]] = []
    for key, each in space.dimensions.items():
        if isinstance(each, Range) and not space.counts(key):
            return []
        axes.append(range(int(each.low), int(each.high) + 1) if isinstance(each, Range) else each)
    cells = product(*axes) if prod(map(len, axes)) <= _LARGEST_GRID else ()
    return [dict(zip(space.dimensions, cell, strict=True)) for cell in cells]


def _distribution(space: Space, key: str) -> BaseDistribution:
    dimension = space.dimensions[key]
    if not isinstance(dimension, Range):
        # Optuna takes no lists or mappings as choices, so it chooses a position.
        return CategoricalDistribution(range(len(dimension)))
    if space.counts(key):
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _study(sampler: optuna.samplers.BaseSampler | None, trials: Iterable[FrozenTrial]) -> optuna.Study:
    # Optuna would log each new study.
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
    study.add_trials(trials)
    return study
