"""Why shardfit is below the upper bound. They take turns epoch by epoch, so the machine's drift hits both alike."""

import multiprocessing
import shutil
import tempfile
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean, median

from command import command_for, entries_in
from fashion import CONFIG
from peers.loop import Loop
from peers.trial import Trial

import shardfit
from shardfit.core.environment import environment_with
from shardfit.flows.runtime.progress import EpochDone, listening
from shardfit.tasks.dask.worker_template import ALLOCATOR_SETTINGS
from speed.options import Options
from speed.other_conditions import atis_config
from speed.page import spread, table
from speed.peers_side_by_side import SAME_WORK

_EARLY_EPOCHS = 4


def turns(options: Options) -> list[str]:
    command_for(options.fashion, CONFIG)
    return _causes(options, options.fashion / "fashion.yaml", options.fashion, *SAME_WORK)


def text_turns(options: Options) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        command_for(Path(scratch), atis_config(options))
        config = Path(scratch, "atis.yaml")
        return _causes(options, config, config, "training.patience=100")


def _causes(options: Options, config: Path, peers_data: Path, *settings: str) -> list[str]:
    runs = [_shares(config, peers_data, settings, 2 * options.epochs, seed) for seed in range(options.repeats)]
    spans = {f"1 to {_EARLY_EPOCHS}": slice(_EARLY_EPOCHS), "later": slice(_EARLY_EPOCHS, None)}
    rows = [
        (name, *(spread([median(epoch[part] for epoch in run[span]) for run in runs], ".2f") for part in range(4)))
        for name, span in spans.items()
    ]
    return [table(["epochs", "steps", "waiting", "round overhead", "total"], rows)]


def _shares(path: Path, peers_data: Path, settings: Sequence[str], epochs: int, seed: int) -> list[tuple[float, ...]]:
    """For each epoch, the share of the speed that each cause leaves, and their product."""
    folder = path.parent
    spawning = multiprocessing.get_context("spawn")
    shutil.rmtree(folder / "runs", ignore_errors=True)
    config = shardfit.load_config(path, [*settings, f"seed={seed}", f"training.max_epochs={epochs}"])
    with tempfile.TemporaryDirectory() as results:
        trial = Trial(str(peers_data), results, seed, epochs)
        pipes = [spawning.Pipe() for _ in range(2)]
        peers = [spawning.Process(target=_on_cue, args=(trial, rank, pipes[rank][1]), daemon=True) for rank in range(2)]
        with environment_with(ALLOCATOR_SETTINGS | {"OMP_NUM_THREADS": "1"}):
            for peer in peers:
                peer.start()

        def take_turn(event: object) -> None:
            if isinstance(event, EpochDone):
                for ours, _ in pipes:
                    ours.send(None)
                for ours, _ in pipes:
                    ours.recv()

        for ours, theirs in pipes:
            theirs.close()
            ours.recv()
        with listening(take_turn):
            shardfit.train(config)
        for peer in peers:
            peer.join()
        ceiling = trial.reported()[1]
    shares = []
    for round_, bound in zip(entries_in(folder / "runs", "round"), ceiling, strict=True):
        rows = sum(round_["examples"].values())
        slowest = round_["stepping_seconds"]
        stepping = fmean(rows / stint["seconds"] for stint in round_["stints"])
        # A round's time includes scoring the epoch before.
        steps = stepping / bound.stepping
        waiting = rows / slowest / stepping
        total = rows / round_["seconds"] / bound.rows_per_second
        shares.append((steps, waiting, total / steps / waiting, total))
    return shares


def _on_cue(trial: Trial, rank: int, pipe: Connection) -> None:
    loop = Loop(trial, rank, processes=2, threads=1)
    pipe.send(0)
    pipe.recv()
    for epoch in loop.epochs():
        pipe.send(epoch)
        if epoch < trial.epochs:
            pipe.recv()
