"""Ray Train with two workers, and a checkpoint after each epoch."""

import os
import tempfile
from pathlib import Path

from peers.isolation import require_loopback_alone
from peers.trial import Trial

WORKERS = 2


def work(config: dict[str, Trial]) -> None:
    from ray import train
    from ray.train.torch import prepare_model

    from peers.loop import Loop

    rank = train.get_context().get_world_rank()
    loop = Loop(config["trial"], rank, WORKERS, threads=1)
    loop.stepped = prepare_model(loop.model, parallel_strategy_kwargs={"gradient_as_bucket_view": True})
    for epoch in loop.epochs():
        with tempfile.TemporaryDirectory() as folder:
            if rank == 0:
                loop.save(Path(folder, "checkpoint"))
            train.report({"epoch": epoch}, checkpoint=train.Checkpoint.from_directory(folder) if rank == 0 else None)


def main(trial: Trial) -> None:
    require_loopback_alone()
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", GLOO_SOCKET_IFNAME="lo", PYTHONPATH=str(Path(__file__).parents[1]))
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    with tempfile.TemporaryDirectory() as scratch:
        ray.init(num_cpus=WORKERS, include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=scratch)
        scaling = ScalingConfig(num_workers=WORKERS)
        run = RunConfig(storage_path=trial.results)
        TorchTrainer(work, train_loop_config={"trial": trial}, scaling_config=scaling, run_config=run).fit()
        ray.shutdown()
