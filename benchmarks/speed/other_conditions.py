"""Text, a slow link and mixed precision."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fashion import CONFIG
from peers.isolation import require_loopback_alone
from text import tasks_in

from speed.options import NotMeasurable, Options
from speed.outcomes import Field, Outcome, run_on_s3, run_peer, run_shardfit
from speed.page import middle, processor, spread, table
from speed.peers_side_by_side import OURS, SAME_WORK, run_reference

_FEW_EPOCHS = 3


def atis_config(options: Options) -> dict[str, Any]:
    if options.data is None:
        raise NotMeasurable("DATA must name the folder that has ud_english_atis/")
    task = tasks_in(options.data)["upos"] | {"test": None}
    training = {"max_epochs": _FEW_EPOCHS, "batch_size": 32, "optimizer": {"name": "adam", "lr": 0.001}}
    return {"name": "atis", "tasks": {"upos": task}, "training": training, "compute": CONFIG["compute"]}


def text(options: Options) -> list[str]:
    config = atis_config(options)
    with tempfile.TemporaryDirectory() as scratch:

        def peer(mode: str) -> object:
            return lambda seed: run_peer(Path(scratch, "atis.yaml"), seed=seed, epochs=_FEW_EPOCHS, mode=mode)

        ours = {OURS: lambda seed: run_shardfit(Path(scratch), config, f"seed={seed}")}
        peers = {"upper bound": peer("ceiling"), "DDP": peer("tuned DDP"), "plain loop": peer("plain loop")}
        field = Field(ours | peers, options.repeats)
    return [_speeds(field, "sentences/s")]


def slow_link(options: Options) -> list[str]:
    def ours(seed: int) -> Outcome:
        own = [f"seed={seed}", f"training.max_epochs={2 * _FEW_EPOCHS + 1}"]
        return run_on_s3(options.fashion, CONFIG, *SAME_WORK, *own)

    def ddp(seed: int) -> Outcome:
        return run_peer(options.fashion, seed=seed, epochs=_FEW_EPOCHS, mode="tuned DDP")

    with loopback_at("1gbit"):
        field = Field({OURS: ours, "DDP": ddp}, options.repeats)
    return [_speeds(field, "rows/s", megabytes_per_epoch="MB on the link in an epoch")]


def bf16(options: Options) -> list[str]:
    if not {"avx512_bf16", "amx_bf16"} & set(processor().get("flags", "").split()):
        raise NotMeasurable("the processor has neither avx512_bf16 nor amx_bf16")

    def at(precision: str) -> object:
        return lambda seed: run_reference(options, seed, f"training.precision={precision}")

    field = Field({precision: at(precision) for precision in ("float32", "bf16")}, options.repeats)
    return [_speeds(field, "rows/s")]


def _speeds(field: Field, unit: str, **more: str) -> str:
    rows = [
        (
            name,
            spread(field.values(name, "rate"), ",.0f"),
            len(runs[0].epochs),
            middle(field.values(name, "accuracy"), ".4f"),
            *(middle(field.values(name, figure), ",.0f") for figure in more),
        )
        for name, runs in field.runs.items()
    ]
    return table(["run", unit, "epochs", "accuracy", *more.values()], rows)


@contextmanager
def loopback_at(rate: str) -> Iterator[None]:
    """The benchmark has a network namespace to itself."""
    require_loopback_alone()
    shaping = ["dev", "lo", "root", "tbf", "rate", rate, "burst", "512kb", "latency", "50ms"]
    subprocess.run(["tc", "qdisc", "add", *shaping], check=True)
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "delete", *shaping], check=True)
