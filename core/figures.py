"""Formatting metrics for people to read."""

import math
from collections.abc import Sequence

_DECIMALS = 4
_DIGITS = 5
# A difference is known less exactly than its terms.
_DIGITS_OF_A_DIFFERENCE = 3
# Outside these, a number has too many zeros to count.
_SMALLEST = 1e-6
_LARGEST = 1e15


def figure(value: float | None) -> str:
    """Write a number like 0.000123, 0.9188, 19.968 or 97,386."""
    if value is None:
        return ""
    if value and not _SMALLEST <= abs(value) < _LARGEST:
        return f"{value:.3g}"
    return f"{value:,.{_decimals(value, _DIGITS)}f}"


def difference(value: float, interval: Sequence[float] | None) -> str:
    """Write a change and its interval with the same decimals, like +0.0031 (-0.0020 to +0.0082)."""
    largest = max(map(abs, interval or [value]))
    decimals = _decimals(largest, _DIGITS_OF_A_DIFFERENCE) if _SMALLEST <= largest < _LARGEST else _DECIMALS
    if interval is None:
        return f"{value:+,.{decimals}f}"
    return f"{value:+,.{decimals}f} ({interval[0]:+,.{decimals}f} to {interval[1]:+,.{decimals}f})"


def _decimals(value: float, digits: int) -> int:
    """Choose how many decimals show about `digits` significant digits. A value below 0.001 gets three such digits."""
    whole_digits = math.floor(math.log10(abs(value))) + 1 if value else 0
    if whole_digits <= -3:
        return 3 - whole_digits
    return min(max(digits - whole_digits, 0), _DECIMALS)
