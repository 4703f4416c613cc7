"""A replica's optimizer: building it, scheduling its rate, and its state as named tensors."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, optim

from shardfit.configs.schema import OptimizerConfig, ScheduleConfig, TrainingConfig
from shardfit.learning.network import Network


@dataclass(frozen=True)
class _Recipe:
    build: Callable[..., optim.Optimizer]
    default_lr: float
    options: Callable[[OptimizerConfig], dict[str, Any]]


def _adam_options(config: OptimizerConfig) -> dict[str, Any]:
    return {"betas": config.betas, "fused": True}


_RECIPES = {
    "adam": _Recipe(optim.Adam, 1e-3, _adam_options),
    "adamw": _Recipe(optim.AdamW, 1e-3, _adam_options),
    "sgd": _Recipe(optim.SGD, 0.05, lambda config: {"momentum": config.momentum}),
    "adadelta": _Recipe(optim.Adadelta, 1.0, lambda config: {"rho": config.rho}),
    "rmsprop": _Recipe(optim.RMSprop, 1e-3, lambda config: {"alpha": config.rho, "momentum": config.momentum}),
}

# Each takes the schedule, the epochs done and the share of the run done.
_SHAPES: dict[str, Callable[[ScheduleConfig, float, float], float]] = {
    "constant": lambda schedule, epochs, share: 1.0,
    "exponential": lambda schedule, epochs, share: schedule.decay**epochs,
    "linear": lambda schedule, epochs, share: 1 - (1 - schedule.final_share) * share,
    "cosine": lambda schedule, epochs, share: 1 - (1 - schedule.final_share) * math.sin(share * math.pi / 2) ** 2,
}


def base_rate(config: OptimizerConfig) -> float:
    return config.lr or _RECIPES[config.name].default_lr


def learning_rate(training: TrainingConfig, epochs_done: float) -> float:
    """The rate at a point of the run. It follows from position alone, so there is no state to resume."""
    schedule = training.schedule
    warmth = min(1.0, epochs_done / schedule.warmup_epochs) if schedule.warmup_epochs else 1.0
    shape = _SHAPES[schedule.name](schedule, epochs_done, epochs_done / training.max_epochs)
    return base_rate(training.optimizer) * warmth * shape


def build_optimizer(network: Network, config: OptimizerConfig, state: Mapping[str, Tensor]) -> optim.Optimizer:
    """An optimizer that goes on from `state`, which is empty or came from `optimizer_state`."""
    recipe = _RECIPES[config.name]
    options = {"weight_decay": config.weight_decay, "eps": config.eps} | recipe.options(config)
    chosen = {name: value for name, value in options.items() if value is not None}
    optimizer = recipe.build(network.parameter_groups(), lr=base_rate(config), **chosen)
    by_position: dict[int, dict[str, Tensor]] = {}
    for name, tensor in state.items():
        position, slot = name.split(".")
        # The copy is aligned as a fresh tensor would be, and safe to change in place.
        by_position.setdefault(int(position), {})[slot] = tensor.clone()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": by_position})
    return optimizer


def optimizer_state(optimizer: optim.Optimizer) -> dict[str, Tensor]:
    return {
        f"{position}.{slot}": tensor.cpu()
        for position, slots in optimizer.state_dict()["state"].items()
        for slot, tensor in slots.items()
        if tensor is not None
    }
