"""Lengths of history as a user writes them: 180d, 5000 or 20%."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_LENGTH = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) *([smhdw%]?)")


class Unit(Enum):
    """What a length of history is measured in. A `PLAIN` number has no sign after it."""

    SECONDS = auto()
    PLAIN = auto()
    PERCENT = auto()


@dataclass(frozen=True)
class Length:
    """A length of history, in seconds, rows or percent."""

    amount: float
    unit: Unit

    @classmethod
    def parse(cls, given: object) -> Self | None:
        """Read a number from 0 up, alone or with s, m, h, d, w or a percent sign. Anything else gives None."""
        found = _LENGTH.fullmatch(str(given).strip())
        if not found:
            return None
        number, sign = found.groups()
        if sign in _SECONDS:
            return cls(float(number) * _SECONDS[sign], Unit.SECONDS)
        return cls(float(number), Unit.PERCENT if sign else Unit.PLAIN)

    @classmethod
    def of(cls, checked: object) -> Self:
        """Parse a length that the config has already checked, so that it cannot fail."""
        length = cls.parse(checked)
        assert length is not None
        return length
