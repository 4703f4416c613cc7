"""Four data sets, each cut into five nights, and the means to change their rows."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

Rows = pd.DataFrame
Change = Callable[[Rows], Rows]

PART = "_part"  # The night on which a row arrived. It is never written.
TONIGHT = 4
SETTINGS = {
    "compute": {"engine": "inline"},
    "parallel": {"replicas": 1, "shards_per_epoch": 1},
    "tracking": {"report": False, "artifacts": False},
}
TABLE = {"model": {"hidden": [64, 64]}, "training": {"max_epochs": 8}}
SMALL_TABLE = {"model": {"hidden": [64, 64]}, "training": {"max_epochs": 40}}
TEXT = {
    "model": {"encoder": {"ngram_size": 48}},
    "training": {"max_epochs": 4},
}
LOW = "<=50K"
HIGH = ">50K"
ADULT = [
    "age",
    "workclass",
    "fnlwgt",
    "education",
    "school_years",
    "marital",
    "occupation",
    "relationship",
    "race",
    "sex",
    "gain",
    "loss",
    "hours",
    "country",
    "income",
]


@dataclass(frozen=True)
class Data:
    """The rows of five nights, and clean rows that no night sees."""

    rows: Rows
    clean: Rows
    task: dict[str, str]
    settings: dict[str, Any]
    one_file: bool = False


@dataclass(frozen=True)
class Night:
    """A change to the new rows, or to all rows of a history that is exported again."""

    data: str
    scope: str
    name: str
    change: Change


def chance(rows: Rows, share: float) -> np.ndarray:
    return np.random.default_rng(1).random(len(rows)) < share


def put(rows: Rows, where: Any, **values: Any) -> Rows:
    return rows.assign(**{name: rows[name].mask(where, value) for name, value in values.items()})


def shuffled(column: pd.Series) -> pd.Series:
    return column.sample(frac=1, random_state=2).set_axis(column.index)


def stacked(*parts: Rows) -> Rows:
    return pd.concat(parts, ignore_index=True)


def load_data(folder: Path) -> dict[str, Data]:
    """Give each data set four old nights, tonight and clean rows. No published test split is read."""

    def table(name: str) -> Rows:
        return pd.read_csv(folder / "tables" / f"{name}.csv.gz", keep_default_na=False)

    def split(rows: Rows, old: int, new: int, clean: int) -> tuple[Rows, Rows]:
        rows = rows.reset_index(drop=True)
        parts = np.minimum(np.arange(old + new) * TONIGHT // old, TONIGHT)
        return rows[: old + new].assign(**{PART: parts}), rows[old + new : old + new + clean]

    def without_test(rows: Rows) -> Rows:
        return rows.iloc[np.random.default_rng(0).permutation(len(rows))[len(rows) // 5 :]]

    adult = pd.read_csv(folder / "adult" / "adult.data", names=ADULT, skipinitialspace=True, na_values=["?"])
    adult = adult.sample(frac=1, random_state=0)
    insurance = without_test(table("insurance"))
    traffic = table("traffic").drop_duplicates("date_time").rename(columns={"traffic_volume": "volume"})
    traffic = traffic.astype({"volume": float})[-5224:]
    banking = pd.read_csv(folder / "banking77" / "train.csv").sample(frac=1, random_state=0)
    text = {"type": "text", "target": "category", "text": "text"}
    return {
        "adult": Data(*split(adult, 4000, 1000, 4000), {"type": "classification", "target": "income"}, TABLE, True),
        "insurance": Data(*split(insurance, 640, 160, 271), {"type": "regression", "target": "charges"}, SMALL_TABLE),
        "traffic": Data(*split(traffic, 4000, 720, 504), {"type": "regression", "target": "volume"}, TABLE),
        "banking77": Data(*split(banking, 3600, 900, 2000), text, TEXT),
    }
