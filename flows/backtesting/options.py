"""The options of a backtest, from what a user types."""

from dataclasses import dataclass
from typing import Self

from shardfit.core.errors import InputError
from shardfit.core.spans import Length, Unit


@dataclass(frozen=True)
class Span:
    """A length of time in seconds if it `has_unit`, and else a plain number."""

    option: str
    text: str
    amount: float
    has_unit: bool

    @classmethod
    def of(cls, option: str, given: str | float) -> Self:
        """Parse the value of an option, such as 14d or 3."""
        text = str(given).strip()
        length = Length.parse(text)
        if length is None or length.unit is Unit.PERCENT:
            raise InputError(f"{option} is {text!r}. Give a number with s, m, h, d or w, as in 14d.")
        return cls(option, text, length.amount, length.unit is Unit.SECONDS)

    def __str__(self) -> str:
        return f"{self.option} is {self.text!r}"


@dataclass(frozen=True)
class BacktestOptions:
    """The checked values of --every, --nights and --label-delay."""

    every: Span | None
    nights: int | None
    label_delay: Span | None

    @classmethod
    def of(cls, every: str | float | None, nights: int | None, label_delay: str | float | None) -> Self:
        """Check the options as they were given. A label delay of 0 is the same as none."""
        if nights is not None and (not isinstance(nights, int) or nights < 1):
            raise InputError(f"--nights is {nights!r}. Give a whole number from 1 up, or leave it out for all nights.")
        period = None if every is None else Span.of("--every", every)
        if period and not period.amount:
            raise InputError(f"{period}. Give more than 0, as in 14d.")
        delay = None if label_delay is None else Span.of("--label-delay", label_delay)
        if delay and not delay.amount:
            delay = None
        return cls(period, nights, delay)

    def describe(self) -> object:
        """Describe the options as a JSON value, for a backtest's identity. It is the same for 2w and 14d."""
        spans = [[span.amount, span.has_unit] if span else None for span in (self.every, self.label_delay)]
        return [self.nights, spans]
