"""A round in which each replica steps on its own: fan out, and reduce."""

import time
from collections.abc import Callable
from dataclasses import replace

from shardfit.flows.training.placement import ReplicaPlacement
from shardfit.flows.training.rounds import FinishedRound, finished_round, rows_in
from shardfit.flows.training.stragglers import train_punctual_shards
from shardfit.kinds.run_spec import RunSpec
from shardfit.learning.batching.planning import Round
from shardfit.learning.sync.outer_step import OuterStep
from shardfit.storage.runs.run import Run
from shardfit.storage.runs.run_log import RunCheckpoint
from shardfit.storage.runs.traffic import ROUNDS_BETWEEN_STATES, writes_every_state
from shardfit.tasks.engines import Engine
from shardfit.tasks.jobs.reduce import StatesJob, checkpoint_after, reduce_jobs
from shardfit.tasks.jobs.shard import Saving, ShardJob, ShardResult, shard_jobs
from shardfit.tasks.steps import reduce_step, states_step, train_step

# A replay reaches back into an earlier epoch only if it takes less than this, or than starting PyTorch would.
_BRIEF_SECONDS = 3.0


class LocalRounds:
    """Trains a run's rounds under the sync modes in which replicas meet only at the end of a round."""

    def __init__(self, engine: Engine, spec: RunSpec, run: Run) -> None:
        self._engine = engine
        self._spec = spec
        self._run = run
        self._placement = ReplicaPlacement(engine)
        # The time that the busiest worker spent in the steps of the last round.
        self._last_round_seconds = 0.0

    def __call__(self, round_: Round, before: RunCheckpoint, meanwhile: Callable[[], None]) -> FinishedRound:
        """Train one round from the checkpoint `before`. `meanwhile` is called once the workers are busy.

        Each replica trains a shard on its own, and the outer step then merges their weights. The rows of shards that
        came too late are logged as dropped.
        """
        engine = self._engine
        spec = self._spec
        parallel = self._spec.config.parallel
        started = time.perf_counter()
        shards = self._train(shard_jobs(spec, round_, before), meanwhile)
        outer_step = OuterStep(parallel, is_first=not self._run.rounds_done)
        partitions = reduce_step.fan_out(engine, reduce_jobs(spec, round_, before, shards, outer_step))
        checkpoint = checkpoint_after(before, shards, partitions)
        reports = [shard.report for shard in shards]
        if parallel.average_optimizer_state:
            states = tuple((shard.state.optimizer, shard.report.targets) for shard in shards)
            mean = states_step(engine, StatesJob(spec, round_, states))
            checkpoint = checkpoint.model_copy(update={"replica_states": (mean,) * parallel.replicas})
        dropped = rows_in(round_.shards) - rows_in(report.shard for report in reports)
        finished = finished_round(round_, checkpoint, reports, started, dropped=dropped)
        self._last_round_seconds = finished.round_end.stepping_seconds
        return finished

    def _train(self, jobs: list[ShardJob], meanwhile: Callable[[], None]) -> list[ShardResult]:
        """Train a shard on each replica, and return the results of those that finished, in replica order."""
        if self._spec.config.parallel.drop_stragglers:
            return train_punctual_shards(self._engine, self._run, jobs)
        places = self._placement.place(jobs)
        jobs = [replace(job, saving=self._saving(job, place.stays)) for job, place in zip(jobs, places, strict=True)]
        results = train_step.start(self._engine, jobs, [place.worker for place in places])
        meanwhile()
        shards = list(filter(None, results()))
        self._placement.learn_from(shards)
        return shards

    def _saving(self, job: ShardJob, stays: bool) -> Saving:
        """Decide whether the job writes its replica's optimizer state, and if so from before or after the shard.

        A replica that stays on its worker need not write it, as long as training its last shards again would be quick.
        `replays` are the rounds since it was last written, which would be trained again if the worker were lost. FIRST
        writes the state from before the shard, while it trains, and LAST the one after it.
        """
        keeps_its_worker = stays and self._engine.pins_jobs
        if not keeps_its_worker or writes_every_state(self._spec.config):
            return Saving.LAST
        replays = job.state.replays
        if len(replays) >= ROUNDS_BETWEEN_STATES:
            return Saving.FIRST
        reaches_earlier_epoch = bool(replays) and replays[0].epoch < job.round.epoch
        if reaches_earlier_epoch and len(replays) * self._last_round_seconds > _BRIEF_SECONDS:
            return Saving.FIRST
        return Saving.NEITHER
