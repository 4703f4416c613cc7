"""The test error on the table suite after `tune` with its default space, beside that of the default config.

Run it as `PYTHONPATH=benchmarks python -m tuning DATA`.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import numpy as np
from quality import SUITE, TARGETS, Case, cpu_seconds

import shardfit

SMALLEST_FIRST = ["concrete", "credit_g", "insurance", "wine", "telco", "shoppers"]
IN_THIS_PROCESS = ["compute={engine: inline, device: cpu, threads: 1}", "tracking.report=false"]


def error_of(model: str, case: Case) -> float:
    found = shardfit.load(model).predict(case.test.drop(columns=case.target))
    if case.is_regression:
        return case.error(np.asarray(found.prediction))
    labels = range(case.train[case.target].nunique())
    return case.error(np.asarray(found[[f"probability_{label}" for label in labels]]))


def measure(name: str, seed: int, trials: int, data: Path, store: Path) -> dict[str, Any]:
    """The search never sees the test rows. Its first trial is the default run, so `cpu` includes that."""
    case = Case.load(name, data)
    started = cpu_seconds()
    case.train.to_csv(path := store / f"{name}.csv", index=False)
    task = {"type": "regression" if case.is_regression else "classification", "train": path, "target": case.target}
    config = {"name": name, "store": store, "seed": seed, "tasks": {"main": task}}
    default = shardfit.train(config, IN_THIS_PROCESS)
    default_cpu = cpu_seconds() - started
    tuned = shardfit.tune(config, [*IN_THIS_PROCESS, f"tune.trials={trials}"])
    return {
        "table": name,
        "seed": seed,
        "trials": trials,
        "default": error_of(default.model, case),
        "tuned": error_of(tuned.model, case),
        "default_cpu": default_cpu,
        "cpu": cpu_seconds() - started,
        "dev_scores": [trial.score for trial in tuned.trials],
        "states": Counter(trial.state for trial in tuned.trials),
        "best_trial": tuned.best_trial,
        "best": tuned.best,
    }


def show(runs: list[dict[str, Any]]) -> None:
    print("| table | default | tuned | tuned / default | pruned trials | CPU seconds: default, search |")
    print("|---" * 6 + "|")
    shares = []
    for name in dict.fromkeys(run["table"] for run in runs):
        own = [run for run in runs if run["table"] == name]
        default, tuned, *cpu = (fmean(run[key] for run in own) for key in ("default", "tuned", "default_cpu", "cpu"))
        pruned = fmean(run["states"].get("pruned", 0) for run in own)
        shares.append(tuned / default)
        print(f"| {name} | {default:.4g} | {tuned:.4g} | {shares[-1]:.3f} | {pruned:g} | {cpu[0]:.0f}, {cpu[1]:.0f} |")
    print(f"| geometric mean of {len(shares)} | | | {geometric_mean(shares):.3f} | | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tables/")
    parser.add_argument("--tables", nargs="+", choices=TARGETS, default=list(dict.fromkeys([*SMALLEST_FIRST, *SUITE])))
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--log", type=Path, help="a file that keeps each search's figures, to go on from after a stop")
    parser.add_argument("--store", type=Path, help="a folder to keep the trials in; a resumed search counts less CPU")
    given = parser.parse_args()
    runs = list(map(json.loads, given.log.read_text().splitlines())) if given.log and given.log.exists() else []
    wanted = [(name, seed, given.trials) for seed in range(given.seeds) for name in given.tables]
    done = {(run["table"], run["seed"], run["trials"]): run for run in runs}
    for case in (case for case in wanted if case not in done):
        with nullcontext(given.store) if given.store else tempfile.TemporaryDirectory() as store:
            Path(store).mkdir(parents=True, exist_ok=True)
            done[case] = measure(*case, given.data, Path(store))
        print(done[case], file=sys.stderr, flush=True)
        if given.log:
            given.log.write_text("".join(f"{json.dumps(run)}\n" for run in done.values()))
    show([done[case] for case in wanted])


if __name__ == "__main__":
    main()
