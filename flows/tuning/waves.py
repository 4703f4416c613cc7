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
    IsHopeless,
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
    def __init__(self, config: Config, candidates: Candidates, search: Search) -> None:
        self._config = config
        self._candidates = candidates
        self._search = search
        self._advisor = Advisor(candidates.space, config)
        # The first trial of each config that has been tried.
        self._firsts: dict[str, int] = {}

    def run(self, engine: Engine, on_wave: Callable[[float], None]) -> list[Trial]:
        """`on_wave` hears what share of the search is done. The caller holds the search's lease."""
        tune = self._config.tune
        ended = list[Trial]()
        for first in range(0, tune.trials, tune.concurrency):
            numbers = range(first, min(first + tune.concurrency, tune.trials))
            self._run_wave(engine, self._plan(numbers, ended), self._advisor.pruner(ended))
            ended += map(self._search.trials.__getitem__, numbers)
            # After a kill, the best so far may lie in a later wave.
            known = [each for each in self._search.trials.values() if each.number < tune.trials]
            discard_losers(self._search.home, ended, best_of(known), self._config.compute)
            on_wave(numbers.stop / tune.trials)
        return ended

    def _plan(self, numbers: range, ended: Sequence[Trial]) -> dict[int, Values]:
        wave = dict[int, Values]()
        known = self._search.trials
        for number in numbers:
            if number in known:
                wave[number] = changes_of(known[number])
            elif not number and self._candidates.space.includes_config:
                wave[number] = {}
            else:
                for values in self._advisor.suggestions(number, ended, [*wave.values()]):
                    wave[number] = values
                    if self._name_of(values) not in self._firsts:
                        break
            self._firsts.setdefault(self._name_of(wave[number]), number)
        return {number: values for number, values in wave.items() if number not in known}

    def _run_wave(self, engine: Engine, wave: dict[int, Values], is_hopeless: IsHopeless) -> None:
        firsts = {number: self._firsts[self._name_of(values)] for number, values in wave.items()}
        # Trials that differ only in when they stop share a run, and so take turns.
        queues = defaultdict(list)
        for number in (number for number in wave if firsts[number] == number):
            queues[self._name_of(wave[number], "max_epochs", "patience")].append(number)

        def in_turn(numbers: list[int], engine: Engine) -> None:
            for number in numbers:
                self._commit(self._as_task(engine, number, wave[number], is_hopeless))

        if queues:
            side_by_side(engine, [partial(in_turn, numbers) for numbers in queues.values()])
        for number in (number for number in wave if firsts[number] != number):
            again = {"number": number, "settings": wave[number], "state": "repeated", "is_config": False, "margin": 0.0}
            self._commit(self._search.trials[firsts[number]].model_copy(update=again))

    def _as_task(self, engine: Engine, number: int, values: Values, is_hopeless: IsHopeless) -> Trial:
        """In Prefect's UI, a trial's steps then lie within it."""

        def trial() -> Trial:
            with in_trial(number):
                return self._try(engine, number, values, is_hopeless)

        return Task(trial, task_run_name=f"trial {number}", cache_policy=NO_CACHE, persist_result=False)()

    def _try(self, engine: Engine, number: int, values: Values, is_hopeless: IsHopeless) -> Trial:
        recipe, spec, run = self._candidates.open(engine, values)
        state, epochs = train_trial(engine, recipe, spec, run, is_hopeless)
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
        self._search.commit(trial)
        known = [each for each in self._search.trials.values() if each.number < self._config.tune.trials]
        announce(TrialDone(trial, len(known), self._config.tune.trials, best_of(known) == trial))

    def _name_of(self, values: Values, *without: str) -> str:
        space = self._candidates.space
        # A rate that the config leaves unset is the same as the default, spelt out.
        config = space.config_for(values or space.own_values())
        return digest(config.model_dump(mode="json", exclude={"training": set(without)}))
