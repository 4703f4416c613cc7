"""The trials of a search, in waves of a fixed size. A trial is chosen and pruned by earlier waves alone."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from prefect import Task
from prefect.cache_policies import NO_CACHE

from shardfit.configs.schema import Config
from shardfit.flows.runtime.progress import TrialDone, announce, in_trial
from shardfit.flows.tuning.advisor import Advisor
from shardfit.flows.tuning.candidates import Candidates
from shardfit.flows.tuning.sharing import side_by_side
from shardfit.flows.tuning.space import Values
from shardfit.flows.tuning.trials import (
    ShouldPrune,
    best_of,
    changes_of,
    discard_losers,
    scores_of,
    standard_error,
    train_trial,
)
from shardfit.storage.fs.json_records import digest
from shardfit.storage.runs.results import Trial
from shardfit.storage.runs.search import Search
from shardfit.tasks.engines import Engine


class Waves:
    """Plans, trains and commits the trials of a search, tune.concurrency at a time."""

    def __init__(self, config: Config, candidates: Candidates, search: Search) -> None:
        self._config = config
        self._candidates = candidates
        self._search = search
        self._advisor = Advisor(candidates.space, config)
        # For the hash of each config that has been tried, the number of its first trial.
        self._first_trials: dict[str, int] = {}

    def run(self, engine: Engine, on_wave: Callable[[float], None]) -> list[Trial]:
        """Run all waves, and return all trials. The caller holds the search's lease.

        A wave is `tune.concurrency` trials, which are chosen from the results of the waves before it. After each, the
        losers' checkpoints are deleted, and `on_wave` is called with the share of the search that is done.
        """
        tune = self._config.tune
        ended = list[Trial]()
        for first in range(0, tune.trials, tune.concurrency):
            numbers = range(first, min(first + tune.concurrency, tune.trials))
            self._run_wave(engine, self._plan(numbers, ended), self._advisor.pruner(ended))
            ended += [self._search.trials[number] for number in numbers]
            # After a kill, the best so far may lie in a later wave.
            discard_losers(self._search.home, ended, best_of(self._committed_trials()), self._config.compute)
            on_wave(numbers.stop / tune.trials)
        return ended

    def _plan(self, numbers: range, ended: Sequence[Trial]) -> dict[int, Values]:
        """Choose the values for those of the trials with these `numbers` that the search's log does not have yet.

        Each takes the first suggestion that gives an untried config, or else the last suggestion. Trial 0 is the config
        itself if the space includes it, and so has no values.
        """
        wave = dict[int, Values]()
        known = self._search.trials
        for number in numbers:
            if number in known:
                wave[number] = changes_of(known[number])
            elif number == 0 and self._candidates.space.includes_config:
                wave[number] = {}
            else:
                for values in self._advisor.suggestions(number, ended, [*wave.values()]):
                    wave[number] = values
                    if self._config_hash(values) not in self._first_trials:
                        break
            self._first_trials.setdefault(self._config_hash(wave[number]), number)
        return {number: values for number, values in wave.items() if number not in known}

    def _run_wave(self, engine: Engine, wave: dict[int, Values], should_prune: ShouldPrune) -> None:
        """Train and commit a wave: trials that run side by side, given as their values by their numbers.

        A trial that repeats an earlier one's config takes over that one's outcome.
        """
        firsts = {number: self._first_trials[self._config_hash(values)] for number, values in wave.items()}
        # Trials that differ only in when they stop share a run, and so take turns.
        queues = defaultdict(list)
        repeats = []
        for number, values in wave.items():
            if firsts[number] == number:
                queues[self._config_hash(values, "max_epochs", "patience")].append(number)
            else:
                repeats.append(number)

        def in_turn(numbers: list[int], engine: Engine) -> None:
            """Train and commit these trials one after another."""
            for number in numbers:
                self._commit(self._as_task(engine, number, wave[number], should_prune))

        if queues:
            side_by_side(engine, [partial(in_turn, numbers) for numbers in queues.values()])
        for number in repeats:
            again = {"number": number, "settings": wave[number], "state": "repeated", "is_config": False, "margin": 0.0}
            self._commit(self._search.trials[firsts[number]].model_copy(update=again))

    def _as_task(self, engine: Engine, number: int, values: Values, should_prune: ShouldPrune) -> Trial:
        """Train a trial as a Prefect task, so that its steps lie within it in Prefect's UI."""

        def trial() -> Trial:
            with in_trial(number):
                return self._train_trial(engine, number, values, should_prune)

        return Task(trial, task_run_name=f"trial {number}", cache_policy=NO_CACHE, persist_result=False)()

    def _train_trial(self, engine: Engine, number: int, values: Values, should_prune: ShouldPrune) -> Trial:
        """Train one trial, and describe it for the search's log.

        Empty `values` mean the config itself. Only that trial has a `margin`, the standard error of its score, by which
        another must beat it.
        """
        recipe, spec, run = self._candidates.open(engine, values)
        state, epochs = train_trial(engine, recipe, spec, run, should_prune)
        scores = scores_of(run, epochs)
        best = run.epochs[scores.index(max(scores))] if scores and state != "diverged" else None
        return Trial(
            number=number,
            settings=dict(values) or self._candidates.space.own_values(),
            state=state,
            run=run.name,
            score=best.score if best else None,
            dev=best.dev if best else {},
            epochs=epochs,
            scores=scores,
            depends_on_timing=spec.config.depends_on_timing,
            is_config=not values,
            # Among many trials on few dev rows, one wins by luck, and is often worse on new rows.
            margin=standard_error(spec, max(scores)) if best and not values else 0.0,
        )

    def _commit(self, trial: Trial) -> None:
        """Append a trial to the search's log, and announce it."""
        self._search.commit(trial)
        committed = self._committed_trials()
        announce(TrialDone(trial, len(committed), self._config.tune.trials, best_of(committed) == trial))

    def _committed_trials(self) -> list[Trial]:
        """List the log's trials, less any beyond tune.trials, which may have been lowered."""
        return [each for each in self._search.trials.values() if each.number < self._config.tune.trials]

    def _config_hash(self, values: Values, *without: str) -> str:
        """Hash the config that these values give, `without` some keys of `training`."""
        space = self._candidates.space
        # A rate that the config leaves unset is the same as the default, spelt out.
        config = space.config_for(values or space.own_values())
        return digest(config.model_dump(mode="json", exclude={"training": set(without)}))
