"""Several optimizers that together step every parameter once."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor, optim

from shardfit.core.errors import InputError, listed
from shardfit.learning.sync.partitions import laid_out_like, views_of


class Segment(NamedTuple):
    """A range of a flat vector that has an optimizer of its own.

    Args:
        start: The index of its first value.
        length: The number of its values.
        optimizer: A function that makes the optimizer from a list of parameters.

    Example:
        >>> Segment(0, 10, lambda parameters: torch.optim.Adam(parameters, lr=0.1))
    """

    start: int
    length: int
    optimizer: Callable[[list[Tensor]], optim.Optimizer]


class Segments:
    """Optimizers that together step each parameter exactly once.

    Args:
        parameters: The parameters by name, in the order of the flat vector.
        optimizers: Their optimizers.

    Example:
        >>> Segments(dict(model.named_parameters()), [torch.optim.SGD(model.parameters(), lr=0.1)])
    """

    def __init__(self, parameters: Mapping[str, Tensor], optimizers: Sequence[optim.Optimizer]) -> None:
        """Refuse optimizers that leave a parameter out, or that share one."""
        self.parameters = list(parameters.values())
        self.optimizers = list(optimizers)
        owners = Counter(id(each) for group in self.groups() for each in group["params"])
        if gaps := [name for name, each in parameters.items() if not owners[id(each)]]:
            raise InputError(f"The optimizer segments leave a gap: none has {listed(gaps, 5)}. Add one that does.")
        if twice := [name for name, each in parameters.items() if owners[id(each)] > 1]:
            raise InputError(f"The optimizer segments overlap at {listed(twice, 5)}. Leave each in one of them.")

    @classmethod
    def over(cls, weights: Tensor, segments: Mapping[str, Segment], offset: int = 0) -> Self:
        """Make optimizers that step a flat vector in place.

        Args:
            weights: The flat vector, or a partition of it.
            segments: The segments of the whole vector, by name.
            offset: Where the partition starts. Each segment is cut down to its overlap with it.

        Returns:
            The optimizers of the segments that overlap `weights`.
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

    def groups(self) -> list[dict[str, Any]]:
        """List the parameter groups of all optimizers."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def set_gradient(self, gradient: Tensor) -> None:
        """Give each parameter its range of a flat gradient."""
        for parameter, view in zip(self.parameters, views_of(gradient, self.parameters), strict=True):
            parameter.grad = laid_out_like(parameter, view)


def _misfit(covered: int, start: int, where: str) -> InputError:
    """Make the error for segments that reach up to `covered`, while the next one begins elsewhere, at `start`."""
    fault = "leave a gap" if start > covered else "overlap"
    return InputError(
        f"The optimizer segments {fault} from {min(covered, start)} to {max(covered, start)}, {where}. "
        "Make them cover each weight once."
    )
