"""Numbers and truth values as people write them."""

import re
import unicodedata
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardfit.learning.inputs.readings import MARKS, Mark

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_NO = pa.scalar(False)
_NO_TEXT = pa.scalar(None, pa.string())
_VALUES_TRIED_FIRST = 100
_SPACES = r"\p{Zs}'" "\N{RIGHT SINGLE QUOTATION MARK}"
_MINUS = "\\-\N{MINUS SIGN}"
_PLAIN = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_MAY_BE_FORMATTED = r"^[A-Z]{0,3}[^A-Za-z/:]+([A-Z]{1,3}[^A-Za-z]*|e[+-]?\d+)?$"


def _number_pattern(point: str, grouping: str) -> str:
    """Build the pattern for numbers with this decimal point, and this sign between thousands."""
    grouped = rf"[1-9]\d{{0,2}}([{grouping}{_SPACES}]\d{{3}})+"
    if grouping == ",":
        # India groups 1,23,456.
        grouped += r"|[1-9]\d?(,\d\d)+,\d{3}"
    return rf"(?i)^[+{_MINUS}]?((\d+({point}\d*)?|{point}\d+)(e[+-]?\d+)?|({grouped})({point}\d*)?|∞)$"


_FORMS: dict[Mark, str] = {".": _number_pattern(r"\.", ","), ",": _number_pattern(",", r"\.")}
# Such as $3 or 12%, and a ledger's negative ones, (3) or 3-.
_MONEY = r"(?:[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|BRL|MXN|ZAR)"
_DIGITS = rf"\p{{Zs}}*[.,]?\d[\d.,{_SPACES}]*"
_UNIT = rf"\p{{Zs}}?(?:{_MONEY}|%)"
_UNSIGNED = rf"(?:{_MONEY}{_DIGITS}|{_DIGITS}(?:{_UNIT})?)"
_NEGATIVE = rf"(?:\({_DIGITS}\)|{_DIGITS}-|[{_MINUS}]{_DIGITS})"
_AMOUNT = rf"^(?:[+{_MINUS}]?{_UNSIGNED}|\({_UNSIGNED}\)|{_UNSIGNED}-|{_MONEY}\p{{Zs}}*{_NEGATIVE}|{_NEGATIVE}{_UNIT})$"
_FULL_WIDTH = re.compile(r"[\uff01-\uff5e]")
_TRUTH_PAIRS = (("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t"), ("off", "on"), ("0", "1"))
TRUTHS = {word: truth for pair in _TRUTH_PAIRS for truth, word in enumerate(pair)}


class ParsedNumbers(NamedTuple):
    """What each text is if the decimal mark is a point, and if it is a comma. NaN where it is no number."""

    by_point: Floats
    by_comma: Floats
    # Where the texts with a currency or a percent sign are, by that sign.
    units: dict[str, Flags]

    def by(self, mark: Mark) -> Floats:
        """Return the numbers as this decimal mark reads them."""
        return self.by_point if mark == "." else self.by_comma

    @property
    def by_mark(self) -> dict[str, Floats]:
        """Both readings of the texts, by their decimal mark."""
        return {".": self.by_point, ",": self.by_comma}

    @property
    def by_either(self) -> Floats:
        """The reading with a decimal point, or else that with a comma."""
        return np.where(np.isnan(self.by_point), self.by_comma, self.by_point)

    @property
    def in_doubt(self) -> dict[Mark, Flags]:
        """Flags of the texts with two readings, such as 1.234 or 1,234, by their sign.

        A sign that has none is absent.
        """
        point = np.abs(self.by_point)
        comma = np.abs(self.by_comma)
        # A sign gives the smaller number when it is read as the decimal mark.
        by_sign = zip(MARKS, (point < comma, comma < point), strict=True)
        return {sign: where for sign, where in by_sign if where.any()}


def parse_numbers(text: pa.Array) -> ParsedNumbers:
    """Parse each text both with a decimal point and with a decimal comma."""
    has_comma = np.asarray(pc.find_substring(text, ",")) >= 0
    dotted = pc.replace_substring(text, ",", ".") if has_comma.any() else text
    point_at = np.asarray(pc.find_substring(dotted, "."))
    numbers = cast_to_floats(dotted)
    if numbers is None:
        numbers = _as_floats(dotted, matches(dotted, _PLAIN))
    has_point = (point_at >= 0) & ~has_comma
    thousands = _as_thousands(dotted, numbers, point_at)
    by_point = np.where(has_comma, thousands, numbers)
    by_comma = np.where(has_point, thousands, numbers)
    # The slower way is for the rest, such as 1,234.5 and $3.
    units = dict[str, Flags]()
    rest = np.isnan(numbers)
    if rest.any():
        rest &= matches(text, _MAY_BE_FORMATTED)
    if rest.any():
        formatted = _parse_formatted(text.filter(rest))
        by_point[rest] = formatted.by_point
        by_comma[rest] = formatted.by_comma
        for unit, where in formatted.units.items():
            units[unit] = rest.copy()
            units[unit][rest] = where
    return ParsedNumbers(by_point, by_comma, units)


def _as_thousands(dotted: pa.Array, numbers: Floats, point_at: NDArray[np.int32]) -> Floats:
    """Read the texts such as 1.234 as 1234, and all others as NaN.

    `dotted` has the texts with a point for any comma, `numbers` their values as decimals, and `point_at` the index of
    that point.
    """
    thousands = np.full(len(dotted), np.nan)
    may_group = (point_at > 0) & (np.abs(numbers) >= 1) & (np.abs(numbers) < 1000)
    may_group &= np.asarray(pc.binary_length(dotted)) == point_at + len(".234")
    if may_group.any():
        may_group[may_group] = matches(dotted.filter(may_group), r"^[+-]?[1-9]\d?\d?\.\d\d\d$")
        thousands[may_group] = np.round(numbers[may_group] * 1000)
    return thousands


def matches(text: pa.Array, pattern: str) -> Flags:
    """Flag the texts in which the pattern is found."""
    return np.array(pc.match_substring_regex(text, pattern).fill_null(_NO))


def are_truths(words: Collection[str]) -> bool:
    """Say whether the words spell both false and true, and nothing else.

    Short ones count only in whole pairs, since N and F may be near and far.
    """
    lowered = {word.lower() for word in words}
    spelled_out = lowered <= {"false", "true", "no", "yes", "0", "1"}
    whole_pairs = [pair for pair in _TRUTH_PAIRS if lowered.issuperset(pair)]
    paired = lowered == {word for pair in whole_pairs for word in pair}
    return (spelled_out or paired) and {TRUTHS[word] for word in lowered} == {0, 1}


def cast_to_floats(text: pa.Array | pa.ChunkedArray) -> Floats | None:
    """Parse texts that are all written as a program writes numbers, or else return None."""
    try:
        # Failing on many is slow, so a few are tried first.
        if len(text) > _VALUES_TRIED_FIRST:
            text[:_VALUES_TRIED_FIRST].cast(pa.float64())
        return np.array(text.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def _parse_formatted(text: pa.Array) -> ParsedNumbers:
    """Parse numbers that have a currency, a percent sign, grouped thousands or the digits of another script."""
    foreign = matches(text, r"[^\P{Nd}0-9]")
    if foreign.any():
        text = pc.replace_with_mask(text, foreign, pa.array(map(_in_ascii_digits, text.filter(foreign).to_pylist())))
    # A spreadsheet's accounting format shows zero as a dash.
    text = pc.replace_substring_regex(text, rf"^({_MONEY})\p{{Zs}}*-$|^-\p{{Zs}}*({_MONEY})$", r"0\1\2")
    units = {}
    is_amount = ~matches(text, r"^-?[\d.,]*$")
    is_amount[is_amount] = matches(text.filter(is_amount), _AMOUNT)
    if is_amount.any():
        amounts = text.filter(is_amount)
        codes = np.full(len(text), -1)
        signs = pc.dictionary_encode(pc.replace_substring_regex(amounts, r"[^A-Z\p{Sc}%]+", ""))
        codes[is_amount] = signs.indices
        units = {unit: codes == code for code, unit in enumerate(signs.dictionary.to_pylist()) if unit}
        digits = pc.utf8_trim_whitespace(pc.replace_substring_regex(amounts, rf"[^\d.,{_SPACES}]", ""))
        minus = pc.if_else(matches(amounts, f"[({_MINUS}]"), "-", "")
        text = pc.replace_with_mask(text, is_amount, pc.binary_join_element_wise(minus, digits, ""))
    by_point, by_comma = (_parse_with(text, mark, units.get("%")) for mark in _FORMS)
    return ParsedNumbers(by_point, by_comma, units)


def _parse_with(text: pa.Array, mark: Mark, is_percent: Flags | None) -> Floats:
    """Parse texts that have no unit by one decimal mark. Those that were percentages become fractions."""
    is_number = matches(text, _FORMS[mark])
    if not is_number.any():
        return np.full(len(text), np.nan)
    grouping = "." if mark == "," else ","
    text = pc.replace_substring(pc.if_else(is_number, text, _NO_TEXT), grouping, "")
    if matches(text, r"[^\d.,-]").any():
        for written, plain in ((f"[{_SPACES}]", ""), ("\N{MINUS SIGN}", "-"), ("∞", "inf")):
            text = pc.replace_substring_regex(text, written, plain)
    if is_percent is not None:
        # Dividing would round 12.3% to another number than 0.123.
        text = pc.binary_join_element_wise(text, pc.if_else(is_percent, "e-2", ""), "")
    return _as_floats(pc.replace_substring(text, ",", "."), is_number)


def _as_floats(text: pa.Array, is_number: Flags) -> Floats:
    """Cast the flagged texts, and give NaN for the others."""
    if not is_number.all():
        text = pc.if_else(is_number, text, _NO_TEXT)
    return np.array(text.cast(pa.float64()))


def _in_ascii_digits(text: str) -> str:
    """Rewrite a number that has another script's digits, and any full-width signs beside them."""
    plain = _FULL_WIDTH.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return "".join(str(unicodedata.decimal(each, each)) for each in plain)
