"""A replica's optimizers: building them, scheduling their rates, and their state as named tensors."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from shardfit.configs.training import OptimizerConfig, ScheduleConfig, TrainingConfig, UpdateConfig
from shardfit.core.errors import InputError, blaming, did_you_mean, listed
from shardfit.learning.inputs.table_input import Embeddings
from shardfit.learning.networks.learner import Learner, OwnOptimizers
from shardfit.learning.runtime.trees import pack_tree, unpack_tree
from shardfit.learning.sync.partitions import laid_out_like, trainable
from shardfit.learning.sync.sparse_rows import with_zero_rows, without_zero_rows
from shardfit.learning.training.muon import muon_and_adamw
from shardfit.learning.training.segments import Segments

# An update has few steps in which to learn a new category, so categories learn this much faster than usual.
_UPDATED_CATEGORY_RATE = 5.0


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
    "muon": _Recipe(optim.AdamW, 3e-3, _adam_options),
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


def rate_share(training: TrainingConfig, epochs_done: float) -> float:
    """The schedule's share of the rate. It follows from position alone, so there is no state to resume."""
    schedule = training.schedule
    warmth = min(1.0, epochs_done / schedule.warmup_epochs) if schedule.warmup_epochs else 1.0
    return warmth * _SHAPES[schedule.name](schedule, epochs_done, epochs_done / training.max_epochs)


def names_matching(names: Iterable[str], pattern: str) -> list[str]:
    """The names that are the pattern or lie under it. Only * is special in it."""
    expression = re.compile(".*".join(map(re.escape, pattern.split("*"))) + r"(\..*)?")
    return [name for name in names if expression.fullmatch(name)]


def assign_parts(network: Learner, training: TrainingConfig) -> dict[str, str | None]:
    """For each trainable parameter's name, the part of `training.parts` that it is in, if any."""
    parts: dict[str, str | None] = dict.fromkeys(_trainable_by_name(network))
    for part, settings in training.parts.items():
        for pattern in settings.parameters:
            names = names_matching(parts, pattern)
            if not names:
                layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in parts))
                raise InputError(
                    f"training.parts.{part}.parameters has {pattern!r}, which names no trained parameter."
                    f"{did_you_mean(pattern, layers)} The layers are {listed(layers, 20)}."
                )
            for name in names:
                if parts[name] not in (None, part):
                    raise InputError(f"training.parts.{parts[name]} and .{part} both have {name}. Leave it in one.")
                parts[name] = part
    return parts


def build_segments(
    network: Learner, training: TrainingConfig, state: Mapping[str, Tensor], given: OwnOptimizers | None = None
) -> Segments:
    """The `given` optimizers, or one for each part. `state` is empty, or is what they had after a round."""
    parameters = _trainable_by_name(network)
    parts = assign_parts(network, training)
    scales = _rate_scales(network, training)
    if given:
        optimizers = list(given.optimizers)
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group |= {"base_rate": group.get("lr"), "rate_scale": 1.0}
        stored = unpack_tree(with_zero_rows(state), next(iter(parameters.values())).device) or []
    else:
        optimizers = []
        for part, config in _optimizers_by_part(training).items():
            if own := [parameters[name] for name in parts if parts[name] == part]:
                # A part's rate is taken as it is written.
                shares = scales if part is None else {}
                if config.name == "muon":
                    optimizers += muon_and_adamw(own, config, base_rate(config), shares, network.hidden_matrices())
                else:
                    optimizers.append(_build_optimizer(own, config, shares))
        stored = [optimizer.state_dict() for optimizer in optimizers]
        for name, tensor in state.items():
            number, position, slot = name.split(".")
            # The copy is aligned as a fresh tensor would be, and safe to change in place.
            stored[int(number)]["state"].setdefault(int(position), {})[slot] = tensor.clone()
    for optimizer, each in zip(optimizers, stored, strict=False):
        vars(optimizer).update(each.pop("counters", {}))
        optimizer.load_state_dict(each)
        for parameter, slots in optimizer.state.items():
            slots |= {name: laid_out_like(parameter, kept) for name, kept in slots.items() if isinstance(kept, Tensor)}
    return Segments(parameters, optimizers)


def own_optimizer_state(segments: Segments) -> dict[str, Tensor]:
    with blaming("The state of the module's optimizer cannot be stored", "Keep only tensors and plain values in it"):
        packed = pack_tree([each.state_dict() | {"counters": _counters(each)} for each in segments.optimizers])
    return without_zero_rows(packed)


def _counters(optimizer: optim.Optimizer) -> dict[str, Any]:
    """A hand-written optimizer may keep its step in an attribute."""
    return {name: each for name, each in vars(optimizer).items() if type(each) in (int, float)}


def optimizer_state(segments: Segments) -> dict[str, Tensor]:
    return {
        f"{number}.{position}.{slot}": tensor.cpu()
        for number, optimizer in enumerate(segments.optimizers)
        for position, slots in optimizer.state_dict()["state"].items()
        for slot, tensor in slots.items()
        if tensor is not None
    }


def optimizer_state_bytes(network: Learner, training: TrainingConfig) -> int:
    """Each optimizer shows on two numbers how much it keeps for one."""

    def kept_for_one(config: OptimizerConfig) -> int:
        sample = torch.zeros(2)
        sample.grad, optimizer = torch.zeros(2), _build_optimizer([sample], config, {})
        optimizer.step()
        return sum(each.nbytes // 2 for each in optimizer.state[sample].values() if each is not None and each.ndim)

    kept = {part: kept_for_one(config) for part, config in _optimizers_by_part(training).items()}
    parameters = _trainable_by_name(network)
    configs = _optimizers_by_part(training)
    total = 0
    for name, part in assign_parts(network, training).items():
        has_only_momentum = configs[part].name == "muon" and parameters[name] in network.hidden_matrices()
        total += parameters[name].nbytes if has_only_momentum else parameters[name].numel() * kept[part]
    return total


def _rate_scales(network: Learner, training: TrainingConfig) -> dict[Tensor, float]:
    scales = network.rate_scales()
    if isinstance(training, UpdateConfig):
        for table in (each.table.weight for each in network.modules() if isinstance(each, Embeddings)):
            scales[table] = scales.get(table, 1.0) * _UPDATED_CATEGORY_RATE / training.rate_factor
    return scales


def _optimizers_by_part(training: TrainingConfig) -> dict[str | None, OptimizerConfig]:
    return {None: training.optimizer} | {part: training.parts[part].optimizer for part in sorted(training.parts)}


def _trainable_by_name(network: Learner) -> dict[str, Tensor]:
    names = {parameter: name for name, parameter in network.parameters_by_name().items()}
    return {names[parameter]: parameter for parameter in trainable(network)}


def _build_optimizer(
    parameters: list[Tensor], config: OptimizerConfig, scales: Mapping[Tensor, float]
) -> optim.Optimizer:
    recipe = _RECIPES[config.name]
    rate = base_rate(config)
    options = {"weight_decay": config.weight_decay, "eps": config.eps} | recipe.options(config)
    groups = [
        {
            "params": [each for each in parameters if scales.get(each, 1.0) == scale],
            "base_rate": rate,
            "rate_scale": scale,
        }
        for scale in sorted({scales.get(each, 1.0) for each in parameters})
    ]
    return recipe.build(groups, lr=rate, **{name: value for name, value in options.items() if value is not None})
