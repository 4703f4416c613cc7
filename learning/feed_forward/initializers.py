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
        """Initialize one parameter in place: zero a bias, draw a matrix, and leave any other vector alone."""
        if "bias" in name.rpartition(".")[2]:
            tensor.zero_()
        elif tensor.ndim > 1:
            self.draw(tensor)

    def draw(self, weights: Tensor) -> None:
        """Fill a tensor of weights in place."""
        raise NotImplementedError

    def _require_positive(self, key: str) -> None:
        """Refuse a setting, named by `key`, that is not above 0."""
        if not getattr(self, key) > 0:
            raise InputError(f"{self}: {key} must be above 0.")


@dataclass(frozen=True)
class Uniform(_Scheme):
    """Draws weights uniformly within ±`scale`, and zeroes biases.

    Args:
        scale: The largest size of a weight.

    Example:
        >>> shardfit.FeedForward(module).set_initializer(shardfit.Uniform(0.05))
    """

    scale: float = 0.07

    def __post_init__(self) -> None:
        self._require_positive("scale")

    def draw(self, weights: Tensor) -> None:
        weights.uniform_(-self.scale, self.scale)


@dataclass(frozen=True)
class Normal(_Scheme):
    """Draws weights from a normal distribution around 0, and zeroes biases.

    Args:
        sigma: The standard deviation.

    Example:
        >>> shardfit.FeedForward(module).set_initializer(shardfit.Normal(0.02))
    """

    sigma: float = 0.01

    def __post_init__(self) -> None:
        self._require_positive("sigma")

    def draw(self, weights: Tensor) -> None:
        weights.normal_(0, self.sigma)


@dataclass(frozen=True)
class Xavier(_Scheme):
    """Draws weights at the scale sqrt(`magnitude` / fan), and zeroes biases.

    Args:
        rnd_type: Whether that scale is the bound of a uniform distribution, or the sigma of a Gaussian one.
        factor_type: Whether the fan is the layer's fan-in, its fan-out, or the mean of the two.
        magnitude: The numerator.

    Example:
        >>> shardfit.FeedForward(module).set_initializer(shardfit.Xavier("gaussian", "in", 2))
    """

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
    """Chooses an initializer for each parameter by its name.

    Args:
        initializers: Initializers by regular expression. The first that matches the start of a name is used.

    Example:
        >>> mixed = shardfit.Mixed({"embedding": shardfit.Normal(0.1), ".*": shardfit.Xavier()})
        >>> shardfit.FeedForward(module).set_initializer(mixed)
    """

    initializers: Mapping[str, Initializer]

    def __post_init__(self) -> None:
        for pattern in self.initializers:
            try:
                re.compile(pattern)
            except re.error as error:
                raise InputError(f"Mixed has {pattern!r}, which is no regular expression: {error}.") from None

    def __call__(self, name: str, tensor: Tensor) -> None:
        """Initialize a parameter with the first initializer whose pattern matches its name."""
        for pattern, initializer in self.initializers.items():
            if re.match(pattern, name):
                initializer(name, tensor)
                return
        raise InputError(f"set_initializer: none of {listed(list(self.initializers))} matches {name!r}. End with '.*'.")
