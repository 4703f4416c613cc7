"""Count how many of 40 broken nights put a model into use that is over 5% worse on clean rows."""

import argparse
import base64
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

# isort: split
import shardfit

Rows = pd.DataFrame
Change = Callable[[Rows], Rows]

WORSE = 1.05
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
LOW, HIGH = "<=50K", ">50K"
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


def fields_shifted(rows: Rows) -> Rows:
    names = ADULT[1:-1]
    moved = {name: rows[before].astype(object) for before, name in pairwise(names)}
    return put(rows.astype(dict.fromkeys(names, object)), chance(rows, 0.3), **moved)


def labelled_by_rule(rows: Rows) -> Rows:
    guess = pd.Series(np.where(rows.school_years >= 13, HIGH, LOW), index=rows.index)
    return put(rows, chance(rows, 0.5), income=guess)


def anonymised(rows: Rows) -> Rows:
    names = ["age", "marital", "relationship", "race", "sex", "education", "school_years"]
    return rows.assign(**{name: shuffled(rows[name]) for name in names})


def as_instalments(rows: Rows) -> Rows:
    return stacked(*(rows.assign(charges=rows.charges * share) for share in (0.5, 0.3, 0.2)))


def standardised(rows: Rows) -> Rows:
    return rows.assign(**{name: (rows[name] - rows[name].mean()) / rows[name].std() for name in ("age", "bmi")})


def retimed(rows: Rows, change: Callable[[pd.Series], pd.Series]) -> Rows:
    return rows.assign(date_time=change(pd.to_datetime(rows.date_time)).dt.strftime("%Y-%m-%d %H:%M:%S"))


def hour(rows: Rows) -> pd.Series:
    return pd.to_datetime(rows.date_time).dt.hour


def day_and_month_swapped(rows: Rows) -> Rows:
    return retimed(
        rows, lambda time: pd.to_datetime(time.astype(str), format="%Y-%d-%m %X", errors="coerce").fillna(time)
    )


def gaps_interpolated(rows: Rows) -> Rows:
    lost = np.arange(len(rows)) % 240 >= 150
    return rows.assign(volume=rows.volume.mask(lost).interpolate().round())


def one_sunday(rows: Rows) -> Rows:
    sundays = rows[pd.to_datetime(rows.date_time).dt.dayofweek == 6]
    return rows.assign(volume=hour(rows).map(sundays.groupby(hour(sundays)).volume.first()))


def hours_sorted_as_text(rows: Rows) -> Rows:
    keys = rows.date_time.str[:10] + " " + hour(rows).astype(str)
    return rows.assign(volume=rows.volume[keys.sort_values().index].to_numpy())


def with_noise(rows: Rows) -> Rows:
    noise = np.random.default_rng(5).normal(0, 1500, len(rows))
    return rows.assign(volume=(rows.volume + noise).clip(lower=0).round())


def labelled_by_keyword(rows: Rows) -> Rows:
    rules = {"card": "card_not_working", "transfer": "failed_transfer", "top": "top_up_failed", "cash": "atm_support"}
    for word, category in rules.items():
        rows = put(rows, rows.text.str.contains(word), category=category)
    return rows


def one_row_per_word(rows: Rows) -> Rows:
    return rows.assign(text=rows.text.str.split().str[:4]).explode("text", ignore_index=True)


def month_later(rows: Rows) -> Rows:
    old = rows[PART] < TONIGHT
    rows = put(rows, old & (np.arange(len(rows)) % 12 == 0), age=rows.age + 1)
    return put(rows, old & chance(rows, 0.01), income=HIGH)


# fmt: off
BROKEN = [
    Night("adult", "new", "a second source ends its labels with a full stop",
          lambda r: put(r, chance(r, 0.5), income=r.income + ".")),
    Night("adult", "new", "a stray delimiter moves the fields of 30% one column to the right",
          fields_shifted),
    Night("adult", "new", "a retry loop writes one page of 20 rows 50 times",
          lambda r: stacked(r, *[r[:20]] * 50)),
    Night("adult", "new", "a late dimension table leaves all but age and the label empty",
          lambda r: r.assign(**dict.fromkeys(ADULT[1:-1]))),
    Night("adult", "new", "a form sends the year of birth as the age",
          lambda r: r.assign(age=1994 - r.age)),
    Night("adult", "all", "a backfill overwrites half of the labels with a rule of thumb",
          labelled_by_rule),
    Night("adult", "all", "a lookup on a key that is not unique returns the first match's label",
          lambda r: r.assign(income=r.groupby(["age", "education", "sex"]).income.transform("first"))),
    Night("adult", "all", "an anonymiser swaps personal details between people",
          anonymised),
    Night("adult", "all", "a rebuilt view lacks four columns",
          lambda r: r.drop(columns=["gain", "loss", "marital", "relationship"])),
    Night("adult", "all", "a forward fill carries each positive label to the next row",
          lambda r: put(r, r.income.shift(1) == HIGH, income=HIGH)),
    Night("adult", "all", "the upload is cut off after an eighth of the file",
          lambda r: r[: len(r) // 8]),
    Night("insurance", "new", "reversals land as negative copies of 30% of the claims",
          lambda r: stacked(r, r[chance(r, 0.3)].assign(charges=lambda claims: -claims.charges))),
    Night("insurance", "new", "the grain changes from one row a claim to one an instalment",
          as_instalments),
    Night("insurance", "new", "hand entry drops the decimal point from 3% of the charges",
          lambda r: put(r, chance(r, 0.03), charges=(r.charges * 100).round())),
    Night("insurance", "new", "a YAML parser turns yes and no into booleans",
          lambda r: r.assign(smoker=r.smoker.map({"yes": "True", "no": "False"}))),
    Night("insurance", "new", "a change of locale writes bmi with a decimal comma",
          lambda r: r.assign(bmi=r.bmi.astype(str).str.replace(".", ","))),
    Night("insurance", "all", "a cleaning step drops charges outside 1.5 interquartile ranges",
          lambda r: r[r.charges <= 2.5 * r.charges.quantile(0.75) - 1.5 * r.charges.quantile(0.25)]),
    Night("insurance", "all", "an upstream step already standardises age and bmi",
          standardised),
    Night("insurance", "all", "the charges of a family are divided per head",
          lambda r: r.assign(charges=r.charges / (1 + r.children))),
    Night("insurance", "all", "a join to the current profile shows 40% of the smokers as having quit",
          lambda r: put(r, chance(r, 0.4), smoker="no")),
    Night("traffic", "new", "the parser swaps day and month where it can",
          day_and_month_swapped),
    Night("traffic", "new", "rows are stamped with the time of their 8-hourly load",
          lambda r: retimed(r, lambda time: time.dt.ceil("8h"))),
    Night("traffic", "new", "the weather feed changes from kelvin to Celsius",
          lambda r: r.assign(temp=r.temp - 273.15)),
    Night("traffic", "new", "the detector's battery is flat from 18:00 to 06:00, and it counts nothing",
          lambda r: put(r, ~hour(r).between(6, 17), volume=0)),
    Night("traffic", "new", "a loose cable adds noise to the counts",
          with_noise),
    Night("traffic", "new", "a stale cache serves one Sunday's counts every day",
          one_sunday),
    Night("traffic", "new", "the detector loses sensitivity, from 100% to 50% over the month",
          lambda r: r.assign(volume=(r.volume * np.linspace(1, 0.5, len(r))).round())),
    Night("traffic", "all", "a cast to DATE sets every time to midnight",
          lambda r: retimed(r, lambda time: time.dt.normalize())),
    Night("traffic", "all", "lost archive blocks are filled by linear interpolation",
          gaps_interpolated),
    Night("traffic", "all", "a missing station filter mixes in a side road",
          lambda r: stacked(r, r[chance(r, 0.3)].assign(volume=lambda side: (side.volume * 0.15).round()))),
    Night("traffic", "all", "a job that is not idempotent differences the counts a second time",
          lambda r: r.assign(volume=r.volume.diff().fillna(0))),
    Night("traffic", "all", "each day's hours are sorted as text (0, 1, 10, 11 ...) and joined by position",
          hours_sorted_as_text),
    Night("banking77", "new", "the message bodies arrive in base64",
          lambda r: r.assign(text=r.text.map(lambda text: base64.b64encode(text.encode()).decode()))),
    Night("banking77", "new", "a keyword bot labels the tickets instead of the agents",
          labelled_by_keyword),
    Night("banking77", "new", "the labelling tool exports display names instead of class ids",
          lambda r: r.assign(category=r.category.str.replace("_", " ").str.title())),
    Night("banking77", "new", "an explode on the wrong column gives a row for each of the first four words",
          one_row_per_word),
    Night("banking77", "all", "an eager redactor masks each word of six letters or more",
          lambda r: r.assign(text=r.text.str.replace(r"\w{6,}", "[REDACTED]", regex=True))),
    Night("banking77", "all", "a buffer that is never cleared prepends the two previous messages",
          lambda r: r.assign(text=(r.text.shift(2) + " " + r.text.shift(1) + " ").fillna("") + r.text)),
    Night("banking77", "all", "a join on the label's first word gives 40% the first class of their family",
          lambda r: put(r, chance(r, 0.4),
                        category=r.groupby(r.category.str.split("_").str[0]).category.transform("min"))),
    Night("banking77", "all", "deduplication on the first ten characters keeps one of each opening",
          lambda r: r[~r.text.str[:10].duplicated()]),
]
# fmt: on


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


def with_typos(data: Data) -> Rows:
    """Give 1% of the old rows a wrong label, so that there is something to correct."""
    rows, target = data.rows, data.task["target"]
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
    scores = shardfit.load(project / "config.json").evaluate(str(project / "clean.csv"))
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
    old, new = rows[rows[PART] < TONIGHT], rows[rows[PART] == TONIGHT]
    export(night.change(rows) if night.scope == "all" else stacked(old, night.change(new)), data, project)
    try:
        result = shardfit.retrain(project / "config.json")
    except shardfit.InputError as stop:
        return "stopped", str(stop)
    return result.decision, result.reason


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds adult/, tables/ and banking77/")
    outcomes: dict[str, Counter[str]] = {kind: Counter() for kind in ("broken", "control", "harmless")}
    worse: Counter[str] = Counter()
    data_sets = load_data(parser.parse_args().data)
    print("| data | kind | rows | night | outcome | error ratio | reason |\n|---|---|---|---|---|---|---|")
    for name, data in data_sets.items():
        nights = [("control", Night(name, "new", "a clean night", lambda r: r))]
        nights += [("broken", night) for night in BROKEN if night.data == name]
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
