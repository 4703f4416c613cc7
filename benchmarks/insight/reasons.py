"""Set the reasons of default models beside exact Shapley values, whose background is 200 real training rows."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

os.environ.update(DO_NOT_TRACK="1", PREFECT_LOGGING_LEVEL="CRITICAL")
sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))

import numpy as np
import pandas as pd
from oracles import effects_by_column, exact_shapley

import shardfit

ROWS = 40
BACKGROUND_ROWS = 200
# The task's type, its target, and its inputs.
TABLES = {
    "insurance": ("regression", "charges", ["age", "sex", "bmi", "children", "smoker", "region"]),
    "telco": ("classification", "Churn", ["tenure", "InternetService", "Contract", "PaymentMethod", "MonthlyCharges"]),
}


def measure(name: str, data: Path, folder: Path) -> None:
    task_type, target, inputs = TABLES[name]
    table = pd.read_csv(data / "tables" / f"{name}.csv.gz")[[*inputs, target]].sample(frac=1, random_state=0)
    table[ROWS:].to_csv(folder / "train.csv", index=False)
    task = {"type": task_type, "train": str(folder / "train.csv"), "target": target}
    quick = {"compute": {"engine": "inline"}, "tracking": {"report": False}}
    model = shardfit.load(shardfit.train({"name": name, "store": str(folder), "tasks": {name: task}, **quick}).model)
    model.warn = lambda _: None
    rows = table[:ROWS][inputs]
    found = model.predict(rows, reasons=len(inputs))
    (output,) = set(found.explained)
    effects = effects_by_column(found)[inputs]
    exact = exact_shapley(lambda mixed: model.predict(mixed)[output], rows, table[-BACKGROUND_ROWS:])
    cells = [
        np.corrcoef(effects.to_numpy().ravel(), exact.to_numpy().ravel())[0, 1],
        (effects - exact).abs().to_numpy().mean() / exact.abs().to_numpy().mean(),
        (found.reason_1 == exact.abs().idxmax(axis=1)).mean(),
        (effects.sum(axis=1) + found.typical - found[output]).abs().max() / found[output].std(),
    ]
    print(f"| {name} | {' | '.join(f'{each:.3g}' for each in cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tables/")
    data = parser.parse_args().data
    print(
        "| table | correlation | mean error / mean effect | same first reason | worst gap of the sum, in deviations |"
    )
    print("|---" * 5 + "|")
    for name in TABLES:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, data, Path(scratch))


if __name__ == "__main__":
    main()
