"""Forty faults that were invented without reading the gate."""

import base64
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import pandas as pd
from data_sets import ADULT, HIGH, LOW, Night, Rows, chance, put, shuffled, stacked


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
