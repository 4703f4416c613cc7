"""A run's epochs. A round is committed, and an epoch scored, while the next round trains."""

import time
from collections.abc import Callable

from shardfit.configs.sync_modes import Dispatch
from shardfit.flows.training.allreduce import AllReduceRounds
from shardfit.flows.training.asynchronous import AsyncEpochs
from shardfit.flows.training.local_rounds import LocalRounds
from shardfit.flows.training.rounds import FinishedRound, rounds_left
from shardfit.flows.training.stages import begin_run, begin_scoring, save_best
from shardfit.kinds.run_spec import RunSpec
from shardfit.storage.runs.run import Run
from shardfit.tasks.engines import Engine


def train_epochs(
    engine: Engine, spec: RunSpec, run: Run, on_epoch: Callable[[Run], None], *, may_be_stopped: bool = False
) -> None:
    """Train a run until it has finished, and save its best epoch.

    `on_epoch` is called after each epoch's scores are committed. If it may stop the run, set `may_be_stopped`: no
    round then starts before it has seen the epoch before.
    """
    spec = begin_run(engine, spec, run)
    try:
        _Epochs(engine, spec, run, on_epoch).train(may_be_stopped)
    finally:
        engine.release(spec.blocks)
    save_best(engine, spec, run)


class _Epochs:
    """The training loop, which commits a round and scores an epoch while the next round trains.

    The log keeps its order, and no round is trained that the run could turn out not to need.
    """

    def __init__(self, engine: Engine, spec: RunSpec, run: Run, on_epoch: Callable[[Run], None]) -> None:
        """Choose how rounds are trained under the run's sync mode, and whether one may start before the last commit."""
        self._engine = engine
        self._spec = spec
        self._run = run
        self._on_epoch = on_epoch
        # The work that lags behind training: a round to commit, an epoch (with its seconds) to start scoring, and
        # the function that waits for an epoch's scores and commits them.
        self._uncommitted: FinishedRound | None = None
        self._unscored: tuple[int, float] | None = None
        self._finish_scoring: Callable[[], None] | None = None
        dispatch = spec.config.parallel.mode.dispatch
        self._train_epoch = AsyncEpochs(engine, spec, run) if dispatch is Dispatch.ON_ARRIVAL else self._train_rounds
        by_step = dispatch is Dispatch.EACH_STEP
        self._train_round = AllReduceRounds(engine, spec, run) if by_step else LocalRounds(engine, spec, run)
        # Settings that depend on timing read it from the last commit, and so does async.
        needs_commits = spec.config.depends_on_timing or spec.config.parallel.replay or dispatch is Dispatch.ON_ARRIVAL
        self._may_run_ahead = engine.runs_in_background and not needs_commits

    def train(self, may_be_stopped: bool) -> None:
        """Train epoch after epoch, until the run's verdict is that it has finished.

        An epoch is usually committed and scored while the next one trains. Training waits for its scores instead if
        they may end the run, if the caller may stop it on seeing them, or if the engine or the settings allow no
        overlap.
        """
        run = self._run
        epoch = self._run.verdict.epochs
        while not run.verdict.finished:
            epoch += 1
            # After a resume, the epoch's clock goes on from its committed rounds.
            started = time.perf_counter() - sum(round_end.seconds for round_end in run.round_ends_of(epoch))
            self._train_epoch(epoch)
            seconds = time.perf_counter() - started
            self._unscored = (epoch, seconds)
            if may_be_stopped or run.may_end_with_next_epoch or not self._may_run_ahead:
                self._commit()
                self._end_epoch()

    def _train_rounds(self, epoch: int) -> None:
        """Train what is left of an epoch, round by round. The last round may be left uncommitted.

        While a round trains, `_catch_up` commits the one before. Any scores of the last epoch are committed once it
        ends.
        """
        for round_ in rounds_left(self._spec, self._run, epoch):
            before = self._uncommitted.round_end.checkpoint if self._uncommitted else self._run.checkpoint
            finished = self._train_round(round_, before, self._catch_up)
            self._end_epoch()
            self._uncommitted = finished
            if not self._may_run_ahead:
                self._commit()

    def _catch_up(self) -> None:
        """Commit the last round while the workers train the next. If a worker is spare, wait for any dev scores too."""
        self._commit()
        # Unless a worker is spare, the scores are made in the gaps at the end of the round.
        if self._finish_scoring and len(self._engine.workers()) > self._spec.config.parallel.replicas:
            self._end_epoch()

    def _commit(self) -> None:
        """Commit the last round, and start scoring its epoch if it ended one."""
        if finished := self._uncommitted:
            self._uncommitted = None
            finished.commit(self._spec, self._run)
        if self._unscored:
            epoch, seconds = self._unscored
            self._finish_scoring = begin_scoring(self._engine, self._spec, self._run, epoch, seconds)
            self._unscored = None

    def _end_epoch(self) -> None:
        """Wait for any scoring that is under way, commit it, and call `on_epoch`."""
        if finish_scoring := self._finish_scoring:
            self._finish_scoring = None
            finish_scoring()
            self._on_epoch(self._run)
