"""Units that are written as words after a number, as in 72 kg. One is a unit only if a column's numbers share it."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardfit.data.values.number_forms import matches

# Arrow compiles a pattern at each call, which takes long for a class such as all letters. So these are kept plain.
_SPACE = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_SIGN = "$¢£¥€₹₽₩"
# A whole number that is padded beyond two digits is a code.
_DIGITS = rf"0\d?|[1-9](?:[\d.,'\x{{2019}}{_SPACE}]*\d)?|\d*[.,]\d+"
_NUMBER = rf"[+\x{{2212}}-]?[{_SIGN}]?(?:{_DIGITS})(?:[eE][+-]\d+)?(?:[{_SPACE}]?[{_SIGN}%])?"
_START = rf"[a-zA-Z/'\x22]|[^\x00-\x7f{_SPACE}{_SIGN}]"
_MEASURE = rf"^(?P<number>{_NUMBER})[{_SPACE}]*(?P<suffix>(?:{_START})[^\s,;:@]*(?: [^\s\d,;:@][^\s,;:@]*){{0,2}})$"
_MULTIPLE = re.compile(r"(?i)(k|m|mn|mio|b|bn|cr|thousand|million|billion|lakh|crore)s?\b")
# Up to this length, a unit is a symbol, in which M and m differ and a last s is no plural.
_LONGEST_SYMBOL = 2
_LONGEST_MEASURE = 60


def split_suffixes(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Split each text into a number and its suffix. Both are null for any other text."""
    # Taking a text apart is far slower than matching it.
    is_measure = matches(text, _MEASURE) & (np.asarray(pc.binary_length(text)) <= _LONGEST_MEASURE)
    measures = pc.if_else(is_measure, text, pa.scalar(None, text.type))
    if not is_measure.any():
        return measures, measures
    numbers, suffixes = pc.extract_regex(measures, _MEASURE).flatten()
    return numbers, suffixes


def without_suffix(text: pa.Array, suffix: str | None = None) -> pa.Array:
    """Take this suffix off the numbers that have it in any spelling, or with None whichever they have."""
    numbers, suffixes = split_suffixes(text)
    if suffix is None:
        return pc.coalesce(numbers, text)
    spellings = [each for each in suffixes.drop_null().unique().to_pylist() if unit_of(each) == unit_of(suffix)]
    return pc.if_else(pc.is_in(suffixes, pa.array(spellings, pa.string())), numbers, text)


def unit_of(suffix: str) -> str:
    """Normalize a suffix, so that the spellings of one unit, such as kg, KG and Kgs, are equal.

    Dots and spaces go, and so does the plural s of a longer word. A two-letter symbol keeps the case of a first m,
    since mW is not MW.
    """
    letters = re.sub("[. ]", "", suffix)
    if len(letters) > _LONGEST_SYMBOL:
        letters = re.sub("[sS]$", "", letters)
    if len(letters) == _LONGEST_SYMBOL and letters[0] in "mM":
        return letters[0] + letters[1].casefold()
    return letters.casefold()


def is_a_multiplier(suffix: str) -> bool:
    """Say whether a suffix scales its number, as in 12k, so that a bare 300 beside it is on another scale."""
    return bool(_MULTIPLE.match(suffix))
