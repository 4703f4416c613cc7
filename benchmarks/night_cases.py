"""The ordinary and the broken nights that nights.py replays, on public data sets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from quality import adult

Files = dict[str, pd.DataFrame]
Change = Callable[[pd.DataFrame], pd.DataFrame]
Night = Callable[[Files, pd.DataFrame], Files]
"""From the champion's files and a clean new one, to that night's files."""


@dataclass(frozen=True)
class Team:
    """A champion is trained on `files`. Each night starts from it, and each of `sequel` from the night before."""

    task: dict
    files: Files
    new: pd.DataFrame
    later: pd.DataFrame
    ordinary: dict[str, Night]
    broken: dict[str, Night]
    sequel: dict[str, Files] = field(default_factory=dict)


def newest(change: Change = lambda rows: rows) -> Night:
    return lambda files, new: files | {"new": change(new)}


def everywhere(change: Change) -> Night:
    return lambda files, new: {name: change(rows) for name, rows in (files | {"new": new}).items()}


def appended(change: Change) -> Night:
    """To the last file, whose old rows hide the change."""
    return lambda files, new: files | {max(files): pd.concat([files[max(files)], change(new[: len(new) // 4])])}


def sliding(files: Files, new: pd.DataFrame) -> Files:
    return dict(list(files.items())[1:]) | {"new": new}


def vanishing(files: Files, new: pd.DataFrame) -> Files:
    return dict(list(files.items())[-max(len(files) // 9, 1) :])


def times(column: str, factor: float, offset: float = 0) -> Change:
    return lambda rows: rows.assign(**{column: rows[column] * factor + offset})


def set_to(column: str, value: object, share: float = 1) -> Change:
    return lambda rows: rows.assign(**{column: rows[column].mask(_draws(rows) < share, value)})


def swapped(first: str, second: str) -> Change:
    return lambda rows: rows.rename(columns={first: second, second: first})


def shuffled(column: str) -> Change:
    return lambda rows: rows.assign(**{column: rows[column].to_numpy()[_draws(rows).argsort()]})


def mapped(column: str, function: Callable) -> Change:
    return lambda rows: rows.assign(**{column: rows[column].map(function)})


def harmless(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(channel=np.where(_draws(rows) < 0.5, "web", "app"))


def as_float32(rows: pd.DataFrame) -> pd.DataFrame:
    numbers = rows.select_dtypes("float").columns
    return rows.astype(dict.fromkeys(numbers, "float32")).astype(dict.fromkeys(numbers, "float64"))


USUAL = {"growth": newest(), "a small file": newest(lambda rows: rows[:25]), "a sliding window": sliding}


def bike(data: Path) -> Team:
    rows = _table(data, "bike").drop(columns=["instant", "casual", "registered"])
    months = {f"m{number:02}": each for number, each in rows.groupby(rows.yr * 12 + rows.mnth)}
    names = list(months)
    return Team(
        {"type": "regression", "target": "cnt"},
        {name: months[name] for name in names[:18]},
        months["m19"],
        pd.concat([months["m20"], months["m21"]]),
        USUAL | {"a harmless column": everywhere(harmless), "saved as float32": everywhere(as_float32)},
        {
            "unit: target x100, newest file": newest(times("cnt", 100)),
            "unit: target / 10, newest file": newest(times("cnt", 0.1)),
            "unit: target x100, end of a file": appended(times("cnt", 100)),
            "unit: temp x100, everywhere": everywhere(times("temp", 100)),
            "unit: hum x100, newest file": newest(times("hum", 100)),
            "unit: temp in Fahrenheit, newest file": newest(times("temp", 1.8 * 47, 32 - 1.8 * 8)),
            "rows vanish: 16 of 18 files": vanishing,
            "empty: hr, everywhere": everywhere(set_to("hr", np.nan)),
            "constant: hr, newest file": newest(set_to("hr", 0)),
            "constant: target, newest file": newest(set_to("cnt", 0)),
            "swap: temp and hum, everywhere": everywhere(swapped("temp", "hum")),
            "swap: hr and mnth, newest file": newest(swapped("hr", "mnth")),
            "leak: nearly the target": everywhere(lambda rows: rows.assign(billed=(rows.cnt * 0.97).round())),
            "misjoined: hr, everywhere": everywhere(shuffled("hr")),
            "labels shuffled: newest file": newest(shuffled("cnt")),
        },
        {f"the seasons: month {end}": {name: months[name] for name in names[:end]} for end in range(2, 16)},
    )


def telco(data: Path) -> Team:
    rows = _table(data, "telco").sample(frac=1, random_state=0)
    rows["TotalCharges"] = pd.to_numeric(rows.TotalCharges, errors="coerce")

    def a_month_on(rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(tenure=rows.tenure + 1, TotalCharges=(rows.TotalCharges + rows.MonthlyCharges).round(2))

    flip = mapped("Churn", {"Yes": "No", "No": "Yes"}.get)
    return _in_batches(
        rows,
        {"type": "classification", "target": "Churn"},
        {
            "tenure ticks up": everywhere(a_month_on),
            "prices rise by a fifth, newest file": newest(times("MonthlyCharges", 1.2)),
            "prices rise by a fifth, everywhere": everywhere(times("MonthlyCharges", 1.2)),
            "a new category": newest(set_to("PaymentMethod", "Wallet", 0.3)),
            "an export date": everywhere(lambda rows: rows.assign(exported_on="2024-05-02")),
        },
        {
            "unit: charges in cents, newest file": newest(times("MonthlyCharges", 100)),
            "unit: tenure in years, everywhere": everywhere(times("tenure", 1 / 12)),
            "empty: Contract, newest file": newest(set_to("Contract", None)),
            "constant: target, newest file": newest(set_to("Churn", "No")),
            "recoded: Contract, newest file": newest(mapped("Contract", str.upper)),
            "swap: tenure and charges, newest file": newest(swapped("tenure", "MonthlyCharges")),
            "leak: a reason for leaving": everywhere(lambda rows: rows.assign(why=rows.Churn.map({"Yes": "price"}))),
            "labels flipped: newest file": newest(flip),
            "labels flipped: everywhere": everywhere(flip),
            "labels shuffled: everywhere": everywhere(shuffled("Churn")),
        },
    )


def diamonds(data: Path) -> Team:
    return _in_batches(
        _table(data, "diamonds").sample(14_000, random_state=0),
        {"type": "regression", "target": "price"},
        {
            "prices rise by a fifth, newest file": newest(times("price", 1.2)),
            "prices rise by a fifth, everywhere": everywhere(times("price", 1.2)),
            "a new category, in a file of its own": newest(set_to("cut", "Signature")),
        },
        {
            "unit: target x2.2, newest file": newest(times("price", 2.2)),
            "unit: target / 1,000, everywhere": everywhere(times("price", 0.001)),
            "unit: carat in grams, newest file": newest(times("carat", 0.2)),
            "sign: target negated, newest file": newest(times("price", -1)),
            "placeholder: carat -999 in a third": newest(set_to("carat", -999, 1 / 3)),
            "swap: color and clarity, newest file": newest(swapped("color", "clarity")),
            "swap: target and carat, newest file": newest(swapped("price", "carat")),
        },
    )


def census(data: Path) -> Team:
    return _in_batches(
        adult(data)[0][:14_000],
        {"type": "classification", "target": "income"},
        {"a harmless column": everywhere(harmless), "a year older": everywhere(times("age", 1, 1))},
        {
            "unit: age in months, newest file": newest(times("age", 12)),
            "placeholder: occupation unknown": newest(set_to("occupation", "Unknown")),
            "constant: capital_gain, everywhere": everywhere(set_to("capital_gain", 0)),
            "rows vanish: one class, newest file": newest(lambda rows: rows[rows.income == "<=50K"]),
            "rows vanish: 4 of 5 files": vanishing,
        },
    )


def banking77(data: Path) -> Team:
    rows = pd.read_csv(data / "banking77" / "train.csv")
    rows = rows[rows.category.isin(rows.category.unique()[:25])].sample(frac=1, random_state=0)
    is_late = rows.category == rows.category.iloc[0]
    return _in_batches(
        rows[~is_late],
        {"type": "text", "text": "text", "target": "category"},
        {"a new label": newest(lambda _: rows[is_late])},
        {
            "empty: text, newest file": newest(set_to("text", "")),
            "constant: text, newest file": newest(set_to("text", "[message removed]")),
            "garbled: text, newest file": newest(mapped("text", lambda text: text.encode().hex(" ", 4))),
            "cut short: text, everywhere": everywhere(mapped("text", lambda text: " ".join(text.split()[:2]))),
            "labels shuffled: newest file": newest(shuffled("category")),
        },
    )


def atis(data: Path) -> Team:
    text = (data / "ud_english_atis" / "en_atis-ud-train.conllu").read_text().strip()
    fields = [[line.split("\t") for line in each.splitlines() if line[0] != "#"] for each in text.split("\n\n")]
    rows = pd.DataFrame({name: [[word[at] for word in each] for each in fields] for name, at in _CONLLU.items()})
    return _in_batches(
        rows[:1400],
        {"type": "tagging"},
        {},
        {
            "constant: tags, newest file": newest(mapped("labels", lambda tags: ["NOUN"] * len(tags))),
            "swap: words and tags, newest file": newest(swapped("tokens", "labels")),
            "labels shifted: newest file": newest(mapped("labels", lambda tags: [*tags[1:], tags[0]])),
        },
    )


TEAMS = {team.__name__: team for team in (bike, telco, diamonds, census, banking77, atis)}
_CONLLU = {"tokens": 1, "labels": 3}


def _in_batches(rows: pd.DataFrame, task: dict, ordinary: dict[str, Night], broken: dict[str, Night]) -> Team:
    *old, new, later = (rows.iloc[part] for part in np.array_split(np.arange(len(rows)), 7))
    return Team(task, {f"batch{at}": each for at, each in enumerate(old)}, new, later, USUAL | ordinary, broken)


def _table(data: Path, name: str) -> pd.DataFrame:
    return pd.read_csv(data / "tables" / f"{name}.csv.gz")


def _draws(rows: pd.DataFrame) -> np.ndarray:
    return np.random.default_rng(len(rows)).random(len(rows))
