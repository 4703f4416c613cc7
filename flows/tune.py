"""The tune flow: train trials in waves, and finish the best one as `train` would."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from shardfit.configs.loading import Settings
from shardfit.configs.schema import Config
from shardfit.core.errors import DivergedError
from shardfit.core.extras import import_extra
from shardfit.flows.runtime.compute import engine_for
from shardfit.flows.runtime.credentials import store_credentials
from shardfit.flows.runtime.hosting import hosted_flow
from shardfit.flows.runtime.progress import Notice, Status, announce, without_repeats
from shardfit.flows.runtime.run_page import RunPage
from shardfit.flows.runtime.snapshots import snapshotted
from shardfit.flows.train import train_and_report
from shardfit.flows.training.recipe import recipe_of
from shardfit.flows.training.recovery import holding
from shardfit.flows.tuning.candidates import Candidates
from shardfit.flows.tuning.space import Space
from shardfit.flows.tuning.trials import best_of, changes_of, delete_unused_data
from shardfit.flows.tuning.tuned_config import TunedConfig
from shardfit.reports.trackers import Trackers
from shardfit.storage.fs.store import Store
from shardfit.storage.runs.results import Trial, TuneResult
from shardfit.storage.runs.run_history import REPORT
from shardfit.storage.runs.search import Search
from shardfit.tasks.engines import Engine

_CREDENTIAL_FIX = "Put a password in the environment, and write out any *** in a copy of the file."


@hosted_flow
def tune(config: str | Path | dict[str, Any] | Config, overrides: Sequence[str] = ()) -> TuneResult:
    """Search for the settings with the best dev score, or go on from where the search stopped.

    Args:
        config: The path of a config file, or its settings.
        overrides: Settings to change, each as KEY=VALUE, such as tune.trials=40.

    Returns:
        The best trial's settings and model, all trials, and the path of the tuned config.

    Example:
        >>> result = shardfit.tune("income.yaml", ["tune.trials=10"])
        >>> print(result.best, result.config)
    """
    import_extra("optuna", extra="tune", needed_by="tune")
    written = Settings.read(config, overrides)
    settings = written.checked()
    page = RunPage(settings.name, artifacts=settings.tracking.artifacts)
    page.name("tune")
    with store_credentials(settings), without_repeats(), ExitStack() as stack:
        space = Space(written, settings)
        output = TunedConfig(written, settings)
        # A tracker that cannot be used must not wait for the end of the search to say so.
        Trackers(settings)
        # Every trial reads the files of this one recipe.
        recipe = recipe_of(stack.enter_context(snapshotted(settings, "tune")).config)
        candidates = Candidates(space, recipe)
        search = Search(Store(settings.store) / settings.name, candidates.identity())
        with engine_for(_with_room_for_a_wave(settings)) as engine, holding(search.lease, settings.compute):
            trials = _search(engine, settings, candidates, search, page)
            best = _best(trials)
            # Only now is a model saved, scored on the test rows and refitted.
            best_recipe, spec, run = candidates.open(engine, changes_of(best))
            trained = train_and_report(engine, best_recipe, spec, run, page, Trackers(best_recipe.config))
            _delete_trials_data(candidates, trials, search)
        for key in output.write(changes_of(best)):
            announce(Notice(f"{output.path} leaves what may be a credential out of {key}. {_CREDENTIAL_FIX}"))
        timing_settings = dict.fromkeys(each for trial in trials for each in trial.depends_on_timing)
        result = TuneResult(
            **dict(trained) | {"depends_on_timing": tuple(timing_settings)},
            best=best.settings,
            best_trial=best.number,
            trials=tuple(trials),
            config=str(output.path),
        )
        if settings.tracking.report:
            result = _with_report(result, settings, space, search)
    page.show_trials(result)
    return result


def _with_room_for_a_wave(config: Config) -> Config:
    """Return the config to open the engine with: it counts the replicas of all the trials that run side by side.

    Unless compute.workers is set, there is a worker for each replica, as far as the cores allow.
    """
    replicas = config.parallel.replicas * min(config.tune.concurrency, config.tune.trials)
    return config.model_copy(update={"parallel": config.parallel.model_copy(update={"replicas": replicas})})


def _search(engine: Engine, config: Config, candidates: Candidates, search: Search, page: RunPage) -> list[Trial]:
    """Run the trials that the search's log lacks, and return all trials."""
    # Importing this needs the extra.
    from shardfit.flows.tuning.waves import Waves

    done = sum(number < config.tune.trials for number in search.trials)
    if done < config.tune.trials:
        candidates.check(engine)
    keys = ", ".join(candidates.space.dimensions)
    announce(Status(f"Search {search.name} over {keys}: {done} of {config.tune.trials} trials are done"))
    if config.training.max_minutes:
        announce(Notice("training.max_minutes limits each trial, so another search may choose other settings."))
    with page.showing_progress():
        return Waves(config, candidates, search).run(engine, page.advance)


def _best(trials: Sequence[Trial]) -> Trial:
    """Return the best complete trial, or fail if there is none."""
    if best := best_of(trials):
        return best
    raise DivergedError(
        f"All {len(trials)} trials diverged. Lower training.optimizer.lr, in the config and in tune.space."
    )


def _delete_trials_data(candidates: Candidates, trials: Sequence[Trial], search: Search) -> None:
    """Delete the data that was prepared for trials alone, and keep that of the config as it stands."""
    made = candidates.prepared_for([*candidates.space.probes(), *map(changes_of, trials)])
    of_config = candidates.prepared_for([{}])
    delete_unused_data(search.home, {key: data for key, data in made.items() if key not in of_config})


def _with_report(result: TuneResult, config: Config, space: Space, search: Search) -> TuneResult:
    """Write the search's report, and return the result with its path."""
    # Importing Matplotlib takes half a second.
    from shardfit.reports.search_page import render_search

    search.folder.write(REPORT, render_search(config, search.name, space.dimensions, result).encode())
    return result.model_copy(update={"report": str(search.folder / REPORT)})
