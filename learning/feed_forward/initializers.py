"""Ways to draw a module's starting weights. An initializer is any function of a parameter's name and tensor."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from shardfit.core.errors import InputError, listed

Initializer = Callable[[str, Tensor], object]


class _Scheme:
    """Draws weights and zeroes biases. Other vectors, such as a normalising layer's gains, stay as they are."""

    def __call__(self, name: str, tensor: Tensor) -> None:
        if "bias" in name.rpartition(".")[2]:
            tensor.zero_()
        elif tensor.ndim > 1:
            self.draw(tensor)

    def draw(self, weights: Tensor) -> None:
        raise NotImplementedError

    def _require_positive(self, key: str) -> None:
        if not getattr(self, key) > 0:
            raise InputError(f"{self}: {key} must be above 0.")


@dataclass(frozen=True)
class Uniform(_Scheme):
    """Within ±`scale`."""

    scale: float = 0.07

    def __post_init__(self) -> None:
        self._require_positive("scale")

    def draw(self, weights: Tensor) -> None:
        weights.uniform_(-self.scale, self.scale)


@dataclass(frozen=True)
class Normal(_Scheme):
    sigma: float = 0.01

    def __post_init__(self) -> None:
        self._require_positive("sigma")

    def draw(self, weights: Tensor) -> None:
        weights.normal_(0, self.sigma)


@dataclass(frozen=True)
class Xavier(_Scheme):
    """The bound, or the sigma, is the root of `magnitude` over the fan-in, the fan-out or their mean."""

    rnd_type: Literal["uniform", "gaussian"] = "uniform"
    factor_type: Literal["avg", "in", "out"] = "avg"
    magnitude: float = 3.0

    def __post_init__(self) -> None:
        self._require_positive("magnitude")
        if self.rnd_type not in ("uniform", "gaussian") or self.factor_type not in ("avg", "in", "out"):
            raise InputError(f"{self}: rnd_type is uniform or gaussian, and factor_type is avg, in or out.")

    def draw(self, weights: Tensor) -> None:
        fan_out = len(weights)
        fan_in = weights[0].numel()
        fan = {"in": fan_in, "out": fan_out, "avg": (fan_in + fan_out) / 2}[self.factor_type]
        scheme = Uniform if self.rnd_type == "uniform" else Normal
        scheme(math.sqrt(self.magnitude / fan)).draw(weights)


@dataclass(frozen=True)
class Mixed:
    """For each parameter, the initializer of the first regular expression that matches the start of its name."""

    initializers: Mapping[str, Initializer]

    def __post_init__(self) -> None:
        for pattern in self.initializers:
            try:
                re.compile(pattern)
            except re.error as error:
                raise InputError(f"Mixed has {pattern!r}, which is no regular expression: {error}.") from None

    def __call__(self, name: str, tensor: Tensor) -> None:
        chosen = next((each for pattern, each in self.initializers.items() if re.match(pattern, name)), None)
        if chosen is None:
            raise InputError(
                f"set_initializer: none of {listed(list(self.initializers))} matches {name!r}. End with '.*'."
            )
        chosen(name, tensor)
