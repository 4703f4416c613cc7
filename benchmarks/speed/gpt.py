"""The example GPT on a million characters of Shakespeare, on a quick link and on a slow one."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peers.workloads import EXAMPLES, TRAINING_BYTES, Characters

from speed.options import NotMeasurable, Options
from speed.other_conditions import loopback_at
from speed.outcomes import Field, Outcome, run_on_s3, run_peer, run_shardfit
from speed.page import table

_EPOCHS = 3
_STEPS_PER_EPOCH = 244
# It is scored twice in an epoch, and gets half as many epochs again to catch up.
_IN_HALVES = [f"training.epoch_size={_STEPS_PER_EPOCH // 2}", f"training.max_epochs={3 * _EPOCHS}"]


def gpt(options: Options) -> list[str]:
    epochs = min(options.epochs, _EPOCHS)
    with _job(options) as (folder, config, text):
        config["training"]["max_epochs"] = epochs

        def peer(mode: str) -> object:
            return lambda seed: run_peer(text, seed=seed, epochs=epochs, mode=mode)

        ours = {"shardfit": lambda seed: run_shardfit(folder, config, metric="loss")}
        field = Field({"upper bound": peer("ceiling"), **ours, "DDP": peer("forked DDP")}, 1)
    rows = [
        (name, f"{run.rate:.0f}", f"{run.accuracy:.3f}", f"{run.seconds:.0f}") for name, (run,) in field.runs.items()
    ]
    return [table(["run", "texts/s", "dev loss", "whole command, s"], rows)]


def gpt_slow_link(options: Options) -> list[str]:
    with _job(options) as (folder, config, text), loopback_at("100mbit"):

        def ours(compression: str) -> object:
            parallel = f"parallel={{sync: average, shards_per_epoch: 8, compression: {compression}}}"
            return lambda seed: run_on_s3(folder, config, *_IN_HALVES, parallel, metric="loss")

        ddp = {"DDP": lambda seed: run_peer(text, seed=seed, epochs=_EPOCHS, mode="forked DDP")}
        field = Field({"`average`, `topk`": ours("topk"), "`average`": ours("none"), **ddp}, 1)
    goal = field.runs["DDP"][0].accuracy
    rows = [(name, *_race(run, goal, 1 if name == "DDP" else 2)) for name, (run,) in field.runs.items()]
    heads = ["run", "MB on the link in an epoch", f"dev loss after {_EPOCHS} epochs", "epochs to DDP's", "seconds"]
    return [table(heads, rows)]


def _race(run: Outcome, goal: float, per_epoch: int) -> list[str]:
    print([(round(each.at - run.watched.began), round(each.accuracy, 4)) for each in run.epochs], flush=True)
    reached = ((number, each) for number, each in enumerate(run.epochs, 1) if each.accuracy <= goal)
    ends = [[f"{number / per_epoch:g}", f"{each.at - run.watched.began:.0f}"] for number, each in reached]
    figures = [f"{run.megabytes_per_epoch * per_epoch:,.0f}", f"{run.epochs[_EPOCHS * per_epoch - 1].accuracy:.3f}"]
    return figures + (ends[0] if ends else ["not reached", ""])


@contextmanager
def _job(options: Options) -> Iterator[tuple[Path, dict[str, Any], Path]]:
    if options.data is None:
        raise NotMeasurable("DATA must name the folder that has shakespeare/")
    text = options.data / "shakespeare" / "input.txt"
    config = {
        "name": "gpt",
        "tasks": {"next": {"type": "torch", "module": "gpt:Gpt", "train": "train.txt", "dev": "dev.txt"}},
        "model": {"import_path": str(EXAMPLES)},
        "training": {"max_epochs": _EPOCHS, "patience": 100, "optimizer": {"lr": Characters.rate}},
        "compute": {"workers": 2, "device": "cpu"},
    }
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "train.txt").write_bytes(text.read_bytes()[:TRAINING_BYTES])
        Path(scratch, "dev.txt").write_bytes(text.read_bytes()[TRAINING_BYTES:])
        yield Path(scratch), config, text
