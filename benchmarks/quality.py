"""Test errors and CPU time on ten tables and Adult, beside CatBoost's and LightGBM's. All have their defaults."""

import argparse
import io
import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import numpy as np
import pandas as pd
import psutil
from real_tables import table
from sklearn import metrics
from sklearn.model_selection import RepeatedKFold

import shardfit

Splits = tuple[pd.DataFrame, pd.DataFrame]

ADULT_COLUMNS = (
    "age,workclass,fnlwgt,education,education_num,marital_status,occupation,relationship,race,sex,"
    "capital_gain,capital_loss,hours_per_week,native_country,income"
)
CLASSES = {"credit_default": "default", "credit_g": "default", "shoppers": "Revenue", "telco": "Churn"}
CLASSES |= {"letter": "letter"}
NUMBERS = {"diamonds": "price", "protein": "RMSD", "wine": "quality", "concrete": "strength", "insurance": "charges"}
SUITE = CLASSES | NUMBERS
TARGETS = SUITE | {"adult": "income"}


def adult(data: Path) -> Splits:
    def read(name: str, skip: int) -> pd.DataFrame:
        frame = pd.read_csv(data / "adult" / name, names=ADULT_COLUMNS.split(","), skiprows=skip, skipinitialspace=True)
        return frame.assign(income=frame["income"].str.rstrip("."))

    return read("adult.data", 0), read("adult.test", 1)


@dataclass(frozen=True)
class Case:
    """Classes are numbered from 0, so that every tool gives their probabilities in one order."""

    train: pd.DataFrame
    test: pd.DataFrame
    target: str
    is_regression: bool

    @classmethod
    def load(cls, name: str, data: Path) -> "Case":
        train, test = adult(data) if name == "adult" else table(name, data).values()
        text = pd.concat([train, test]).drop(columns="customerID", errors="ignore").to_csv(index=False)
        frame = pd.read_csv(io.StringIO(text), na_values=[" "], keep_default_na=False)
        target = TARGETS[name]
        if name not in NUMBERS:
            frame[target] = pd.factorize(frame[target], sort=True)[0]
        frame = frame.astype({each: "category" for each in frame if not pd.api.types.is_numeric_dtype(frame[each])})
        return cls(frame[: len(train)], frame[len(train) :], target, name in NUMBERS)

    def error(self, predicted: np.ndarray) -> float:
        truths = self.test[self.target]
        if self.is_regression:
            return float(metrics.root_mean_squared_error(truths, predicted))
        if predicted.shape[1] == 2:
            return float(1 - metrics.roc_auc_score(truths, predicted[:, 1]))
        return float(metrics.log_loss(truths, predicted))


def by_shardfit(case: Case, seed: int) -> np.ndarray:
    """Jobs run in this process, which gives the weights that workers would."""
    with tempfile.TemporaryDirectory() as scratch:
        case.train.to_csv(path := f"{scratch}/train.csv", index=False)
        task = {"type": "regression" if case.is_regression else "classification", "train": path, "target": case.target}
        config = {"name": "quality", "store": scratch, "seed": seed, "tasks": {"main": task}}
        result = shardfit.train(config, ["compute={engine: inline, device: cpu, threads: 1}", "tracking.report=false"])
        found = shardfit.load(result.model).predict(case.test.drop(columns=case.target))
    if case.is_regression:
        return np.asarray(found.prediction)
    return np.asarray(found[[f"probability_{label}" for label in range(case.train[case.target].nunique())]])


def by_catboost(case: Case, seed: int) -> np.ndarray:
    from catboost import CatBoostClassifier, CatBoostRegressor

    options = {"cat_features": list(case.train.select_dtypes("category")), "verbose": 0, "allow_writing_files": False}
    kind = CatBoostRegressor if case.is_regression else CatBoostClassifier
    return _fitted(kind(random_seed=seed, thread_count=1, **options), case)


def by_lightgbm(case: Case, seed: int) -> np.ndarray:
    from lightgbm import LGBMClassifier, LGBMRegressor

    kind = LGBMRegressor if case.is_regression else LGBMClassifier
    return _fitted(kind(random_state=seed, n_jobs=1, verbose=-1), case)


def _fitted(model: Any, case: Case) -> np.ndarray:
    model.fit(case.train.drop(columns=case.target), case.train[case.target])
    predict = model.predict if case.is_regression else model.predict_proba
    return np.asarray(predict(case.test.drop(columns=case.target)))


TOOLS: dict[str, Callable[[Case, int], np.ndarray]] = {
    "CatBoost": by_catboost,
    "LightGBM": by_lightgbm,
    "shardfit": by_shardfit,
}


def cpu_seconds() -> float:
    """Of this process and its children, such as the Prefect server."""
    return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children(recursive=True))


def measure(tool: str, name: str, seed: int, data: Path) -> dict[str, Any]:
    case = Case.load(name, data)
    started = cpu_seconds()
    predicted = TOOLS[tool](case, seed)
    return {"tool": tool, "table": name, "seed": seed, "cpu": cpu_seconds() - started, "error": case.error(predicted)}


def show(runs: list[dict[str, Any]]) -> None:
    """Errors and CPU seconds are means over the seeds."""

    def found(key: str, tool: str, name: str) -> list[float]:
        return [run[key] for run in runs if (run["tool"], run["table"]) == (tool, name)]

    def share(tool: str, name: str) -> float:
        return fmean(found("error", tool, name)) / fmean(found("error", "CatBoost", name))

    def row(*cells: str) -> None:
        print(f"| {' | '.join(cells)} |")

    row("table", *TOOLS, "LightGBM / CatBoost", "shardfit / CatBoost", f"CPU seconds: {', '.join(TOOLS)}")
    print("|---" * 7 + "|")
    for name in TARGETS:
        seeds = [error / found("error", "CatBoost", name)[0] for error in found("error", "shardfit", name)]
        row(
            name,
            *(f"{fmean(found('error', tool, name)):#.4g}".rstrip(".") for tool in TOOLS),
            f"{share('LightGBM', name):.3f}",
            f"{share('shardfit', name):.3f} ({min(seeds):.2f}-{max(seeds):.2f})",
            ", ".join(f"{fmean(found('cpu', tool, name)):.1f}" for tool in TOOLS),
        )
    row(
        "the ten without adult",
        *[""] * len(TOOLS),
        *(f"{geometric_mean(share(tool, name) for name in SUITE):.3f}" for tool in ("LightGBM", "shardfit")),
        ", ".join(f"{sum(fmean(found('cpu', tool, name)) for name in SUITE):.0f}" for tool in TOOLS),
    )


def cross_validate(name: str, data: Path) -> None:
    """Five folds of the training rows, twice over. A small table's test rows are too few to rank the tools."""
    whole = Case.load(name, data)
    folds = RepeatedKFold(n_splits=5, n_repeats=2, random_state=0).split(whole.train)
    cases = [replace(whole, train=whole.train.iloc[kept], test=whole.train.iloc[held]) for kept, held in folds]
    errors = {tool: np.array([case.error(fit(case, 0)) for case in cases]) for tool, fit in TOOLS.items()}
    for tool, found in errors.items():
        share = found.mean() / errors["CatBoost"].mean()
        shares = found / errors["CatBoost"]
        print(f"{tool}: {found.mean():.4g}, {share:.3f} of CatBoost's (folds {shares.min():.2f}-{shares.max():.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tables/ and adult/")
    parser.add_argument("--seeds", type=int, default=3, help="of shardfit; the others run once")
    parser.add_argument("--log", type=Path, help="a file that keeps each run's figures, to go on from after a stop")
    parser.add_argument("--cross-validate", choices=TARGETS, help="compare the tools on this table's training rows")
    given = parser.parse_args()
    if given.cross_validate:
        cross_validate(given.cross_validate, given.data)
        return
    runs = list(map(json.loads, given.log.read_text().splitlines())) if given.log and given.log.exists() else []
    done = {(run["tool"], run["table"], run["seed"]) for run in runs}
    for tool in TOOLS:
        for seed in range(given.seeds if tool == "shardfit" else 1):
            for name in (name for name in TARGETS if (tool, name, seed) not in done):
                runs.append(measure(tool, name, seed, given.data))
                print(runs[-1], file=sys.stderr, flush=True)
                if given.log:
                    given.log.write_text("".join(f"{json.dumps(run)}\n" for run in runs))
    if given.seeds:
        show(runs)


if __name__ == "__main__":
    main()
