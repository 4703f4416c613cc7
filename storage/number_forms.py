"""Numbers and truth values as people write them."""

from collections.abc import Collection
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Mark = Literal[".", ",", "unsure"]
"""A column's decimal mark. If unsure, 1.234 is no number, since the point may group thousands."""

_NO_TEXT = pa.scalar(None, pa.string())
_SPACES = r"\p{Zs}'" "\N{RIGHT SINGLE QUOTATION MARK}"
_MINUS = "\N{MINUS SIGN}"


def _form(point: str, grouping: str = "") -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{grouping}{_SPACES}]\d{{3}})+)"
    return rf"(?i)^[+\-{_MINUS}]?(({whole}({point}\d*)?|{point}\d+)(e[+-]?\d+)?|inf|infinity|∞)$"


_PLAIN = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_FORMS: dict[Mark | None, str] = {
    ".": _form(r"\.", ","),
    ",": _form(",", "."),
    None: _form(r"\."),
    "unsure": _form(r"\."),
}
_TRUTH_PAIRS = (("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t"), ("off", "on"), ("0", "1"))
TRUTHS = {word: truth for pair in _TRUTH_PAIRS for truth, word in enumerate(pair)}


def plain_numbers(text: pa.Array, mark: Mark | None) -> pa.Array:
    """Each number as a program would write it, and null for the rest."""
    is_number = pc.match_substring_regex(text, _FORMS[mark])
    if mark == "unsure":
        is_number = pc.and_not(is_number, pc.match_substring_regex(text, rf"^[+\-{_MINUS}]?[1-9]\d?\d?\.\d\d\d$"))
    numbers = pc.if_else(is_number, text, _NO_TEXT)
    if mark == "," or not pc.all(pc.match_substring_regex(numbers, _PLAIN), min_count=0).as_py():
        numbers = pc.replace_substring_regex(numbers, f"[{'.' if mark == ',' else ','}{_SPACES}]", "")
        for written, plain in ((",", "."), (_MINUS, "-"), ("∞", "inf")):
            numbers = pc.replace_substring(numbers, written, plain)
    return numbers


def parse_numbers(text: pa.Array, mark: Mark | None = None) -> NDArray[np.float64]:
    return np.asarray(plain_numbers(text, mark).cast(pa.float64()))


def marks_shown(text: pa.Array) -> tuple[set[Mark], int]:
    """The decimal marks under which alone some value is a number, and how many values are one under either."""
    point, comma = (np.asarray(pc.match_substring_regex(text, _FORMS[mark])) for mark in (".", ","))
    shown: dict[Mark, NDArray[np.bool_]] = {".": point & ~comma, ",": comma & ~point}
    return {mark for mark, where in shown.items() if where.any()}, int((point | comma).sum())


def are_truths(words: Collection[str]) -> bool:
    """Whether these spell both false and true, and nothing else. N and F may be near and far, so pairs are whole."""
    lowered = {word.lower() for word in words}
    spelled_out = lowered <= {"false", "true", "no", "yes", "0", "1"}
    paired = lowered == {word for pair in _TRUTH_PAIRS if lowered.issuperset(pair) for word in pair}
    return (spelled_out or paired) and {TRUTHS[word] for word in lowered} == {0, 1}
