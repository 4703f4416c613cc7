"""shardfit beside its peers, on the reference workload."""

import sys
from importlib.metadata import version
from statistics import median

from fashion import CONFIG

from speed.chart import draw
from speed.options import Options
from speed.outcomes import Field, Outcome, run_peer, run_shardfit
from speed.outside import watch
from speed.page import goals, middle, spread, table
from speed.services import prefect_server

# Like the peers, it trains on all 60,000 rows and scores the 10,000 test rows after each epoch.
SAME_WORK = ["tasks.item.dev=test.parquet", "tasks.item.test=null", "training.patience=100"]
OURS, SERVED = "shardfit", "shardfit, server running"
_FIRST_MARK, _SECOND_MARK = 0.85, 0.88


def run_reference(options: Options, seed: int, *settings: str, **conditions: object) -> Outcome:
    own = [f"seed={seed}", f"training.max_epochs={options.epochs}", *settings]
    return run_shardfit(options.fashion, CONFIG, *SAME_WORK, *own, **conditions)


def reference(options: Options) -> list[str]:
    def peer(**settings: str) -> object:
        return lambda seed: run_peer(options.fashion, seed=seed, epochs=options.epochs, **settings)

    def served(seed: int) -> Outcome:
        # Its services take CPU even when idle, so it is not left to run beside the others.
        with prefect_server() as environment:
            return run_reference(options, seed, environment=environment)

    contenders = {"ceiling": peer(mode="ceiling"), OURS: lambda seed: run_reference(options, seed)}
    contenders |= {"DDP": peer(mode="tuned DDP"), SERVED: served, "plain loop": peer(mode="plain loop")}
    field = Field(contenders | {"Ray Train": peer(program="by_ray")}, options.repeats)
    draw(field, options.page.with_suffix(".png"))
    marks = (_FIRST_MARK, _SECOND_MARK)
    heads = ["run", "rows/s", "accuracy", "whole command, s", "first step, s", *(f"to {each}, s" for each in marks)]
    rows = [
        (
            name,
            spread(field.values(name, "rate"), ",.0f"),
            middle(field.values(name, "accuracy"), ".4f"),
            spread(field.values(name, "seconds"), ".0f"),
            middle(field.values(name, "first_step"), ".1f"),
            *(middle([run.seconds_to(mark) for run in runs], ".0f") for mark in marks),
            middle(field.values(name, "gigabytes"), ".1f"),
        )
        for name, runs in field.runs.items()
    ]
    held = goals(
        ("rows/s against DDP", field.ratio("rate", OURS, "DDP"), "at least", 1.8),
        ("rows/s against the ceiling", field.ratio("rate", OURS, "ceiling"), "at least", 0.92),
        ("accuracy", median(field.values(OURS, "accuracy")), "at least", _SECOND_MARK),
        (f"times sooner than Ray Train {version('ray')}", field.ratio("seconds", "Ray Train", OURS), "at least", 2),
        ("times sooner than DDP, with a server running", field.ratio("seconds", "DDP", SERVED), "at least", 1.25),
    )
    return [table([*heads, "memory, GB"], rows), held]


def h2o(options: Options) -> list[str]:
    def ours(seed: int) -> Outcome:
        """The shortest command that gets there."""
        for epochs in range(1, options.epochs + 1):
            if (outcome := run_reference(options, seed, f"training.max_epochs={epochs}")).accuracy >= _FIRST_MARK:
                break
        return outcome

    field = Field(
        {OURS: ours, "H2O": lambda seed: run_peer(options.fashion, "by_h2o", seed=seed, epochs=1)}, options.repeats
    )
    rows = [
        (
            name,
            middle([len(run.epochs) for run in runs], "g"),
            spread(field.values(name, "rate"), ",.0f"),
            spread(field.values(name, "accuracy"), ".4f"),
            spread(field.values(name, "seconds"), ".0f"),
            middle(field.values(name, "gigabytes"), ".1f"),
        )
        for name, runs in field.runs.items()
    ]
    return [
        table(["run", "epochs", "rows/s", "accuracy", "whole command, s", "memory, GB"], rows),
        goals((f"times sooner than H2O {version('h2o')}", field.ratio("seconds", "H2O", OURS), "at least", 7)),
    ]


def start(options: Options) -> list[str]:
    def first_step(**conditions: object) -> float:
        short = ["training.max_epochs=1", "training.epoch_size=10", "tracking.report=false"]
        return run_reference(options, 0, *short, **conditions).first_step

    bare, seconds = [], {}
    for _ in range(options.repeats):
        bare.append(watch([sys.executable, "-c", "import torch, prefect"]).seconds)
        for is_prepared in (False, True):
            seconds.setdefault(("a temporary", is_prepared), []).append(first_step(is_prepared=is_prepared))
        with prefect_server() as environment:
            for is_prepared in (False, True):
                found = first_step(is_prepared=is_prepared, environment=environment)
                seconds.setdefault(("a running", is_prepared), []).append(found)
    names = {key: f"{key[0]} server, {'prepared' if key[1] else 'new'} data" for key in seconds}
    rows = [("`import torch, prefect`", spread(bare, ".1f")), *((names[k], spread(seconds[k], ".1f")) for k in seconds)]
    ratios = [
        (
            f"times the import, with {names[key]}",
            median(found) / median(bare),
            "at most",
            2 if "running" in key[0] else 3,
        )
        for key, found in seconds.items()
    ]
    return [table(["run", "seconds"], rows), goals(*ratios)]
