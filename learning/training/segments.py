"""Several optimizers that together step every parameter once."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

from torch import Tensor, optim

from shardfit.core.errors import InputError, listed
from shardfit.learning.sync.partitions import laid_out_like, views_of


class Segment(NamedTuple):
    """A range of a flat vector, and a function that makes its optimizer from a list of parameters."""

    start: int
    length: int
    optimizer: Callable[[list[Tensor]], optim.Optimizer]


class Segments:
    """`parameters` are named, in the order of the flat vector. Each must be in exactly one of the optimizers."""

    def __init__(self, parameters: Mapping[str, Tensor], optimizers: Sequence[optim.Optimizer]) -> None:
        self.parameters = list(parameters.values())
        self.optimizers = list(optimizers)
        owned = [id(each) for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]
        owners = dict.fromkeys(map(id, self.parameters), 0)
        for each in owned:
            owners[each] = owners.get(each, 0) + 1
        if gaps := [name for name, each in parameters.items() if not owners[id(each)]]:
            raise InputError(f"The optimizer segments leave a gap: none has {listed(gaps, 5)}. Add one that does.")
        if twice := [name for name, each in parameters.items() if owners[id(each)] > 1]:
            raise InputError(f"The optimizer segments overlap at {listed(twice, 5)}. Leave each in one of them.")

    @classmethod
    def over(cls, weights: Tensor, segments: Mapping[str, Segment], offset: int = 0) -> Self:
        """Optimizers that step a flat vector in place.

        If it is a partition that starts at `offset`, each segment is cut down to its overlap with it.
        """
        views = {}
        optimizers = []
        covered = 0
        for name, segment in sorted(segments.items(), key=lambda pair: pair[1].start):
            start = max(segment.start - offset, 0)
            stop = min(segment.start + segment.length - offset, len(weights))
            if stop <= start:
                continue
            if start != covered:
                raise _misfit(covered + offset, start + offset, f"before {name!r}")
            views[name] = weights.detach()[start:stop]
            covered = stop
            optimizers.append(segment.optimizer([views[name]]))
        if covered != len(weights):
            raise _misfit(covered + offset, len(weights) + offset, "at the end")
        return cls(views, optimizers)

    def set_gradient(self, gradient: Tensor) -> None:
        """Give each parameter its range of a flat gradient."""
        for parameter, view in zip(self.parameters, views_of(gradient, self.parameters), strict=True):
            parameter.grad = laid_out_like(parameter, view)


def _misfit(covered: int, start: int, where: str) -> InputError:
    fault = "leave a gap" if start > covered else "overlap"
    return InputError(
        f"The optimizer segments {fault} from {min(covered, start)} to {max(covered, start)}, {where}. "
        "Make them cover each weight once."
    )
