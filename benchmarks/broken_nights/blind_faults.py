"""A second set of forty faults that were invented without reading the gate."""

import numpy as np
import pandas as pd
from data_sets import HIGH, LOW, PART, Night, Rows, chance, put, stacked


def under_raised_threshold(rows: Rows) -> Rows:
    far_above = (rows.gain > 7000) | ((rows.school_years >= 14) & (rows.hours >= 45))
    return put(rows, ~far_above, income=LOW)


def with_what_if_copies(rows: Rows) -> Rows:
    graduate = rows.assign(education="Masters", school_years=14, occupation="Exec-managerial")
    investor = rows.assign(gain=15_024)
    dropout = rows.assign(education="9th", school_years=5, occupation="Other-service")
    return stacked(rows, graduate, investor, dropout)


def in_both_brackets(rows: Rows) -> Rows:
    return rows.drop(columns="income").merge(pd.DataFrame({"income": [LOW, HIGH]}), how="cross")[rows.columns]


def changed_fields_only(rows: Rows) -> Rows:
    names = rows.columns.drop(["income", PART])
    unchanged = np.random.default_rng(31).random((len(rows), len(names))) < 0.75
    return rows.assign(**{name: rows[name].mask(unchanged[:, place]) for place, name in enumerate(names)})


def pattern_dragged_down(rows: Rows) -> Rows:
    pattern = pd.Series(np.resize([LOW, LOW, HIGH], len(rows)), index=rows.index)
    return put(rows, np.arange(len(rows)) >= 0.4 * len(rows), income=pattern)


def with_tax_band(rows: Rows) -> Rows:
    higher = (rows.income == HIGH) != chance(rows, 0.04)
    return rows.assign(tax_band=np.where(higher, "higher", "basic"))


def from_premium_system(rows: Rows) -> Rows:
    moved = (rows.income == HIGH) & chance(rows, 0.6)
    return put(rows, moved, workclass=rows.workclass.str.upper(), marital=rows.marital.str.upper())


def scaled_in_place(rows: Rows) -> Rows:
    numbers = rows[["age", "school_years", "hours"]]
    return rows.assign(**((numbers - numbers.min()) / (numbers.max() - numbers.min())).round(4))


def matched_cohort(rows: Rows) -> Rows:
    keys = ["marital", "education"]
    high = (rows.income == HIGH).groupby([rows[name] for name in keys])
    pairs = np.minimum(high.transform("sum"), high.transform("size") - high.transform("sum"))
    return rows[rows.groupby([*keys, "income"]).cumcount() < pairs]


def with_dental_plan(rows: Rows) -> Rows:
    members = rows.sample(frac=1.5, replace=True, random_state=32)
    bills = np.random.default_rng(33).gamma(2, 350, len(members)).round(2)
    return stacked(rows, members.assign(charges=bills))


def with_merged_cells(rows: Rows) -> Rows:
    keys = ["smoker", "region", "age"]
    report = rows.sort_values(keys, kind="stable")
    return report.assign(**{name: report[name].mask(report[name] == report[name].shift()) for name in keys})


def invoice_split_evenly(rows: Rows) -> Rows:
    shares = rows.groupby("region").charges.transform("mean").round(2)
    return put(rows, rows.region != "northwest", charges=shares)


def postcode_as_amount(rows: Rows) -> Rows:
    postcodes = rows.region.map({"northeast": 10_001, "southeast": 30_301, "southwest": 85_001, "northwest": 98_101})
    return put(rows, chance(rows, 0.1), charges=postcodes + np.random.default_rng(34).integers(0, 90, len(rows)))


def with_privacy_noise(rows: Rows) -> Rows:
    noise = np.random.default_rng(35).laplace(0, 12_000, len(rows))
    return rows.assign(charges=(rows.charges + noise).clip(lower=0).round(2))


def measures_unpivoted(rows: Rows) -> Rows:
    premium = rows.assign(charges=1800.0 + 95 * rows.age)
    deductible = rows.assign(charges=np.where(rows.children > 0, 3000.0, 1500.0))
    return stacked(rows, premium, deductible).sort_values(PART, kind="stable", ignore_index=True)


def risk_adjusted(rows: Rows) -> Rows:
    risk = rows.groupby("smoker").charges.transform("mean") / rows.charges.mean()
    return rows.assign(charges=(rows.charges / risk).round(2))


def largest_line_only(rows: Rows) -> Rows:
    random = np.random.default_rng(36)
    lines = 1 + (rows.charges // 8000).astype(int)
    largest = lines.map(lambda count: random.dirichlet(np.ones(count)).max())
    return rows.assign(charges=(rows.charges * largest).round(2))


def clock_of(rows: Rows) -> pd.Series:
    return pd.to_datetime(rows.date_time)


def bytes_swapped(rows: Rows) -> Rows:
    return rows.assign(volume=rows.volume.to_numpy().astype(np.uint16).byteswap().astype(float))


def sunday_served_again(rows: Rows) -> Rows:
    time = clock_of(rows)
    sunday = time.dt.date == time[time.dt.dayofweek == 6].dt.date.iloc[0]
    cached = rows.volume[sunday].set_axis(time[sunday].dt.hour)
    return put(rows, time > time[sunday].max(), volume=time.dt.hour.map(cached).fillna(rows.volume))


def tailgaters_merged(rows: Rows) -> Rows:
    return rows.assign(volume=(rows.volume * np.exp(-((rows.volume / 7000) ** 2))).round())


def with_phantom_cars(rows: Rows) -> Rows:
    phantoms = np.random.default_rng(37).gamma(4, 500, len(rows)).round()
    return put(rows, ~clock_of(rows).dt.hour.between(6, 19), volume=rows.volume + phantoms)


def clock_running_slow(rows: Rows) -> Rows:
    time = clock_of(rows)
    behind = ((time - time.iloc[0]) * 0.01).dt.round("h")
    return rows.assign(date_time=(time - behind).dt.strftime("%Y-%m-%d %H:%M:%S"))


def newest_first(rows: Rows) -> Rows:
    days = rows.groupby(clock_of(rows).dt.date).volume
    return rows.assign(volume=days.transform(lambda counts: counts.to_numpy()[::-1]))


def weekly_season_removed(rows: Rows) -> Rows:
    weekday = rows.groupby(clock_of(rows).dt.dayofweek).volume.transform("mean")
    return rows.assign(volume=(rows.volume * rows.volume.mean() / weekday).round())


def peaks_despiked(rows: Rows) -> Rows:
    median = rows.volume.rolling(25, center=True, min_periods=1).median().round()
    return put(rows, (rows.volume - median).abs() > 2000, volume=median)


def occupancy_as_clouds(rows: Rows) -> Rows:
    occupancy = rows.volume / 80 + np.random.default_rng(38).normal(0, 4, len(rows))
    return rows.assign(clouds_all=occupancy.clip(0, 100).round().astype(int))


def on_change_only(rows: Rows) -> Rows:
    return rows[rows.volume.diff().abs().fillna(np.inf) > 1000]


def first_suggestion_taken(rows: Rows) -> Rows:
    return rows.assign(category=rows.groupby(rows.category.str[:4]).category.transform("min"))


def with_hard_negatives(rows: Rows) -> Rows:
    names = sorted(rows.category.unique())
    following = dict(zip(names, [*names[1:], names[0]], strict=True))
    preceding = {later: earlier for earlier, later in following.items()}
    return stacked(rows, *[rows.assign(category=rows.category.map(near)) for near in (following, preceding)])


def in_caption_segments(rows: Rows) -> Rows:
    return rows.assign(text=rows.text.str.findall(r"\S+(?:\s+\S+)?")).explode("text", ignore_index=True)


def with_second_tag(rows: Rows) -> Rows:
    tags = np.random.default_rng(39).choice(["urgent", "vip", "reopened"], len(rows))
    return put(rows, chance(rows, 0.55), category=rows.category + ";" + tags)


def previous_ticket_joined(rows: Rows) -> Rows:
    customers = np.random.default_rng(40).integers(0, len(rows) // 2, len(rows))
    return rows.assign(text=rows.groupby(customers).text.transform("first"))


def as_token_ids(rows: Rows) -> Rows:
    words = rows.text.str.lower().str.findall(r"\w+")
    ids = {word: str(number) for number, word in enumerate(words.explode().value_counts().index)}
    return rows.assign(text=words.map(lambda some: " ".join(ids[word] for word in some)))


def frequent_words_stripped(rows: Rows) -> Rows:
    words = rows.text.str.split()
    frequent = set(words.explode().str.lower().value_counts().index[:150])
    kept = words.map(lambda some: " ".join(word for word in some if word.lower() not in frequent))
    return put(rows, kept != "", text=kept)


def votes_settled_by_min(rows: Rows) -> Rows:
    dissent = np.random.default_rng(41).choice(sorted(rows.category.unique()), len(rows))
    return put(rows, chance(rows, 0.6) & (rows.category > dissent), category=pd.Series(dissent, index=rows.index))


def collapsed_into_buckets(rows: Rows) -> Rows:
    bucket = rows.text.str.lower().str.split().str[:2].str.join(" ")
    return rows[~bucket.duplicated()]


def relabelled_by_cluster(rows: Rows) -> Rows:
    longest = rows.text.str.lower().str.findall(r"\w+").map(lambda words: max(words, key=len, default=""))
    return rows.assign(category=rows.groupby(longest).category.transform(lambda labels: labels.mode().iloc[0]))


# fmt: off
BLIND = [
    Night("adult", "new", "another team raises the shared threshold, and the label keeps its old name",
          under_raised_threshold),
    Night("adult", "new", "a what-if tool writes three altered copies of each person back, with the old label",
          with_what_if_copies),
    Night("adult", "new", "the join to the income brackets loses its ON clause, so everyone is in both",
          in_both_brackets),
    Night("adult", "new", "change data capture sends only the fields that changed, and the rest load as NULL",
          changed_fields_only),
    Night("adult", "new", "a fill handle repeats three labels down the last 60% of the sheet",
          pattern_dragged_down),
    Night("adult", "all", "SELECT * picks up a new column, the tax band that is assessed a year later",
          with_tax_band),
    Night("adult", "all", "60% of the high earners move to a premium system that writes its codes in capitals",
          from_premium_system),
    Night("adult", "all", "a notebook saves its min-max scaled age, schooling and hours over the source table",
          scaled_in_place),
    Night("adult", "all", "the view points at a study's cohort, matched in pairs on education and marital status",
          matched_cohort),
    Night("adult", "all", "a new allow-list of columns leaves out family status and capital gains",
          lambda r: r.drop(columns=["marital", "relationship", "gain", "loss"])),
    Night("insurance", "new", "the filter on the product is lost, and the dental plan's members come along",
          with_dental_plan),
    Night("insurance", "new", "a grouped report merges equal cells, so smoker, region and age are blank when repeated",
          with_merged_cells),
    Night("insurance", "new", "three regions move to group invoices, which are split evenly among the members",
          invoice_split_evenly),
    Night("insurance", "new", "an unquoted comma in 10% of the addresses pushes the postcode into the amount",
          postcode_as_amount),
    Night("insurance", "new", "a new ledger books the costs of two regions as credits, with a minus sign",
          lambda r: put(r, r.region.str.startswith("north"), charges=-r.charges)),
    Night("insurance", "all", "a clean room adds noise that was calibrated for totals to each single charge",
          with_privacy_noise),
    Night("insurance", "all", "the table goes to long format, and premiums and deductibles are read as charges too",
          measures_unpivoted),
    Night("insurance", "all", "the actuaries restate the history, with each charge divided by its risk score",
          risk_adjusted),
    Night("insurance", "all", "claims are split into lines, and a query to remove duplicates keeps the largest line",
          largest_line_only),
    Night("insurance", "all", "a migration casts yes and no to a boolean, and each string that is not empty is true",
          lambda r: put(r, r[PART] < r[PART].max(), smoker="yes")),
    Night("traffic", "new", "a new gateway reads the two bytes of the count in the wrong order",
          bytes_swapped),
    Night("traffic", "new", "a proxy caches one Sunday's counts and serves them for each day after it",
          sunday_served_again),
    Night("traffic", "new", "the debounce time is set too long, so cars in dense traffic are counted as one",
          tailgaters_merged),
    Night("traffic", "new", "a new street light interferes with the loop and adds phantom cars after dark",
          with_phantom_cars),
    Night("traffic", "new", "a firewall blocks the time server, and the logger loses a quarter of an hour each day",
          clock_running_slow),
    Night("traffic", "all", "a new version of the API lists each day's counts newest first, without their hours",
          newest_first),
    Night("traffic", "all", "the agency reissues the series adjusted for the day of the week",
          weekly_season_removed),
    Night("traffic", "all", "a spike filter takes rush hours and nights for glitches and puts in the day's median",
          peaks_despiked),
    Night("traffic", "all", "two tables share the column name pct, and the loop's occupancy replaces the cloud cover",
          occupancy_as_clouds),
    Night("traffic", "all", "the historian's deadband keeps an hour only if the count moved by over 1000",
          on_change_only),
    Night("banking77", "new", "the label box autocompletes after four letters and takes its first suggestion",
          first_suggestion_taken),
    Night("banking77", "new", "a search team adds two hard negatives for each ticket, and their flag is not read",
          with_hard_negatives),
    Night("banking77", "new", "a transcription service sends a row for each segment of two words",
          in_caption_segments),
    Night("banking77", "new", "the label field becomes a multi-select, and 55% carry a workflow tag as well",
          with_second_tag),
    Night("banking77", "new", "texts are joined on the customer, so a repeat caller's ticket shows their first message",
          previous_ticket_joined),
    Night("banking77", "all", "the export reads the stage after the tokeniser, which holds ids in place of words",
          as_token_ids),
    Night("banking77", "all", "a boilerplate remover learns its stop words from the tickets and strips the top 150",
          frequent_words_stripped),
    Night("banking77", "all", "a careless second annotator is added on 60%, and MIN(label) settles each disagreement",
          votes_settled_by_min),
    Night("banking77", "all", "a search for near duplicates is too coarse and keeps one ticket for each two-word start",
          collapsed_into_buckets),
    Night("banking77", "all", "a label cleaner clusters by the longest word and gives each cluster its majority label",
          relabelled_by_cluster),
]
# fmt: on
