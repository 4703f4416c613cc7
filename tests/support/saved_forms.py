"""One table, and the ways in which people save it."""

import csv
import io
import unicodedata

import numpy as np
import openpyxl
import pandas as pd


def _orders(rows=160):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "width": random.normal(5, 2, rows).round(3),
            "price": random.uniform(500, 9000, rows).round(2),
            "town": random.choice(["Málaga", "Köln", "St. Ives"], rows),
            "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 700, rows), "D"),
            "paid": random.random(rows) < 0.5,
        }
    )
    frame["label"] = np.where(frame.width + frame.paid > 5.5, "yes", "no")
    return frame.assign(price=frame.price.mask(frame.index % 9 == 4))


TABLE = _orders()
NAMES = list(TABLE.columns)


def saved(frame=TABLE, **options):
    return frame.to_csv(**{"index": False, **options})


def workbook(*sheets):
    """Each sheet is its name and its rows."""
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets:
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def truths(true, false):
    return saved(TABLE.assign(paid=np.where(TABLE.paid, true, false)))


def grouped(thousands, decimal):
    marks = str.maketrans({",": thousands, ".": decimal})
    price = TABLE.price.map(lambda value: f"{value:,.2f}".translate(marks), na_action="ignore")
    return saved(TABLE.assign(price=price), sep=";", decimal=decimal)


CLEAN = saved()
HEADER, BODY = CLEAN.split("\n", 1)
CELLS = [NAMES, *TABLE.astype(object).where(TABLE.notna(), None).to_numpy().tolist()]

# Each form's file name, content and read settings.
FORMS = {
    name: ("a.csv", content, {})
    for name, content in {
        "semicolons": saved(sep=";"),
        "tabs": saved(sep="\t"),
        "bars": saved(sep="|"),
        "decimal commas": saved(sep=";", decimal=","),
        "quoted decimal commas": saved(decimal=","),
        "thousands with commas": grouped(",", "."),
        "thousands with points": grouped(".", ","),
        "thousands with spaces": grouped("\u202f", ","),
        "byte-order mark": "\ufeff" + CLEAN,
        "CRLF": CLEAN.replace("\n", "\r\n"),
        "CR": CLEAN.replace("\n", "\r"),
        "no last line end": CLEAN.rstrip(),
        "blank lines": "\n" + CLEAN.replace("\n", "\n\n") + "  \n",
        "empty rows": ",,,,,\n" + CLEAN + ",,,,,\n,,\n",
        "a title": "Orders, by label; all towns\n\n" + CLEAN,
        "a padded title": "Orders;;;;;\nExported;2025-03-01;;;;\n;;;;;\n" + saved(sep=";", decimal=","),
        "a title that is the target's name": "label\n" + saved(sep="|"),
        "a sep line": "sep=;\n" + saved(sep=";"),
        "spaces": CLEAN.replace(",", " , "),
        "no-break spaces": CLEAN.replace(",", "\xa0,\xa0"),
        "all quoted": saved(quoting=csv.QUOTE_ALL),
        "spaces round quotes": saved(quoting=csv.QUOTE_ALL).replace(",", " , "),
        "no-break spaces inside values": saved().replace("St. Ives", "St.\N{NO-BREAK SPACE}Ives", 9),
        "trailing separator": CLEAN.replace("\n", ",\n"),
        "trailing separator on the header": f"{HEADER},\n{BODY}",
        "trailing separator on the rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
        "files joined end to end": saved(TABLE[:50]) + "\ufeff" + saved(TABLE[50:]),
        "the index of pandas": saved(index=True),
        "other column order": saved(TABLE[NAMES[::-1]]),
        "a column twice": saved(TABLE[[*NAMES, "width"]]),
        "an id and free text": saved(TABLE.assign(id=TABLE.index + 7, note=[f"Call no. {n}" for n in TABLE.index])),
        "NA for missing": saved(na_rep="NA"),
        "infinite for missing": saved(na_rep="-inf"),
        "separate accents": unicodedata.normalize("NFD", CLEAN),
        "dates with the day first": saved(date_format="%d/%m/%Y"),
        "dates with the month first": saved(date_format="%m/%d/%y"),
        "dates with points": saved(date_format="%d.%m.%Y"),
        "dates with names": saved(date_format="%B %d, %Y"),
        "dates with short names": saved(date_format="%d-%b-%y"),
        "dates with times": saved(date_format="%Y-%m-%dT%H:%M:%S.000Z"),
        "dates at 12 AM": saved(date_format="%m/%d/%Y %I:%M %p"),
        "yes and no": truths("Yes", "No"),
        "Y and N": truths("Y", "N"),
        "t and f": truths("t", "f"),
        "TRUE and FALSE": truths("TRUE", "FALSE"),
        "1 and 0": truths(1, 0),
        "labels in mixed case": CLEAN.replace(",yes\n", ",YES\n", 5),
    }.items()
} | {
    "upper-case extension": ("A.TSV", saved(sep="\t"), {}),
    "a text file": ("a.txt", saved(sep=";"), {}),
    "JSON Lines": ("a.jsonl", TABLE.to_json(orient="records", lines=True, date_format="iso"), {}),
    "JSON array": ("a.json", TABLE.to_json(orient="records", date_format="iso"), {}),
    "indented JSON array": ("a.json", "\r\n" + TABLE.to_json(orient="records", indent=2, date_format="iso"), {}),
    "Parquet": ("a.parquet", TABLE.to_parquet(), {}),
    "a workbook": ("a.xlsx", workbook(("Orders", CELLS)), {}),
    "a workbook with a title and notes": (
        "A.XLSX",
        workbook(("Notes", [["Read me"]]), ("Orders", [["Orders"], [], *([None, *row] for row in CELLS)])),
        {},
    ),
    "one of two sheets": ("a.xlsx", workbook(("2023", CELLS[:9]), ("2024", CELLS)), {"sheet": "2024"}),
    "own missing marker": ("a.csv", saved(na_rep="-999.0"), {"missing": ["-999"]}),
    "own delimiter": ("a.csv", saved(sep="~"), {"delimiter": "~"}),
    "no header": ("a.csv", BODY, {"columns": NAMES}),
    "no header, with decimal commas": ("a.csv", saved(header=False, sep=";", decimal=","), {"columns": NAMES}),
    "no header, with a title": ("a.csv", "|1x3 Cross validator\n" + BODY.replace("\n", ",\n"), {"columns": NAMES}),
    "another header": ("a.csv", "a,b,c,d,e,f\n" + BODY, {"columns": NAMES, "skip_lines": 1}),
    "other labels": ("a.csv", CLEAN.replace("s\n", "s.\n"), {"labels": {"yes.": "yes"}}),
    "UTF-16": ("a.csv", CLEAN.encode("utf-16"), {}),
    "Windows-1252": ("a.csv", CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
}
