"""Test scores with default settings on Adult, white wine and penguins, for seeds 0, 1 and 2."""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import pandas as pd
from command import train

Splits = tuple[pd.DataFrame, pd.DataFrame]

ADULT_COLUMNS = (
    "age,workclass,fnlwgt,education,education_num,marital_status,occupation,relationship,race,sex,"
    "capital_gain,capital_loss,hours_per_week,native_country,income"
)


def adult(data: Path) -> Splits:
    def read(name: str, skip: int) -> pd.DataFrame:
        frame = pd.read_csv(data / "adult" / name, names=ADULT_COLUMNS.split(","), skiprows=skip, skipinitialspace=True)
        return frame.assign(income=frame["income"].str.rstrip("."))

    return read("adult.data", 0), read("adult.test", 1)


def every_fifth_held_out(frame: pd.DataFrame) -> Splits:
    return frame[frame.index % 5 != 0], frame[frame.index % 5 == 0]


def wine(data: Path) -> Splits:
    return every_fifth_held_out(pd.read_csv(data / "wine_quality" / "winequality-white.csv", sep=";"))


def penguins(data: Path) -> Splits:
    return every_fifth_held_out(pd.read_csv(data / "penguins" / "penguins.csv"))


@dataclass(frozen=True)
class Case:
    load: Callable[[Path], Splits]
    type: str
    target: str
    goals: dict[str, str]


CASES = {
    "adult": Case(adult, "classification", "income", {"accuracy": ">= 0.862", "auc": ">= 0.915"}),
    "wine": Case(wine, "regression", "quality", {"rmse": "<= 0.69"}),
    "penguins": Case(penguins, "classification", "species", {"accuracy": ">= 0.95"}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with adult/, wine_quality/ and penguins/")
    data = parser.parse_args().data
    print("| data | metric | goal | seed 0 | seed 1 | seed 2 | median |\n|---|---|---|---|---|---|---|")
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            for split, frame in zip(("train", "test"), case.load(data), strict=True):
                frame.to_csv(Path(scratch, f"{split}.csv"), index=False)
            task = {"type": case.type, "train": "train.csv", "test": "test.csv", "target": case.target}
            runs = [train(Path(scratch), {"name": name, "tasks": {name: task}}, f"seed={seed}") for seed in range(3)]
        for metric, goal in case.goals.items():
            scores = [run["metrics"][name]["test"][metric] for run in runs]
            figures = " | ".join(f"{score:.4f}" for score in [*scores, median(scores)])
            print(f"| {name} | {metric} | {goal} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
