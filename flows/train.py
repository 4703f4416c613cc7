"""The train flow: plan, fan out, reduce, commit."""

import time
from pathlib import Path
from typing import Any

from shardfit.configs.loading import load_config
from shardfit.configs.schema import Config
from shardfit.flows.checks import check_job
from shardfit.flows.hosting import hosted_flow
from shardfit.flows.stages import begin_run, deliver_best, end_epoch, prepare_data
from shardfit.flows.summary import TrainResult, announce_round, summarize
from shardfit.learning.planning import Round
from shardfit.storage.ingredients import describe_model
from shardfit.storage.run import Run, open_run
from shardfit.tasks.engines import Engine, open_engine
from shardfit.tasks.steps import reduce_step, train_step
from shardfit.tasks.work.reduce import manifest_of, reduce_jobs
from shardfit.tasks.work.setup import Setup
from shardfit.tasks.work.shard import shard_jobs


@hosted_flow
def train(config: str | Path | dict[str, Any] | Config) -> TrainResult:
    """Train the model that a config describes, or go on from where its run stopped."""
    config = load_config(config)
    files, model = check_job(config), describe_model(config)
    with open_engine(config) as engine:
        data = prepare_data(engine, config, files, model)
        run = open_run(config, data, model)
        setup = begin_run(engine, Setup(config, data, run.blocks), run)
        while not run.verdict.finished:
            epoch = run.verdict.epochs + 1
            # After a resume, the epoch's clock goes on from its committed rounds.
            started = time.perf_counter() - sum(manifest.seconds for manifest in run.manifests_of(epoch))
            for round_ in setup.plan(epoch):
                if round_.number > run.rounds_done:
                    train_round(engine, setup, run, round_)
            end_epoch(engine, setup, run, epoch, started)
        deliver_best(engine, setup, run)
    return summarize(setup, run)


def train_round(engine: Engine, setup: Setup, run: Run, round_: Round) -> None:
    started, before = time.perf_counter(), run.checkpoint
    jobs = shard_jobs(setup, round_, before)
    if not jobs:  # A table with fewer rows than shards leaves whole rounds empty.
        return
    shards = train_step.fan_out(engine, jobs)
    partitions = reduce_step.fan_out(engine, reduce_jobs(setup, round_, before, shards))
    run.commit(manifest_of(round_, before, shards, partitions, time.perf_counter() - started))
    announce_round(setup, run, round_)
