"""However a table is written down, it splits into the same rows, or a message names the line."""

import csv
import io
import re
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st
from samples import from_text, prepared, settings_for
from saved_forms import CELLS, workbook

from shardfit import InputError
from shardfit.configs.reading import ReadConfig
from shardfit.data.formats.readers import open_tables
from shardfit.data.values import rows as blocks
from shardfit.storage.fs.sources import find_sources


def read_back(content, name="a.csv", wanted=("label",), **read):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(content if isinstance(content, bytes) else content.encode())
        (table,) = open_tables(find_sources([f"{folder}/{name}"], "train"), ReadConfig(**read), wanted=wanted)
        columns = ([blocks.as_written(each).to_pylist() for each in block.table.columns] for block in table.blocks())
        return [[cell.strip() for cell in row] for block in columns for row in zip(*block, strict=True)]


letters = st.characters(codec="utf-8", exclude_characters="\x00\ufeff") | st.sampled_from(",;|\t\"' 1")
cells = st.text(letters, max_size=6).map(str.strip)
tables = st.integers(2, 5).flatmap(
    lambda width: st.lists(st.lists(cells, min_size=width, max_size=width).filter(any), min_size=1)
)


@settings(max_examples=300)
@given(
    tables,
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "\ufeff", "\n", "Report\n", "\ufeffReport\r\n\r\n"]),
    st.booleans(),
)
def test_a_random_table_in_any_dialect_reads_back_equal(rows, delimiter, line_end, quoting, top, trailing):
    text = io.StringIO()
    # With this line end, the csv module quotes both kinds of line break.
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\r\n")
    header, lines = [*"abcd"[: len(rows[0]) - 1], "label"], []
    for row in [header, *(row + [""] * trailing for row in rows)]:
        text.seek(text.truncate(0))
        writer.writerow(row)
        lines.append(text.getvalue()[:-2] + line_end)
    breaks = any("\n" in cell or "\r" in cell for row in rows for cell in row)
    found = read_back(top + "".join(lines), quotes=True if breaks else None)
    assert found == rows[: len(found)]
    # Words in the first column of the last rows cannot be told from a footnote that a spreadsheet has padded.
    assert found == rows or (found and re.search(r"[^\W\d_].*[ :]|[ :].*[^\W\d_]", rows[len(found)][0], re.DOTALL))


@given(tables.map(lambda rows: [[" ".join(cell.split()) for cell in row] for row in rows]))
def test_no_row_of_a_tab_separated_text_swallows_another(rows):
    lines = [[*"abcd"[: len(rows[0]) - 1], "label"], *rows, ['"open', *rows[0][1:]]]
    assert read_back("".join("\t".join(line) + "\n" for line in lines), "a.tsv") == lines[1:]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_with_no_names_to_go_by_a_sniffer_finds_the_delimiter(delimiter):
    rows = [["1,5", "2,25", "a"], ["3,5", "4,75", "b"], ["7,1", "0,5", "a"]]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    assert read_back(text.getvalue(), columns=["x", "y", "label"]) == rows


def test_a_quoted_value_may_cross_the_end_of_a_block(monkeypatch):
    monkeypatch.setattr(blocks, "_MOST_ROWS_PER_BLOCK", 3)
    rows = [[f"line\n\n{number}" if number % 4 == 2 else str(number), "a"] for number in range(30)]
    text = io.StringIO()
    csv.writer(text).writerows([["x", "label"], *rows])
    assert read_back(text.getvalue()) == rows
    with pytest.raises(InputError, match="line 46 has 3 fields,"):
        read_back(text.getvalue() + "too,long,row\n")


READ_AS = {
    "quotes that enclose": ('x\tlabel\n"a ""b"""\tc\n"d\ne"\tf\n', {}, [['a "b"', "c"], ["d\ne", "f"]]),
    "quotes that enclose a tab": ('x\tlabel\n"a\tb"\tc\nd\te\n', {}, [["a\tb", "c"], ["d", "e"]]),
    "an enclosed tab before a missing value": ('x\tlabel\n"a\tb"\t\n', {}, [["a\tb", ""]]),
    "stray quotes at both ends of a row": ('x\tlabel\n"a\tb"\nc\td\n', {}, [['"a', 'b"'], ["c", "d"]]),
    "two stray quotes": ('x\tlabel\n"\tb\n3\ta\n"\tb\n', {}, [['"', "b"], ["3", "a"], ['"', "b"]]),
    "a quotation": ('x\tlabel\n"Go"\ta\n"Go" he said\tb\n', {}, [['"Go"', "a"], ['"Go" he said', "b"]]),
    "quotes turned off": ('x,label\n"big,a\n5",b\n', {"quotes": False}, [['"big', "a"], ['5"', "b"]]),
    "quotes turned on": ('x,label\n"big,a\n5",b\n', {"quotes": True}, [["big,a\n5", "b"]]),
    "a letter": ('x,label\n"Dear Sir,\nthanks",a\n', {}, [["Dear Sir,\nthanks", "a"]]),
    "bars within values": ("x,label\na|b|c|d,1\ne|f|g|h,2\n", {}, [["a|b|c|d", "1"], ["e|f|g|h", "2"]]),
    "a value that is the target's name": (",x,label\n0,1,label\n", {}, [["0", "1", "label"]]),
    "one column": ('label\na;b\n""\n\nc|d\n', {}, [["a;b"], [""], [""], ["c|d"]]),
    "a name on two lines": ('"x\n(cm)",label\n1,a\n', {}, [["1", "a"]]),
    "R's row names": ('"x","label"\n"7",1,"a"\n"Fiat",2,"b"\n', {}, [["7", "1", "a"], ["Fiat", "2", "b"]]),
    "R's row numbers": ("x\tlabel\n1\t5\ta\n2\t6\tb\n3\t5\ta\n", {}, [list("15a"), list("26b"), list("35a")]),
    "row numbers and a last separator": ("x,label\n1,a,\n2,b,\n3,a,\n", {}, [list("1a"), list("2b"), list("3a")]),
    "short rows with no header": ("1\t2\n3\t4\ta\n", {"columns": ["x", "y", "label"]}, [["1", "2", ""], list("34a")]),
    "a last short row like others": ("x,label,y\n1,a\n2,b,3\n4,c", {}, [["1", "a", ""], list("2b3"), ["4", "c", ""]]),
    "runs of spaces": ("x  label\n1   a\n", {"delimiter": " "}, [["1", "a"]]),
}


@pytest.mark.parametrize("form", READ_AS)
def test_hard_cases(form):
    content, read, rows = READ_AS[form]
    assert read_back(content, **read) == rows


REFUSED = {
    "a quote that never closes": ('x,label\n1,a\n"2,b\n3,a\n', "line 3: cannot split the row.*read.quotes"),
    "two stray quotes": ('x,label\n1,a\n"2,b\n3",a\n', "line 3: a quoted value runs over lines.*read.quotes"),
    "a comma that shifts a blank": ("x,label,note\n1,a,\n1,5,b,\n", "line 3 has 4 fields, but the table has 3"),
    "stray quotes that leave a short row": ('x,y,label\n1,2,a\n3,"4,b\n5,6,c"\n', "line 3: a quoted value runs over"),
    "another separator": ("x,y,label\n1,2,a\n3;4;b\n", "line 3 has ';' between its fields, but the table has ','"),
    "a field too many before a last separator": ("x,label,\n1,a\n1,5,b\n", "line 3 has 3 fields"),
    "a cut within a row": ("x,y,label\n1,2,a\n3,4", "stops within line 3, after 2 of 3 fields"),
    "a cut within a text": ("x,label\nwhat a film,a\nnot my sort of", "stops within line 3"),
    "a cut among short rows": ("x,y,label\n1,2,a\n3,4\n5", "stops within line 4"),
    "row names": ("x,label\nr1,1,a\n", "line 2 has 3 fields.* as R writes it"),
    "a decimal comma in every row": ("x,label\n1,5,a\n2,5,b\n4,5,a\n", "line 2 has 3 fields"),
    "twins that differ": ("label,x,label\na,1,a\na,2,b\n", "line 3: the columns named 'label'.*read.duplicates"),
    "a NUL in the first row": ("x,label\n1,sand\0\n", r"line 2 holds a NUL character, in '1,sand\\x00'"),
    "a NUL within a quoted value": ("x,label\n" + "1,a\n" * 200 + '2,"b\nc\0"\n', "line 203 holds a NUL"),
    "zeros after a crash": ("x,label\n1,a\n" + "\0" * 4096, "line 3 holds a NUL"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_what_cannot_be_split_is_named(fault):
    content, message = REFUSED[fault]
    with pytest.raises(InputError, match=message):
        read_back(content)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.txt", "x\tlabel\r\n1\tcafé 上\r\n"), ("a.jsonl", '{"x": "1", "label": "café 上"}\n')],
)
def test_a_byte_order_mark_names_the_encoding(encoding, name, text):
    assert read_back(f"\ufeff{text}".encode(encoding), name) == [["1", "café 上"]]


@given(tables, st.sampled_from(",;\t|"))
def test_rows_may_leave_off_their_empty_last_cells(rows, delimiter):
    rows = [[str(at), *(cell if cell.isalnum() else "" for cell in row)] for at, row in enumerate(rows)]
    header = [*"abcde"[: len(rows[0]) - 1], "label"]
    assert read_back("".join(delimiter.join(row).rstrip(delimiter) + "\n" for row in [header, *rows])) == rows


FARMS = [[name, str(size), "a"] for size, name in enumerate(["Kent", "North Wales", "Fife"] * 4)]
FOOTNOTES = [
    "Source: survey",
    "Source: survey,,\n",
    "\nProvisional figures\n2024\n\n",
    ",,\nNotes:,,\n1 Estimated,,\n,,\n",
    "Source: the district survey, 2024\n* Kent, Fife, Devon, and others are estimates.\n",
    "Source:,the survey,\n",
    '"Note: two\nlines"\n',
    "(12 rows)\n",
]


def farms(below):
    return "".join(",".join(row) + "\n" for row in [["name", "size", "label"], *FARMS]) + below


@pytest.mark.parametrize("below", FOOTNOTES)
@pytest.mark.parametrize("block", [6, 7, 100])
def test_footnotes_are_no_rows_wherever_a_block_ends(monkeypatch, below, block):
    monkeypatch.setattr(blocks, "_MOST_ROWS_PER_BLOCK", block)
    assert read_back(farms(below)) == FARMS


def test_a_sheet_may_have_footnotes():
    content = workbook(("A", [[None, "x", "label"], [None, 1, "a"], [None, 2, "b"], [], [None, "Source: survey"]]))
    assert read_back(content, "a.xlsx") == [["", "1", "a"], ["", "2", "b"]]


@pytest.mark.parametrize(
    "below",
    [
        "South Wales\n",
        "South Wales,,\n",
        "Isle of Man,3,\n",
        "\nIsle of Man,,b\nKent,4\n",
        "Note: old\nKent,4\nFife,5\n",
        ",,Note: called twice\n",
        "\n,,called twice\n",
        ",see above,b\n",
    ],
)
def test_a_last_row_with_gaps_is_no_footnote(below):
    expected = [[*line.split(","), "", ""][:3] for line in below.splitlines() if line]
    assert read_back(farms(below)) == FARMS + expected


def test_a_whole_row_is_data_if_its_text_is_not_in_the_first_column():
    assert read_back("a,label\n,0\n,:A\n") == [["", "0"], ["", ":A"]]


def test_texts_with_nothing_beside_them_are_no_footnotes():
    rows = [["it was a fine film", "a"], ["not my sort of thing", "b"], ["Verdict: dull.", ""]]
    assert read_back("x,label\n" + "".join(",".join(row).rstrip(",") + "\n" for row in rows)) == rows


def test_short_rows_and_footnotes_get_one_notice_each(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_MOST_ROWS_PER_BLOCK", 5)
    content = "x,label,y\n1,a,2\n" + "2,b\n3,a,4\n" * 6 + "\nSource: survey\nFigures are provisional.\n"
    data = from_text(tmp_path, content, dev_fraction=0)
    assert data.rows("train") == 13
    assert data.index().notices == (
        "In train, train.csv: Rows with too few fields, first in line 3, have empty cells at their end.",
        "In train, train.csv: 2 lines stood below the table, as a footnote does: 'Source: survey'.",
    )


def test_notes_that_have_no_room_name_their_files_from_the_last(tmp_path):
    for day in range(7):
        (tmp_path / f"{day}.csv").write_text(f"x,label\n{day},a\n9,b\nSource: survey\n")
    notices = prepared(settings_for(str(tmp_path / "*.csv"), "label", dev_fraction=0)).index().notices
    assert "In train, 2 further notes of this kind had no room here, on '6.csv', '5.csv'." in notices


def test_what_is_passed_over_or_doubtful_gets_a_notice(tmp_path):
    content = 'Sales\nx,label\n"a, b\nc, d\ne, f\ng",a\nx,label\nh,b\nTotal,b\n'
    assert from_text(tmp_path, content, dev_fraction=0).index().notices == (
        "In train, train.csv: 1 line stood above the table, as a title does: 'Sales'.",
        "In train, train.csv: The quoted value in line 3 runs over lines that look like rows of their own. "
        "Fix the quotes, or set read.quotes to false if they are plain text.",
        "In train, train.csv: The header stands again in line 7, which is no row.",
        "In train, train.csv: The line 9 has 'Total' but no sum of other rows, so it counts as data.",
    )


def test_columns_of_one_name_can_be_numbered_or_ignored(tmp_path):
    content = "x,x,y,label\n1,5,0,a\n2,9,3,b\n"
    numbered = from_text(tmp_path, content, dev_fraction=0, read={"duplicates": "numbered"}).index().task
    assert [(each.name, each.mean) for each in numbered.features.numbers] == [("x", 1.5), ("x.1", 7), ("y", 1.5)]
    assert from_text(tmp_path, content, dev_fraction=0, ignore="x").index().task.features.names == ["y"]


WORKBOOKS = {
    "two sheets": (workbook(("A", CELLS), ("B", CELLS)), {}, "sheets 'A', 'B'. Set read.sheet"),
    "no such sheet": (workbook(("A", CELLS)), {"sheet": "B"}, "no sheet 'B'. Set read.sheet to one of 'A'"),
    "an unsolved formula": (workbook(("A", [["x", "label"], ["=1+1", "a"]])), {}, "cell A2 holds a formula"),
    "a late note": (workbook(("A", [*CELLS, [*CELLS[1], "check"]])), {}, "row 162 has 'check' to the right"),
    "nothing": (workbook(("A", [])), {}, "a.xlsx is empty"),
    "cut short": (workbook(("A", CELLS))[:-200], {}, "Cannot read .*a.xlsx as xlsx"),
}


@pytest.mark.parametrize("fault", WORKBOOKS)
def test_a_workbook_that_cannot_be_read_is_named(fault):
    content, read, message = WORKBOOKS[fault]
    with pytest.raises(InputError, match=message):
        read_back(content, "a.xlsx", **read)


def test_a_formula_reads_as_its_saved_result():
    packed = io.BytesIO()
    rows = [["x", "label"], [1, "a"], ["=1+1", "b"], [3, "a"], ["=1+1", "b"]]
    with zipfile.ZipFile(io.BytesIO(workbook(("A", rows)))) as old, zipfile.ZipFile(packed, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"<v />", b"<v>2</v>").replace(b"<v></v>", b"<v>2</v>"))
    assert read_back(packed.getvalue(), "a.xlsx") == [["1", "a"], ["2", "b"], ["3", "a"], ["2", "b"]]
