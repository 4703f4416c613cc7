"""Each column's decimal mark and unit, settled once over all of a task's training files."""

import sys
from collections.abc import Sequence
from typing import Literal, cast

from shardfit.data.columns.type_inference import ColumnSummary
from shardfit.learning.inputs.readings import Mark, NumberForm, Readings

_LEAST_SHARE = 0.05


def with_number_forms(
    readings: Readings, numbers: Sequence[ColumnSummary], categories: Sequence[ColumnSummary]
) -> Readings:
    """Return the readings with the default decimal mark, and a form for each column that departs from it.

    A form records a column's decimal mark, thousands signs and unit. The default is the mark that all columns with
    trusted evidence agree on, and else a point. A column of categories gets a form only if it holds numbers with both
    marks, so that 1,5 and 1.5 become one category.
    """
    # A stray comma must not speak for other columns, unless semicolons back it up.
    trusted = [each for each in numbers if each.marks.is_plain or each.marks.choice == "." or ";" in each.delimiters]
    shown = {cast(Mark, mark) for each in trusted for mark in each.marks.rows}
    usual = shown.pop() if len(shown) == 1 else None
    decimal = usual or "."
    forms = []
    for each in numbers:
        form = _number_form(each, usual)
        if form != NumberForm(name=each.name, decimal=decimal):
            forms.append(form)
    for each in categories:
        form = _number_form(each, usual)
        has_two_marks = len(each.marks.rows) > 1 or (form.decimal == "," and "." in form.met)
        if each.holds_only_numbers and has_two_marks:
            forms.append(form)
    return readings.model_copy(update={"decimal": decimal, "forms": tuple(forms)})


def _number_form(column: ColumnSummary, usual: Mark | None) -> NumberForm:
    """Describe how a column writes its numbers: its decimal mark, unit and suffix.

    `usual` is the decimal mark that the other columns agree on. The unit is the commonest currency or %, and the suffix
    a word such as kg. `met` has the signs seen before a last group of three digits, as in 1.234.
    """
    decimal = _decimal_mark(column, usual)
    met = column.met | column.groupings
    unit = max(sorted(column.units), key=column.units.__getitem__, default="")
    highest = min(column.highest_percentage, sys.float_info.max) if unit == "%" else None
    return NumberForm(
        name=column.name,
        decimal=decimal,
        met=() if decimal == "unsure" else sorted(met),
        unit=unit,
        suffix="" if column.holds_durations else column.suffix,
        highest_percentage=highest,
    )


def _decimal_mark(column: ColumnSummary, usual: Mark | None) -> Mark | Literal["unsure"]:
    """Settle a column's decimal mark, or return "unsure" if the evidence conflicts or is too weak.

    `marks` counts the values that only one mark can read, such as 0,5, and these decide first. `met` has the signs in
    values with two readings, such as 1.234. With only those, `usual` decides, which is the mark that the other columns
    agree on. Semicolons between a file's fields hint at a decimal comma.
    """
    marks = column.marks
    has_semicolons = ";" in column.delimiters
    if len(marks.rows) > 1:
        return "unsure"
    if marks.choice == ",":
        # One 0,5 among many such as 2.125 may be a slip.
        is_backed = marks.share >= _LEAST_SHARE or "." in column.groupings or has_semicolons or "." not in column.met
        return "," if is_backed else "unsure"
    if marks.choice == ".":
        return "."
    if not column.met:
        return usual or "."
    if usual == "," and "." in column.met:
        # Between commas, or outside a text file, that other column may hold lists such as 3,4.
        return "unsure" if column.delimiters & {",", None} else ","
    if usual:
        return usual
    return "." if column.met == {"."} and not has_semicolons else "unsure"
