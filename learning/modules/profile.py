"""The size of the numbers in a dataset's items, for telling when their unit changes or they go blank."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardfit.core.records import Record
from shardfit.learning.modules.items import array_of, parts_of

_MOST_PARTS = 64
_MOST_LABELS = 20
_QUANTILES = (0.05, 0.5, 0.95)


class _PartSummary(NamedTuple):
    """One part of one item. Its `size` is the root mean square of its values."""

    size: float
    has_scale: bool
    is_array: bool
    is_constant: bool
    first_value: float

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        """Summarize the values of one part of an item. Only floats and bytes, such as pixels, have a scale."""
        wide = np.where(np.isfinite(values), values, 0).astype(np.float64)
        has_scale = values.dtype.kind == "f" or values.dtype == np.uint8
        return cls(
            size=np.sqrt(np.mean(wide**2)),
            has_scale=has_scale,
            is_array=values.size > 1,
            is_constant=not np.ptp(wide),
            first_value=wide.flat[0],
        )


class PartProfile(Record):
    """One part of the items, such as their images. `sizes` are a low, the median and a high root mean square."""

    sizes: tuple[float, float, float]
    # Ids have no scale, and a single number may be a label, which input to predict need not have.
    has_scale: bool
    is_array: bool
    blank_share: float
    # Of a whole number with few values, such as a label, the share of each.
    shares: dict[int, float]

    @property
    def varies(self) -> bool:
        """Whether this part of the items takes several values, or differs in its root mean square between items."""
        return len(self.shares) > 1 or len(set(self.sizes)) > 1

    @classmethod
    def of(cls, summaries: Sequence[_PartSummary]) -> Self:
        """Pool the summaries of one part over many items. A whole number with few values gets each one's share."""
        is_array = any(each.is_array for each in summaries)
        shares = {}
        if not is_array and not any(each.has_scale for each in summaries):
            counts = Counter(int(each.first_value) for each in summaries)
            if len(counts) <= _MOST_LABELS:
                shares = {label: count / len(summaries) for label, count in counts.items()}
        return cls(
            sizes=np.quantile([each.size for each in summaries], _QUANTILES).tolist(),
            has_scale=all(each.has_scale for each in summaries),
            is_array=is_array,
            blank_share=sum(each.is_array and each.is_constant for each in summaries) / len(summaries),
            shares=shares,
        )


class ItemProfile(Record):
    """The profile of each numeric part of a dataset's items, by its name."""

    parts: dict[str, PartProfile]

    @classmethod
    def of(cls, items: Iterable[Any]) -> Self:
        """Profile each numeric part of these items, such as their images and their labels."""
        summaries = defaultdict(list)
        for item in items:
            for name, leaf in parts_of(item)[:_MOST_PARTS]:
                values = array_of(leaf)
                if values is not None and values.size:
                    summaries[name].append(_PartSummary.of(values))
        return cls(parts={name: PartProfile.of(each) for name, each in summaries.items()})
