"""Count how many of 40 broken nights put a model into use that is over 5% worse on clean rows."""

import argparse
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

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
TEXT = {
    "model": {"encoder": {"ngram_size": 48}},
    "training": {"max_epochs": 4},
}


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


def swapped(rows: Rows, one: str, other: str) -> Rows:
    return rows.assign(**{one: rows[other], other: rows[one]})


def fifth_misaligned(rows: Rows) -> Rows:
    return put(rows, np.arange(len(rows)) % 1000 >= 800, price=rows.price.shift(1))


def in_utc(rows: Rows) -> Rows:
    time = pd.to_datetime(rows.dteday) + pd.to_timedelta(rows.hr + 5, unit="h")
    return rows.assign(dteday=time.dt.strftime("%Y-%m-%d"), hr=time.dt.hour)


def categories_renumbered(rows: Rows) -> Rows:
    names = sorted(rows.category.unique())[-20:]
    return rows.assign(category=rows.category.replace(dict(zip(names, names[1:] + names[:1], strict=True))))


def month_later(rows: Rows) -> Rows:
    stays = (rows.Churn == "No") & (rows[PART] < TONIGHT)
    rows = put(rows, stays, tenure=rows.tenure + 1, TotalCharges=(rows.TotalCharges + rows.MonthlyCharges).round(2))
    return put(rows, stays & chance(rows, 0.01), Churn="Yes")


# fmt: off
BROKEN = [
    Night("diamonds", "new", "one supplier in three quotes in another currency (x 0.6)",
          lambda r: put(r, chance(r, 1 / 3), price=r.price * 0.6)),
    Night("diamonds", "all", "20% tax is added to the price",
          lambda r: r.assign(price=r.price * 1.2)),
    Night("diamonds", "all", "COALESCE gives price 0 where a join misses 12%",
          lambda r: put(r, chance(r, 0.12), price=0)),
    Night("diamonds", "all", "a narrower column type caps the price at 9,999",
          lambda r: r.assign(price=r.price.clip(upper=9999))),
    Night("diamonds", "all", "a WHERE left from debugging keeps carat <= 1",
          lambda r: r[r.carat <= 1]),
    Night("diamonds", "all", "a cast to integer truncates carat and the sizes",
          lambda r: r.astype(dict.fromkeys(["carat", "x", "y", "z"], int))),
    Night("diamonds", "new", "a spreadsheet sort moves the price column alone",
          lambda r: r.assign(price=np.sort(r.price))),
    Night("diamonds", "all", "paging slips: the last fifth of each page has the previous row's price",
          fifth_misaligned),
    Night("diamonds", "all", "a rebuilt lookup table reverses the clarity grades",
          lambda r: r.assign(clarity=r.clarity.replace(
              {"I1": "IF", "IF": "I1", "SI2": "VVS1", "VVS1": "SI2", "SI1": "VVS2", "VVS2": "SI1"}))),
    Night("diamonds", "new", "a thousands separator cuts prices from 10,000 up to two digits",
          lambda r: put(r, r.price >= 10000, price=r.price // 1000)),
    Night("diamonds", "all", "a join to the price history adds an old, lower price for 40%",
          lambda r: stacked(r, r[chance(r, 0.4)].assign(price=lambda old: old.price * 0.5))),
    Night("diamonds", "new", "a load test leaves 300 made-up rows",
          lambda r: stacked(r, r.apply(np.random.default_rng(4).choice, size=300))),
    Night("telco", "new", "labels are not in yet, and default to No",
          lambda r: r.assign(Churn="No")),
    Night("telco", "new", "the label means retained instead of churned",
          lambda r: r.assign(Churn=r.Churn.map({"Yes": "No", "No": "Yes"}))),
    Night("telco", "all", "a retention job purges 70% of former customers",
          lambda r: r[~((r.Churn == "Yes") & chance(r, 0.7))]),
    Night("telco", "all", "a join to tickets repeats each churner three times",
          lambda r: stacked(r, r[r.Churn == "Yes"], r[r.Churn == "Yes"])),
    Night("telco", "all", "closing an account sets its monthly charge to 0",
          lambda r: put(r, r.Churn == "Yes", MonthlyCharges=0)),
    Night("telco", "all", "a new column, filled for 60% of churners, leaks the label",
          lambda r: r.assign(ExitSurvey=np.where((r.Churn == "Yes") & chance(r, 0.6), "sent", "none"))),
    Night("telco", "all", "churn among fibre customers is in a table that the query misses",
          lambda r: put(r, r.InternetService == "Fiber optic", Churn="No")),
    Night("telco", "all", "ids are issued anew, and 30% of labels join to the wrong customer",
          lambda r: put(r, chance(r, 0.3), Churn=shuffled(r.Churn)).assign(customerID="C-" + r.customerID)),
    Night("telco", "all", "the contract service is down, and the default is served",
          lambda r: r.assign(Contract="Month-to-month", tenure=0)),
    Night("telco", "new", "a UNION lists the two charges in the other order",
          lambda r: swapped(r, "MonthlyCharges", "TotalCharges")),
    Night("telco", "all", "a billing migration marks half of the cheque payers as churned",
          lambda r: put(r, (r.PaymentMethod == "Mailed check") & chance(r, 0.5), Churn="Yes")),
    Night("bike", "new", "the clock changes to UTC",
          in_utc),
    Night("bike", "all", "hours are formatted on a 12-hour clock",
          lambda r: r.assign(hr=(r.hr + 11) % 12 + 1)),
    Night("bike", "new", "the counter reports a running total for the day",
          lambda r: r.assign(cnt=r.groupby("dteday").cnt.cumsum())),
    Night("bike", "new", "40% of stations stop reporting",
          lambda r: r.assign(cnt=(r.cnt * 0.6).round())),
    Night("bike", "new", "the counter sticks for the last ten days",
          lambda r: put(r, np.arange(len(r)) >= len(r) - 240, cnt=r.cnt.iloc[-241])),
    Night("bike", "all", "an 8-bit counter wraps around",
          lambda r: r.assign(cnt=r.cnt % 256)),
    Night("bike", "all", "a window function takes the next hour's count",
          lambda r: r.assign(cnt=r.cnt.shift(-1).ffill())),
    Night("bike", "new", "the thermometer sends -999 for one reading in ten",
          lambda r: put(r, chance(r, 0.1), temp=-999, atemp=-999)),
    Night("bike", "all", "an inner join to the office calendar drops days off",
          lambda r: r[r.workingday == 1]),
    Night("bike", "new", "daily subtotals from a ROLLUP land among the rows",
          lambda r: stacked(r, r.assign(cnt=r.groupby("dteday").cnt.transform("sum"))[r.hr == 0])),
    Night("bike", "all", "a downsampled archive gives means of six hours",
          lambda r: r.assign(cnt=r.groupby([r.dteday, r.hr // 6]).cnt.transform("mean").round())),
    Night("banking77", "all", "VARCHAR(25) cuts the texts",
          lambda r: r.assign(text=r.text.str[:25])),
    Night("banking77", "new", "the labelling tool keeps its preselected class for 40%",
          lambda r: put(r, chance(r, 0.4), category="card_arrival")),
    Night("banking77", "all", "an edit to the label list moves 20 classes by one",
          categories_renumbered),
    Night("banking77", "all", "the agent's tag is appended to the text",
          lambda r: r.assign(text=r.text + " [" + r.category.str.replace("_", " ") + "]")),
    Night("banking77", "new", "half of the texts are replaced by an automatic reply",
          lambda r: put(r, chance(r, 0.5), text="Thank you for your message. We will get back to you soon.")),
    Night("banking77", "all", "a change of permissions hides the card team's tickets",
          lambda r: r[~r.category.str.startswith("card")]),
]
# fmt: on


def load_data(folder: Path) -> dict[str, Data]:
    """Give each data set four old nights, tonight and clean rows. No published test split is read."""

    def table(name: str) -> Rows:
        return pd.read_csv(folder / "tables" / f"{name}.csv.gz", na_values=[" "])

    def split(rows: Rows, old: int, new: int, clean: int) -> tuple[Rows, Rows]:
        rows = rows.reset_index(drop=True)
        parts = np.minimum(np.arange(old + new) * TONIGHT // old, TONIGHT)
        return rows[: old + new].assign(**{PART: parts}), rows[old + new : old + new + clean]

    def without_test(rows: Rows) -> Rows:
        return rows.iloc[np.random.default_rng(0).permutation(len(rows))[len(rows) // 5 :]]

    diamonds = without_test(table("diamonds")).astype({"price": float})
    telco = without_test(table("telco"))
    bike = table("bike").drop(columns=["instant", "casual", "registered"]).astype({"cnt": float})[9600:]
    banking = pd.read_csv(folder / "banking77" / "train.csv").sample(frac=1, random_state=0)
    text = {"type": "text", "target": "category", "text": "text"}
    return {
        "diamonds": Data(*split(diamonds, 4000, 1000, 4000), {"type": "regression", "target": "price"}, TABLE),
        "telco": Data(*split(telco, 3400, 800, 1400), {"type": "classification", "target": "Churn"}, TABLE, True),
        "bike": Data(*split(bike, 4000, 720, 504), {"type": "regression", "target": "cnt"}, TABLE),
        "banking77": Data(*split(banking, 3600, 900, 2000), text, TEXT),
    }


def with_typos(data: Data) -> Rows:
    """Give 1% of the old rows a wrong label, so that there is something to correct."""
    rows, target = data.rows, data.task["target"]
    wrong = (np.arange(len(rows)) % 100 == 50) & (rows[PART] < TONIGHT)
    other = rows[target].map({"Yes": "No", "No": "Yes"}) if target == "Churn" else shuffled(rows[target])
    return put(rows, wrong, **{target: other})


def harmless(name: str, data: Data) -> list[Night]:
    nights = [
        Night(name, "all", "rows in another order", lambda r: r.sample(frac=1, random_state=3)),
        Night(name, "all", "2% of rows erased", lambda r: r[~chance(r, 0.02)]),
        Night(name, "all", "1% of labels corrected", lambda _: data.rows),
        Night(name, "all", "a sliding window", lambda r: r[r[PART] > 0]),
    ]
    return nights + ([Night(name, "all", "the snapshot ticks on by a month", month_later)] if name == "telco" else [])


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
    parser.add_argument("data", type=Path, help="the folder that holds tables/ and banking77/")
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
