"""shardfit beside its peers, and its modes beside each other, on the reference workload."""

from importlib.metadata import version
from statistics import fmean, median

import fashion
from fashion import CONFIG

from speed.chart import draw
from speed.options import Options
from speed.outcomes import Field, Outcome, run_peer, run_shardfit
from speed.page import middle, spread, table
from speed.services import prefect_server

# Like the peers, it trains on all 60,000 rows and scores the 10,000 test rows after each epoch.
SAME_WORK = ["tasks.item.dev=test.parquet", "tasks.item.test=null", "training.patience=100"]
OURS = "shardfit"
SERVED = "shardfit, server running"
_FIRST_MARK = 0.85
_SECOND_MARK = 0.88
_MODES = {
    **{f"`{mode}`": [f"parallel.sync={mode}"] for mode in ("average", "diloco", "elastic", "allreduce", "async")},
    "one replica on one core": ["parallel.replicas=1", "compute.workers=1"],
    "eight replicas, `diloco`": ["parallel.replicas=8"],
}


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

    contenders = {"upper bound": peer(mode="ceiling"), OURS: lambda seed: run_reference(options, seed)}
    contenders |= {"DDP": peer(mode="tuned DDP"), "DDP, forked": peer(mode="forked DDP"), SERVED: served}
    contenders["shardfit, allreduce"] = lambda seed: run_reference(options, seed, "parallel.sync=allreduce")
    contenders["plain loop"] = peer(mode="plain loop")
    field = Field(contenders | {"Ray Train": peer(program="by_ray")}, options.repeats)
    draw(field, options.page.parent / "images" / "speed.png")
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
    return [table([*heads, "memory, GB"], rows), f"Ray Train was version {version('ray')}."]


def modes(options: Options) -> list[str]:
    """Relative to `average`, whose own speed is in the section `reference`."""
    runs = {name: [] for name in _MODES}
    for seed in range(options.repeats):
        for name, settings in _MODES.items():
            runs[name].append(
                fashion.run_shardfit(options.fashion, seed, f"training.max_epochs={options.epochs}", *settings)
            )
    rates, accuracies = ({name: [run[at] for run in runs[name]] for name in runs} for at in (0, 1))
    base_rate = median(rates["`average`"])
    base_accuracy = fmean(accuracies["`average`"])
    rows = [
        (
            name,
            spread([rate / base_rate for rate in rates[name]], ".2f"),
            f"{fmean(accuracies[name]) - base_accuracy:+.4f}",
        )
        for name in runs
    ]
    return [table(["run", "relative speed", "change in mean accuracy"], rows)]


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
            name if name == OURS else f"{name}, one epoch",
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
        f"H2O was version {version('h2o')}.",
    ]
