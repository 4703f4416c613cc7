"""One night of a backtest: retrain in its own store, and score the models on the rows that came next."""

import inspect
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from shardfit.configs.loading import unforced
from shardfit.configs.retraining import TrackingConfig
from shardfit.configs.schema import Config
from shardfit.core.errors import DivergedError, InputError
from shardfit.core.locations import redacted
from shardfit.data.rows.ages import AgeError
from shardfit.flows.backtesting.cut_files import with_plain_names
from shardfit.flows.backtesting.history import Files, History
from shardfit.flows.retrain import retrain
from shardfit.flows.runtime.checks import find_kind
from shardfit.flows.runtime.progress import Notice, announce
from shardfit.flows.runtime.rehearsal import rehearsing
from shardfit.flows.training.recipe import Recipe
from shardfit.flows.training.recovery import holding
from shardfit.kinds.protocol import Kind
from shardfit.learning.metrics.tallies import Metrics
from shardfit.serving.addresses import trusted_address
from shardfit.storage.fs.store import Store
from shardfit.storage.models.model_folder import copy_model, holds_model, read_description
from shardfit.storage.registry.entries import Decision, Undecided
from shardfit.storage.registry.registry import Registry
from shardfit.storage.runs.replay import NightEnd, Replay
from shardfit.storage.runs.replay_results import IDLE, ReplayedNight
from shardfit.storage.runs.run_history import RunHistory
from shardfit.tasks.engines import Engine
from shardfit.tasks.jobs.score import ScoreJob
from shardfit.tasks.steps import score_step

_STOPPED = "stopped"
_FAILED = "failed"
_FIRST = "first"

# The body alone, since a subflow that stops would look like a failed retrain to anyone who watches for those.
_retrain = inspect.unwrap(retrain.fn)


@dataclass(frozen=True)
class _Outcome:
    """How a night ended, and why."""

    decision: str
    reason: str


def rehearsal_config(config: Config, store: Store, files: Files) -> Config:
    """Give the config for a backtest's night: the same model and gate, on these files and in this store.

    Reports and trackers are off, so that nothing reaches outside.
    """
    tasks = {name: task.model_copy(update={"train": files[name]}) for name, task in config.tasks.items()}
    # Nobody is there to approve.
    gate = config.retrain.model_copy(update={"approval": "automatic"})
    return config.model_copy(
        update={
            "store": store.url,
            "tasks": tasks,
            "retrain": gate,
            "tracking": TrackingConfig(report=False, artifacts=False),
            # The backtest has put them in the environment.
            "credentials": None,
        }
    )


def _check_ages(engine: Engine, kind: Kind) -> None:
    """Refuse a window or a half-life that does not suit the rows. Only reading them shows that."""
    if not any(task.window or task.fixed_half_life for task in kind.config.tasks.values()):
        return
    try:
        Recipe.for_training(kind).read(engine)
    except AgeError:
        raise
    except InputError:
        # A broken file is part of the history, and stops its night.
        return


class NightRunner:
    """Replays the nights of one backtest, in their order, and retrains on every `stride`-th."""

    def __init__(self, config: Config, history: History, replay: Replay, engine: Engine, stride: int) -> None:
        """Open the backtest's own registry, apart from the real one. Every `stride`-th night will retrain."""
        self._config = config
        self._history = history
        self._replay = replay
        self._engine = engine
        self._stride = stride
        self._registry = Registry(config.model_copy(update={"store": replay.store.url}))

    @contextmanager
    def held(self) -> Iterator[Replay]:
        """Hold the backtest's lease, which `replay` needs."""
        with holding(self._replay.lease, self._config.compute):
            yield self._replay

    def check(self, first_step: int) -> None:
        """Refuse a mistake in the config, which would otherwise stop every night.

        The first night's files are checked, and so is any window or half-life. A backtest that has already finished a
        night is not checked again.
        """
        with self.held() as replay:
            if not replay.ends:
                files = self._history.training_files(first_step, replay.files)
                kind = find_kind(rehearsal_config(self._config, replay.store, files))
                kind.check_files()
                _check_ages(self._engine, kind)

    def replay(self, step: int) -> ReplayedNight:
        """Run the backtest's next night on the data up to `step`, commit it to the backtest's log, and return it.

        It retrains if that is due. Then it scores three models on the rows that came next: the champion, the newest
        challenger and the first champion.
        """
        earlier = self._replay.ends
        number = len(earlier) + 1
        # The count of nights in the registry so far, and the names of the kept copies of two models.
        nights_before = 0
        first = None
        challenger = None
        if earlier:
            nights_before = earlier[-1].registry_nights
            first = earlier[-1].first
            challenger = earlier[-1].challenger

        outcome = _Outcome(IDLE, "No retrain is due.")
        seconds = 0.0
        if len(earlier) % self._stride == 0:
            started = time.perf_counter()
            outcome = self._decide(step, nights_before)
            seconds = time.perf_counter() - started
        ended = self._night_since(nights_before)
        if trained := self._challenger_since(nights_before):
            challenger = self._keep(trained, f"night-{number:04d}")
        champion = self._registry.champion()
        if champion and not first:
            first = self._keep(champion.folder, _FIRST)

        in_use = _ModelToScore.of(champion.folder if champion else None)
        newest = _ModelToScore.of(self._replay.models / challenger if challenger else None)
        oldest = _ModelToScore.of(self._replay.models / first if first else None)
        scores, refusals = self._score(number, step, [in_use, newest, oldest])
        reported = champion.version.result.metrics if champion else {}
        night = ReplayedNight(
            number=number,
            until=self._history.title(step),
            decision=outcome.decision,
            reason=with_plain_names(outcome.reason, self._replay.files),
            version=champion.version.number if champion else None,
            weights_sha256=in_use.weights_sha256,
            challenger_weights_sha256=newest.weights_sha256,
            reported={task: splits["dev"] for task, splits in reported.items()},
            on_next_rows=in_use.metrics_in(scores),
            challenger_on_next_rows=newest.metrics_in(scores),
            first_on_next_rows=oldest.metrics_in(scores),
            unscored=refusals,
            trained_rows=ended.trained_rows if isinstance(ended, Decision) else 0,
        )
        count = len(self._registry.nights)
        end = NightEnd(night=night, registry_nights=count, first=first, challenger=challenger, seconds=seconds)
        self._replay.commit(end)
        return night

    def _decide(self, step: int, nights_before: int) -> _Outcome:
        """Retrain on the data up to `step`, and return how that ended.

        If the registry has more than `nights_before` nights, a process that was killed got as far as the decision. That
        decision is returned, since a second try would count as a new night.
        """
        ended = self._night_since(nights_before)
        if ended and ended.outcome != _FAILED:
            return _Outcome(ended.outcome, ended.reason)
        files = self._history.training_files(step, self._replay.files)
        try:
            # A test's sandbox would otherwise put its own store back.
            with rehearsing(self._engine), unforced():
                result = _retrain(rehearsal_config(self._config, self._replay.store, files))
        except InputError as error:
            ended = self._night_since(nights_before)
            return _Outcome(_STOPPED, ended.reason if isinstance(ended, Decision) else redacted(str(error)))
        except DivergedError as error:
            return _Outcome(_FAILED, redacted(str(error)))
        return _Outcome(result.decision, result.reason)

    def _night_since(self, nights_before: int) -> Decision | Undecided | None:
        """Return the registry's last night, if it has more than `nights_before`."""
        self._registry.refresh()
        nights = self._registry.nights
        return nights[-1] if len(nights) > nights_before else None

    def _challenger_since(self, nights_before: int) -> Store | None:
        """Find the model that tonight's decision was about, which is the refit if there was one."""
        decision = self._night_since(nights_before)
        if not isinstance(decision, Decision):
            return None
        refits = [attempt.run for attempt in self._registry.attempts if attempt.refit_of == decision.run]
        for run in [*reversed(refits), decision.run]:
            folder = RunHistory(self._registry.home / "runs" / run).model_folder(decision.epoch)
            if holds_model(folder):
                return folder
        return None

    def _keep(self, model: Store, name: str) -> str:
        """Copy a model to where the registry's retention cannot remove it, and return its name there."""
        copy_model(model, self._replay.models / name)
        return name

    def _score(
        self, number: int, step: int, models: list["_ModelToScore"]
    ) -> tuple[dict[str, dict[str, Metrics]], dict[str, str]]:
        """Score each distinct model on the rows that came after night `number`.

        Returns the metrics by the hash of each model's weights, and for each task whose rows were refused, the reason.
        """
        addresses = {
            each.weights_sha256: trusted_address(each.folder, self._config)
            for each in models
            if each.folder and each.weights_sha256
        }
        if not addresses:
            return {}, {}
        files = self._history.next_files(step, self._replay.files)
        scores = score_step(self._engine, ScoreJob(f"the rows after night {number}", addresses, files))
        for task, refusal in scores.refusals.items():
            announce(Notice(f"{task}: the rows after night {number} could not be scored. {refusal}"))
        return scores.metrics, scores.refusals


@dataclass(frozen=True)
class _ModelToScore:
    """A model to score, or the lack of one."""

    folder: Store | None
    weights_sha256: str | None

    @classmethod
    def of(cls, folder: Store | None) -> "_ModelToScore":
        """Read the hash of the weights in a model's folder. With no folder, both are None."""
        return cls(folder, read_description(folder).weights_sha256 if folder else None)

    def metrics_in(self, scores: Mapping[str, dict[str, Metrics]]) -> dict[str, Metrics]:
        """Pick this model's metrics by task from `scores`, which has those of all models by their weights' hash."""
        return scores[self.weights_sha256] if self.weights_sha256 else {}
