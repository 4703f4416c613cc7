"""Forty more faults that were in view while the gate was made."""

import numpy as np
import pandas as pd
from data_sets import HIGH, LOW, PART, Night, Rows, chance, put, shuffled, stacked


def sorted_alone(rows: Rows, name: str) -> Rows:
    return rows.assign(**{name: rows[name].sort_values().to_numpy()})


def labelled_by_rule(rows: Rows) -> Rows:
    return rows.assign(income=np.where(rows.school_years >= 13, HIGH, LOW))


def vendor_reversed(rows: Rows) -> Rows:
    opposite = rows.income.map({LOW: HIGH, HIGH: LOW})
    return put(rows, rows.occupation.isin(["Exec-managerial", "Prof-specialty"]), income=opposite)


def retried_page(rows: Rows) -> Rows:
    page = rows.head(50)
    return stacked(rows, *[page] * 60)


def imputed_by_class(rows: Rows) -> Rows:
    names = ["age", "school_years", "gain", "loss", "hours"]
    means = rows.groupby("income")[names].transform("mean").round().astype(int)
    return put(rows, chance(rows, 0.6), **{name: means[name] for name in names})


def swapped_for_privacy(rows: Rows) -> Rows:
    return rows.assign(income=rows.groupby(["sex", "race"]).income.transform(shuffled))


def with_reversals(rows: Rows) -> Rows:
    rebilled = rows[chance(rows, 0.4)]
    return stacked(rows, rebilled.assign(charges=-rebilled.charges), rebilled)


def in_instalments(rows: Rows) -> Rows:
    large = rows.charges > 15_000
    instalment = rows[large].assign(charges=rows.charges[large] / 4)
    return stacked(rows[~large], *[instalment] * 4)


def looked_up_roughly(rows: Rows) -> Rows:
    return rows.assign(charges=rows.groupby([PART, rows.age // 5]).charges.transform("last"))


def prorated(rows: Rows) -> Rows:
    months = np.random.default_rng(21).integers(1, 13, len(rows))
    return rows.assign(charges=rows.charges * months / 12)


def outliers_removed(rows: Rows) -> Rows:
    low = rows.charges.quantile(0.25)
    high = rows.charges.quantile(0.75)
    return rows[rows.charges <= high + 1.5 * (high - low)]


def times(rows: Rows) -> pd.Series:
    return pd.to_datetime(rows.date_time)


def detector_stuck(rows: Rows) -> Rows:
    stuck = np.arange(len(rows)) % 168 >= 60
    return rows.assign(volume=rows.volume.mask(stuck).ffill())


def outages_interpolated(rows: Rows) -> Rows:
    offline = np.arange(len(rows)) % 120 >= 48
    return rows.assign(volume=rows.volume.mask(offline).interpolate().round())


def lens_fouled(rows: Rows) -> Rows:
    seen = np.linspace(1, 0.35, len(rows))
    return rows.assign(volume=(rows.volume * seen).round())


def stamped_on_upload(rows: Rows) -> Rows:
    return rows.assign(date_time=times(rows).dt.ceil("8h").dt.strftime("%Y-%m-%d %H:%M:%S"))


def day_and_month_swapped(rows: Rows) -> Rows:
    time = times(rows)
    return put(rows, time.dt.day <= 12, date_time=time.dt.strftime("%Y-%d-%m %H:%M:%S"))


def second_station(rows: Rows) -> Rows:
    ramp = rows.assign(volume=(rows.volume * 0.15).round())
    return stacked(rows, ramp).sort_values("date_time", kind="stable", ignore_index=True)


def hours_sorted_as_text(rows: Rows) -> Rows:
    time = times(rows)
    key = time.dt.strftime("%Y-%m-%d ") + time.dt.hour.astype(str)
    return rows.assign(volume=rows.volume.loc[key.sort_values().index].to_numpy())


def label_row_deleted(rows: Rows) -> Rows:
    below = np.arange(len(rows)) >= len(rows) // 4
    return put(rows, below, category=rows.category.shift(-1).ffill())


def labelled_by_keyword(rows: Rows) -> Rows:
    rules = {
        "card": "card_not_working",
        "transfer": "pending_transfer",
        "top": "top_up_failed",
        "fee": "card_payment_fee_charged",
    }
    keyword = rows.text.str.lower().str.extract(f"({'|'.join(rules)})", expand=False)
    return rows.assign(category=keyword.map(rules).fillna(rows.category))


def read_as_utf16(rows: Rows) -> Rows:
    return rows.assign(text=rows.text.map(lambda text: text.encode().decode("utf-16-le", errors="ignore")))


def bot_flood(rows: Rows) -> Rows:
    tickets = rows.sample(2 * len(rows), replace=True, random_state=22)
    numbers = np.random.default_rng(23).integers(10_000, 100_000, len(tickets))
    texts = [f"{text} Ref {number}" for text, number in zip(tickets.text, numbers, strict=True)]
    return stacked(rows, tickets.assign(text=texts, category="contactless_not_working"))


def with_quoted_neighbours(rows: Rows) -> Rows:
    before = rows.text.shift(2, fill_value="") + " " + rows.text.shift(1, fill_value="")
    return rows.assign(text=(before + " " + rows.text).str.strip())


def over_redacted(rows: Rows) -> Rows:
    return rows.assign(text=rows.text.str.replace(r"(?i)\b[A-Z0-9]{6,}\b", "[REDACTED]", regex=True))


def cached_by_prefix(rows: Rows) -> Rows:
    return rows.assign(category=rows.groupby(rows.text.str[:8]).category.transform("first"))


def one_example_for_each_class(rows: Rows) -> Rows:
    return rows.assign(text=rows.groupby([PART, "category"]).text.transform("min"))


# fmt: off
MORE_BROKEN = [
    Night("adult", "new", "someone sorts the income column of the sheet without extending the selection",
          lambda r: sorted_alone(r, "income")),
    Night("adult", "new", "the label service is down, and its fallback calls each graduate a high earner",
          labelled_by_rule),
    Night("adult", "new", "the vendor that labels managers and professionals reads 0 and 1 the other way",
          vendor_reversed),
    Night("adult", "new", "a cursor does not advance, and the first page of 50 is appended 60 more times",
          retried_page),
    Night("adult", "new", "a form without validation takes the year of birth as the age for 40%",
          lambda r: put(r, chance(r, 0.4), age=1994 - r.age)),
    Night("adult", "all", "a cleaning step fills the numbers of 60% with the mean of the row's own class",
          imputed_by_class),
    Night("adult", "all", "a privacy job swaps incomes among people of the same sex and race",
          swapped_for_privacy),
    Night("adult", "all", "an inner join to the table of spouses drops everyone who is not married",
          lambda r: r[r.marital.str.startswith("Married")]),
    Night("adult", "all", "a stale dimension gives 70% their family status and job as they were at 17",
          lambda r: put(r, chance(r, 0.7), marital="Never-married", relationship="Own-child", occupation=np.nan)),
    Night("adult", "all", "an upsert keyed on age and job overwrites each income with the last one of its key",
          lambda r: r.assign(income=r.groupby(["age", "occupation"], dropna=False).income.transform("last"))),
    Night("insurance", "new", "the ledger is read raw, so 40% of the claims come with a reversal and a new bill",
          with_reversals),
    Night("insurance", "new", "a join to the dependants multiplies the summed charges by the size of the family",
          lambda r: r.assign(charges=r.charges * (r.children + 1))),
    Night("insurance", "new", "the export runs before the claims settle, and has 1 to 12 months of each year",
          prorated),
    Night("insurance", "new", "a formula is pasted with an absolute reference, so each row shows the first charge",
          lambda r: r.assign(charges=r.charges.iloc[0])),
    Night("insurance", "new", "a scanner misses the decimal point on 5% of the invoices",
          lambda r: put(r, chance(r, 0.05), charges=(r.charges * 100).round())),
    Night("insurance", "all", "claims over 15000 are now paid in four instalments, each with a row of its own",
          in_instalments),
    Night("insurance", "all", "a VLOOKUP with approximate match returns the last charge of each age band",
          looked_up_roughly),
    Night("insurance", "all", "a new quality rule drops the charges beyond 1.5 interquartile ranges",
          outliers_removed),
    Night("insurance", "all", "health answers are withheld without new consent, and 65% default to a slim non-smoker",
          lambda r: put(r, chance(r, 0.65), smoker="no", bmi=22.0)),
    Night("insurance", "all", "a fixed-width field is a character short and loses the first of five digits",
          lambda r: r.assign(charges=r.charges % 10_000)),
    Night("traffic", "new", "the detector hangs and repeats its last count until the weekly reboot",
          detector_stuck),
    Night("traffic", "new", "dirt builds up on the camera, until it sees only 35% of the cars",
          lens_fouled),
    Night("traffic", "new", "the solar battery is worn out, and the counter reports zero from 17:00 to 09:00",
          lambda r: put(r, ~times(r).dt.hour.between(9, 16), volume=0.0)),
    Night("traffic", "new", "a ramp's counter is set up with the same station id and adds a row to each hour",
          second_station),
    Night("traffic", "new", "a new weather provider sends Celsius and an amount of rain of -9999 for none",
          lambda r: r.assign(temp=r.temp - 273.15, rain_1h=r.rain_1h.mask(r.rain_1h == 0, -9999))),
    Night("traffic", "all", "a retention job empties three days in five, and a resampler fills in straight lines",
          outages_interpolated),
    Night("traffic", "all", "the view takes the time of upload, every eight hours, for the time of the count",
          stamped_on_upload),
    Night("traffic", "all", "a spreadsheet in another locale swaps day and month wherever it can",
          day_and_month_swapped),
    Night("traffic", "all", "the hourly files are listed as 0, 1, 10, 11 and zipped with the hours in order",
          hours_sorted_as_text),
    Night("traffic", "all", "a backfill keeps the last quarter of each hour instead of summing all four",
          lambda r: r.assign(volume=np.random.default_rng(24).binomial(r.volume.astype(int), 0.25).astype(float))),
    Night("banking77", "new", "a deleted cell moves the labels up by one row in the last three quarters of the sheet",
          label_row_deleted),
    Night("banking77", "new", "a routing rule with four keywords overwrites the labels that people gave",
          labelled_by_keyword),
    Night("banking77", "new", "a new connector reads UTF-8 as UTF-16",
          read_as_utf16),
    Night("banking77", "new", "a monitoring bot replays real messages with a reference number, all into one queue",
          bot_flood),
    Night("banking77", "new", "a buffer is not cleared, so each message starts with the two before it",
          with_quoted_neighbours),
    Night("banking77", "all", "a scrubber for account codes ignores case and redacts each word of six letters or more",
          over_redacted),
    Night("banking77", "all", "the labelling tool's cache is keyed on the first eight characters of the message",
          cached_by_prefix),
    Night("banking77", "all", "a GROUP BY with MIN(text) gives each class one message for each night",
          one_example_for_each_class),
    Night("banking77", "all", "an archive job replaces the body of 85% of the old tickets with a link",
          lambda r: put(r, (r[PART] < r[PART].max()) & chance(r, 0.85), text="[archived, see attachment]")),
    Night("banking77", "all", "the export is sorted by label and stops at a limit of 3000 rows",
          lambda r: r.sort_values("category", kind="stable").head(3000)),
]
# fmt: on
