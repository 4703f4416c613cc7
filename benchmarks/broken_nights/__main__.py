"""Count how many broken nights put a model into use that is over 5% worse on clean rows."""

import argparse
import json
import math
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from blind_faults import BLIND
from data_sets import (
    HIGH,
    LOW,
    PART,
    SETTINGS,
    TONIGHT,
    Data,
    Night,
    Rows,
    chance,
    load_data,
    put,
    shuffled,
    stacked,
)
from faults import BROKEN
from more_faults import MORE_BROKEN

import shardfit

WORSE = 1.05


def month_later(rows: Rows) -> Rows:
    old = rows[PART] < TONIGHT
    rows = put(rows, old & (np.arange(len(rows)) % 12 == 0), age=rows.age + 1)
    return put(rows, old & chance(rows, 0.01), income=HIGH)


def with_typos(data: Data) -> Rows:
    """Give 1% of the old rows a wrong label, so that there is something to correct."""
    rows = data.rows
    target = data.task["target"]
    wrong = (np.arange(len(rows)) % 100 == 50) & (rows[PART] < TONIGHT)
    other = rows[target].map({LOW: HIGH, HIGH: LOW}) if target == "income" else shuffled(rows[target])
    return put(rows, wrong, **{target: other})


def harmless(name: str, data: Data) -> list[Night]:
    nights = [
        Night(name, "all", "rows in another order", lambda r: r.sample(frac=1, random_state=3)),
        Night(name, "all", "2% of rows erased", lambda r: r[~chance(r, 0.02)]),
        Night(name, "all", "1% of labels corrected", lambda _: data.rows),
        Night(name, "all", "a sliding window", lambda r: r[r[PART] > 0]),
    ]
    return nights + ([Night(name, "all", "the snapshot ticks on by a month", month_later)] if name == "adult" else [])


def export(rows: Rows, data: Data, project: Path) -> None:
    folder = project / "data"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for part, some in [(0, rows)] if data.one_file else rows.groupby(PART):
        some.drop(columns=PART).to_csv(folder / f"part-{part}.csv", index=False, float_format="%.10g")


def error(project: Path, data: Data) -> float:
    """Score the model in use on the clean rows. A column that only a fault has added is empty there."""
    added = [name for name in pd.read_csv(max((project / "data").iterdir()), nrows=0) if name not in data.clean]
    data.clean.assign(**dict.fromkeys(added)).to_csv(project / "clean.csv", index=False)
    try:
        scores = shardfit.load(project / "config.json").evaluate(str(project / "clean.csv"))
    except shardfit.InputError:
        # A model that refuses the clean rows is as bad as can be.
        return math.inf
    return scores["rmse" if data.task["type"] == "regression" else "loss"]


def first_night(data: Data, project: Path) -> float:
    rows = with_typos(data)
    export(rows[rows[PART] < TONIGHT], data, project)
    config = {"name": "model", "tasks": {"task": {**data.task, "train": "data/*.csv"}}, **SETTINGS, **data.settings}
    (project / "config.json").write_text(json.dumps(config))
    shardfit.retrain(project / "config.json")
    return error(project, data)


def next_night(night: Night, data: Data, project: Path) -> tuple[str, str]:
    rows = with_typos(data)
    old = rows[rows[PART] < TONIGHT]
    new = rows[rows[PART] == TONIGHT]
    export(night.change(rows) if night.scope == "all" else stacked(old, night.change(new)), data, project)
    try:
        result = shardfit.retrain(project / "config.json")
    except shardfit.InputError as stop:
        return "stopped", str(stop)
    return result.decision, result.reason


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds adult/, tables/ and banking77/")
    outcomes: dict[str, Counter[str]] = {kind: Counter() for kind in ("blind", "broken", "control", "harmless")}
    worse: Counter[str] = Counter()
    data_sets = load_data(parser.parse_args().data)
    print("| data | kind | rows | night | outcome | error ratio | reason |\n|---|---|---|---|---|---|---|")
    for name, data in data_sets.items():
        nights = [("control", Night(name, "new", "a clean night", lambda r: r))]
        nights += [("blind", night) for night in BLIND if night.data == name]
        nights += [("broken", night) for night in BROKEN + MORE_BROKEN if night.data == name]
        nights += [("harmless", night) for night in harmless(name, data)]
        with tempfile.TemporaryDirectory() as folder:
            champion = Path(folder) / "champion"
            before = first_night(data, champion)
            for number, (kind, night) in enumerate(nights):
                project = shutil.copytree(champion, Path(folder) / str(number))
                outcome, reason = next_night(night, data, project)
                ratio = error(project, data) / before
                outcomes[kind][outcome] += 1
                worse[kind] += ratio > WORSE
                reason = " ".join(reason.replace(f"{project}{os.sep}", "").replace("|", "/").split())
                cells = [name, kind, night.scope, night.name, outcome, f"{ratio:.3f}", reason]
                print(f"| {' | '.join(cells)} |", flush=True)
    print()
    for kind, counts in outcomes.items():
        listed = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
        print(f"- {kind}: {listed}. {worse[kind]} of {counts.total()} promoted a model that is over 5% worse.")


if __name__ == "__main__":
    main()
