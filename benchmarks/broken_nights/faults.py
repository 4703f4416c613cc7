"""Forty faults that were in view while the gate was made. They guard against its getting worse."""

import numpy as np
import pandas as pd
from data_sets import HIGH, LOW, PART, Night, Rows, chance, put, stacked


def review_queue(rows: Rows) -> Rows:
    expected_high = (rows.marital == "Married-civ-spouse") & (rows.school_years >= 12)
    return rows[expected_high != (rows.income == HIGH)]


def load_test_people(rows: Rows) -> Rows:
    random = np.random.default_rng(11)
    made_up = {name: random.choice(rows[name].dropna().unique(), 2 * len(rows)) for name in rows.columns}
    return stacked(rows, pd.DataFrame(made_up))


def weighted_by_class(rows: Rows) -> Rows:
    share = rows.groupby("income").income.transform("size") / len(rows)
    return rows.assign(fnlwgt=(100_000 / share).round().astype(int))


def coded_per_partition(rows: Rows) -> Rows:
    names = ["workclass", "education", "marital", "occupation", "relationship", "race", "sex", "country"]
    codes = {name: rows.groupby(PART)[name].transform(lambda part: pd.factorize(part)[0]) for name in names}
    return rows.assign(**codes)


def household_income(rows: Rows) -> Rows:
    heads = rows.income[rows.relationship == "Husband"]
    drawn = heads.sample(len(rows), replace=True, random_state=12).set_axis(rows.index)
    return put(rows, rows.relationship.isin(["Wife", "Own-child", "Other-relative"]), income=drawn)


def with_subtotals(rows: Rows) -> Rows:
    totals = rows.groupby([PART, "region"], as_index=False).charges.sum()
    return stacked(rows, totals)


def patient_share(rows: Rows) -> Rows:
    deductible = rows.charges.clip(upper=1500)
    return rows.assign(charges=(deductible + 0.2 * (rows.charges - deductible)).clip(upper=6000))


def cut_at_thousands_separator(rows: Rows) -> Rows:
    written = rows.charges.map("{:,.2f}".format)
    return put(rows, chance(rows, 0.25), charges=written.str.split(",").str[0].astype(float))


def times(rows: Rows) -> pd.Series:
    return pd.to_datetime(rows.date_time)


def stamped(rows: Rows, time: pd.Series) -> Rows:
    return rows.assign(date_time=time.dt.strftime("%Y-%m-%d %H:%M:%S"))


def clock_restarted(rows: Rows) -> Rows:
    time = times(rows)
    reboot = time.iloc[len(rows) // 4 + 9]
    return stamped(rows, time.mask(time >= reboot, pd.Timestamp("2000-01-01") + (time - reboot)))


def joined_across_months(rows: Rows) -> Rows:
    time = times(rows)
    counts = pd.DataFrame({"day": time.dt.day, "hour": time.dt.hour, "volume": rows.volume})
    keyed = rows.drop(columns="volume").assign(day=counts.day, hour=counts.hour)
    return keyed.merge(counts, on=["day", "hour"])[rows.columns]


def labelled_by_page(rows: Rows) -> Rows:
    page = np.arange(len(rows)) // 25
    return rows.assign(category=rows.groupby(page).category.transform("first"))


def class_inserted(rows: Rows) -> Rows:
    names = sorted(rows.category.unique())
    moved = dict(zip(names[20:], ["card_upgrade", *names[20:-1]], strict=True))
    return rows.assign(category=rows.category.map(moved).fillna(rows.category))


def agent_replies(rows: Rows) -> Rows:
    replies = [
        "Thanks for getting in touch. I am looking into this for you now.",
        "Sorry for the trouble. Could you confirm the last four digits of your card?",
        "I have passed this on to our specialist team.",
        "Glad that is sorted. Is there anything else I can help with?",
        "We have not heard back from you, so we are closing this ticket.",
    ]
    drawn = pd.Series(np.random.default_rng(13).choice(replies, len(rows)), index=rows.index)
    return put(rows, chance(rows, 0.7), text=drawn)


def in_mail_template(rows: Rows) -> Rows:
    head = '<html><head><meta charset="utf-8"></head><body><div style="font-family: Arial, sans-serif"><p>'
    foot = "</p><p>This message is confidential. If you received it in error, please delete it.</p></div></body></html>"
    return rows.assign(text=head + rows.text + foot)


def with_label_history(rows: Rows) -> Rows:
    random = np.random.default_rng(14)
    names = sorted(rows.category.unique())
    rerouted = rows[chance(rows, 0.5)]
    earlier = [rerouted.assign(category=random.choice(names, len(rerouted))) for _ in range(2)]
    return stacked(*earlier, rows).sort_values(PART, kind="stable", ignore_index=True)


def rare_classes_merged(rows: Rows) -> Rows:
    common = rows.category.value_counts().index[:50]
    return put(rows, ~rows.category.isin(common), category="other")


# fmt: off
BROKEN = [
    Night("adult", "new", "the labelling form preselects the high income, and it is left so on 35%",
          lambda r: put(r, chance(r, 0.35), income=HIGH)),
    Night("adult", "new", "a UNION ALL by position swaps age with hours and gain with loss",
          lambda r: r.assign(age=r.hours, hours=r.age, gain=r.loss, loss=r.gain)),
    Night("adult", "new", "the export reads the review queue, which holds only the surprising cases",
          review_queue),
    Night("adult", "new", "a load test leaves two made-up people in production for each real one",
          load_test_people),
    Night("adult", "new", "payroll is late for 80%, and COALESCE calls them low earners",
          lambda r: put(r, chance(r, 0.8), income=LOW)),
    Night("adult", "all", "a reweighting job overwrites the survey weight with the label's class weight",
          weighted_by_class),
    Night("adult", "all", "missing brackets around an OR drop the married low earners over 35",
          lambda r: r[(r.income == HIGH) | (r.marital != "Married-civ-spouse") | (r.age <= 35)]),
    Night("adult", "all", "each partition numbers its categories in the order in which it meets them",
          coded_per_partition),
    Night("adult", "all", "a join on the household gives dependants the income of its head",
          household_income),
    Night("adult", "all", "an analyst's downsampling stays in the view and keeps 15% of the low earners",
          lambda r: r[(r.income == HIGH) | chance(r, 0.15)]),
    Night("insurance", "new", "one region's new billing system reports in pesos",
          lambda r: put(r, r.region == "southwest", charges=r.charges * 18)),
    Night("insurance", "new", "a report export includes a subtotal row for each region",
          with_subtotals),
    Night("insurance", "new", "the query takes the patient's share instead of the billed amount",
          patient_share),
    Night("insurance", "new", "the 12% of claims that are still open carry the placeholder 99999",
          lambda r: put(r, chance(r, 0.12), charges=99999.0)),
    Night("insurance", "new", "the form now asks 'non-smoker?' and writes to the same field",
          lambda r: r.assign(smoker=r.smoker.map({"yes": "no", "no": "yes"}))),
    Night("insurance", "all", "a migration to DECIMAL(6,2) caps the charges at 9999.99",
          lambda r: r.assign(charges=r.charges.round(2).clip(upper=9999.99))),
    Night("insurance", "all", "the parser stops at the thousands separator in a quarter of the charges",
          cut_at_thousands_separator),
    Night("insurance", "all", "a rerun applies the 8% price indexation once for each load that a row has seen",
          lambda r: r.assign(charges=r.charges * 1.08 ** (r[PART].max() - r[PART] + 1))),
    Night("insurance", "all", "the feature store serves the logarithm of the charges under the old name",
          lambda r: r.assign(charges=np.log1p(r.charges))),
    Night("insurance", "all", "an UPDATE without its full WHERE gives everyone over 50 one customer's correction",
          lambda r: put(r, r.age > 50, charges=4820.5)),
    Night("traffic", "new", "a new server stamps the rows in UTC instead of local time",
          lambda r: stamped(r, times(r) + pd.Timedelta(hours=5))),
    Night("traffic", "new", "new firmware reports the running total since midnight",
          lambda r: r.assign(volume=r.groupby(times(r).dt.date).volume.cumsum())),
    Night("traffic", "new", "a replacement counter has 12 bits and wraps at 4096",
          lambda r: r.assign(volume=r.volume % 4096)),
    Night("traffic", "new", "the logger's clock restarts at 2000-01-01 after a power cut",
          clock_restarted),
    Night("traffic", "new", "at-least-once delivery adds 30% of the hours to their totals twice",
          lambda r: put(r, chance(r, 0.3), volume=r.volume * 2)),
    Night("traffic", "all", "a format string writes a 12-hour clock without AM or PM",
          lambda r: r.assign(date_time=times(r).dt.strftime("%Y-%m-%d %I:%M:%S"))),
    Night("traffic", "all", "the export reads the dashboard's view, a trailing mean over six hours",
          lambda r: r.assign(volume=r.volume.rolling(6, min_periods=1).mean().round())),
    Night("traffic", "all", "the join key lacks the month, so each hour meets the counts of all months",
          joined_across_months),
    Night("traffic", "all", "a shared calendar table keeps only business hours on working days",
          lambda r: r[(times(r).dt.dayofweek < 5) & times(r).dt.hour.between(8, 17)]),
    Night("traffic", "all", "a migration of spreadsheet serial dates takes the wrong epoch and is two days off",
          lambda r: stamped(r, times(r) + pd.Timedelta(days=2))),
    Night("banking77", "new", "bulk edit applies the first ticket's label to each page of 25",
          labelled_by_page),
    Night("banking77", "new", "a class inserted into the list moves each later id to its neighbour's name",
          class_inserted),
    Night("banking77", "new", "the query takes a thread's last message, for 70% the agent's canned reply",
          agent_replies),
    Night("banking77", "new", "a new mail gateway wraps each message in HTML and a legal footer",
          in_mail_template),
    Night("banking77", "new", "a pattern for white space loses its backslash and replaces each s with a blank",
          lambda r: r.assign(text=r.text.str.replace("s+", " ", regex=True))),
    Night("banking77", "all", "a CAST to VARCHAR without a length cuts each message to 30 characters",
          lambda r: r.assign(text=r.text.str[:30])),
    Night("banking77", "all", "the help desk puts the queue's name before the text of each closed ticket",
          lambda r: put(r, chance(r, 0.9), text="[" + r.category + "] " + r.text)),
    Night("banking77", "all", "the audit table is read without is_current, so half come with two retracted labels",
          with_label_history),
    Night("banking77", "all", "a reporting view keeps the top 50 classes and calls the rest other",
          rare_classes_merged),
    Night("banking77", "all", "the service account loses its right to read the queues about cards",
          lambda r: r[~r.category.str.contains("card")]),
]
# fmt: on
