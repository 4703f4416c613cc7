"""The size of the numbers in a dataset's items, for telling when their unit changes or they go blank."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np

from shardfit.configs.retraining import RetrainConfig
from shardfit.core.records import Record
from shardfit.learning.modules.items import array_of, parts_of

_MOST_PARTS = 64
_MOST_LABELS = 20
# A sample all but never misses a label that is this common.
_COMMON_SHARE = 0.06


class PartProfile(Record):
    """Of one part of an item, such as its image. `sizes` are a low, the median and a high root mean square."""

    sizes: tuple[float, float, float]
    # Ids have no scale, and a single number may be a label, which input to predict need not have.
    has_scale: bool
    is_array: bool
    blank_share: float
    # Of a whole number with few values, such as a label, the share of each.
    shares: dict[int, float]


class ItemProfile(Record):
    parts: dict[str, PartProfile]

    @classmethod
    def of(cls, items: Iterable[Any]) -> Self:
        seen = defaultdict(list)
        for item in items:
            for name, leaf in parts_of(item)[:_MOST_PARTS]:
                if (values := array_of(leaf)) is not None and values.size:
                    wide = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
                    has_scale = values.dtype.kind == "f" or values.dtype == np.uint8
                    seen[name].append(
                        (np.sqrt(np.mean(wide**2)), has_scale, values.size > 1, not np.ptp(wide), wide.flat[0])
                    )
        parts = {}
        for name, rows in seen.items():
            sizes, has_scale, is_array, is_blank, firsts = np.array(rows).T
            counts = Counter() if has_scale.any() or is_array.any() else Counter(map(int, firsts))
            parts[name] = PartProfile(
                sizes=np.quantile(sizes, [0.05, 0.5, 0.95]).tolist(),
                has_scale=has_scale.all(),
                is_array=is_array.any(),
                blank_share=(is_blank * is_array).mean(),
                shares={each: count / len(rows) for each, count in counts.items() if len(counts) <= _MOST_LABELS},
            )
        return cls(parts=parts)

    def lost_labels(self, now: Self, limits: RetrainConfig) -> Iterator[str]:
        for name, part in self.parts.items():
            kept = now.parts[name].shares if name in now.parts and name not in limits.unchecked else {}
            for label, share in part.shares.items() if kept else ():
                if share >= _COMMON_SHARE and label not in kept:
                    yield f"part {name!r} of an item was {label} in {share:.0%} of the items, and now is in none."

    def faults(self, now: Self, limits: RetrainConfig, *, labelled: bool) -> Iterator[str]:
        for name in (name for name in self.parts if name in now.parts and name not in limits.unchecked):
            (low, typical, high) = self.parts[name].sizes
            found = now.parts[name]
            part = f"part {name!r} of an item" if name else "an item"
            factor = limits.max_scale_change
            is_compared = found.has_scale and high and (labelled or found.is_array)
            if found.blank_share - self.parts[name].blank_share > limits.max_missing_rise:
                yield (
                    f"{part} has gone blank: it was one value throughout in {self.parts[name].blank_share:.0%} of the "
                    f"items, and now is in {found.blank_share:.0%}."
                )
            elif is_compared and not low / factor <= found.sizes[1] <= high * factor:
                values = f"{typical:.4g} and is now {found.sizes[1]:.4g}"
                yield f"{part} has changed its scale: a typical value was {values}."
