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
    """An optimizer's class, its default rate, and a function that picks its options from the config."""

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
    """Return the learning rate before any schedule: the config's, or else the optimizer's default."""
    return config.lr or _RECIPES[config.name].default_lr


def rate_share(training: TrainingConfig, epochs_done: float) -> float:
    """Compute the schedule's factor on the rate. It follows from position alone, so there is no state to resume."""
    schedule = training.schedule
    warmup = min(1.0, epochs_done / schedule.warmup_epochs) if schedule.warmup_epochs else 1.0
    return warmup * _SHAPES[schedule.name](schedule, epochs_done, epochs_done / training.max_epochs)


def names_matching(names: Iterable[str], pattern: str) -> list[str]:
    """List the names that are the pattern or lie under it. Only * is special in it."""
    expression = re.compile(".*".join(map(re.escape, pattern.split("*"))) + r"(\..*)?")
    return [name for name in names if expression.fullmatch(name)]


def assign_parts(network: Learner, training: TrainingConfig) -> dict[str, str | None]:
    """Map each trainable parameter's name to the part of `training.parts` that it is in, or to None."""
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
    """Take the `given` optimizers, or build the config's, and load their `state` after a round, if there is one."""
    parameters = _trainable_by_name(network)
    parts = assign_parts(network, training)
    if given:
        optimizers = list(given.optimizers)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group |= {"base_rate": group.get("lr"), "rate_scale": 1.0}
        device = next(iter(parameters.values())).device
        state_dicts = unpack_tree(with_zero_rows(state), device) or []
    else:
        optimizers = _configured_optimizers(network, training, parts)
        state_dicts = _state_dicts(optimizers, state)
    for optimizer, state_dict in zip(optimizers, state_dicts, strict=False):
        _load_state(optimizer, state_dict)
    return Segments(parameters, optimizers)


def _configured_optimizers(
    network: Learner, training: TrainingConfig, parts: Mapping[str, str | None]
) -> list[optim.Optimizer]:
    """Build an optimizer for each of `training.parts`, and one for the rest. `parts` names each parameter's part."""
    parameters = _trainable_by_name(network)
    optimizers = []
    for part, config in _optimizers_by_part(training).items():
        own = [parameters[name] for name in parts if parts[name] == part]
        if not own:
            continue
        # A part's rate is taken as it is written.
        scales = _rate_scales(network, training) if part is None else {}
        if config.name == "muon":
            optimizers += muon_and_adamw(own, config, base_rate(config), scales, network.hidden_matrices())
        else:
            optimizers.append(_build_optimizer(own, config, scales))
    return optimizers


def _state_dicts(optimizers: Iterable[optim.Optimizer], state: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """Make a state dict for each new optimizer, from stored tensors named optimizer.parameter.slot."""
    state_dicts = [optimizer.state_dict() for optimizer in optimizers]
    for name, tensor in state.items():
        number, position, slot = name.split(".")
        # The copy is aligned as a fresh tensor would be, and safe to change in place.
        state_dicts[int(number)]["state"].setdefault(int(position), {})[slot] = tensor.clone()
    return state_dicts


def _load_state(optimizer: optim.Optimizer, state_dict: dict[str, Any]) -> None:
    """Restore an optimizer's numeric attributes and its state, with each tensor laid out in memory as its parameter."""
    vars(optimizer).update(state_dict.pop("counters", {}))
    optimizer.load_state_dict(state_dict)
    for parameter, slots in optimizer.state.items():
        slots |= {name: laid_out_like(parameter, kept) for name, kept in slots.items() if isinstance(kept, Tensor)}


def own_optimizer_state(segments: Segments) -> dict[str, Tensor]:
    """Pack the state of a module's own optimizers as named tensors."""
    with blaming("The state of the module's optimizer cannot be stored", "Keep only tensors and plain values in it"):
        states = [each.state_dict() | {"counters": _counters(each)} for each in segments.optimizers]
        packed = pack_tree(states, copy=False)
    # The state of a sparse table is mostly zeros, so only what is left of it is copied.
    return {name: tensor.clone() for name, tensor in without_zero_rows(packed).items()}


def _counters(optimizer: optim.Optimizer) -> dict[str, Any]:
    """Collect an optimizer's numeric attributes. A hand-written one may keep its step there."""
    return {name: each for name, each in vars(optimizer).items() if type(each) in (int, float)}


def optimizer_state(segments: Segments) -> dict[str, Tensor]:
    """Name the state tensors of the config's optimizers, as optimizer.parameter.slot."""
    return {
        f"{number}.{position}.{slot}": tensor.cpu()
        for number, optimizer in enumerate(segments.optimizers)
        for position, slots in optimizer.state_dict()["state"].items()
        for slot, tensor in slots.items()
        if tensor is not None
    }


def optimizer_state_bytes(network: Learner, training: TrainingConfig) -> int:
    """Count the bytes of the state that the config's optimizers will keep."""
    configs = _optimizers_by_part(training)
    bytes_per_weight = {part: _state_bytes_per_weight(config) for part, config in configs.items()}
    parameters = _trainable_by_name(network)
    total = 0
    for name, part in assign_parts(network, training).items():
        has_only_momentum = configs[part].name == "muon" and parameters[name] in network.hidden_matrices()
        total += parameters[name].nbytes if has_only_momentum else parameters[name].numel() * bytes_per_weight[part]
    return total


def _state_bytes_per_weight(config: OptimizerConfig) -> int:
    """Step the optimizer on a tiny parameter, and see how much it keeps."""
    sample = torch.zeros(2)
    sample.grad = torch.zeros_like(sample)
    optimizer = _build_optimizer([sample], config, {})
    optimizer.step()
    slots = [each for each in optimizer.state[sample].values() if each is not None and each.ndim]
    return sum(each.nbytes for each in slots) // len(sample)


def _rate_scales(network: Learner, training: TrainingConfig) -> dict[Tensor, float]:
    """Find the factors on the learning rate, by parameter.

    In an incremental update, the embeddings of categories learn faster, since new ones have few steps. Dividing by
    `rate_factor` exempts them from the update's change of the rate.
    """
    scales = network.rate_scales()
    if isinstance(training, UpdateConfig):
        for table in (each.table.weight for each in network.modules() if isinstance(each, Embeddings)):
            scales[table] = scales.get(table, 1.0) * _UPDATED_CATEGORY_RATE / training.rate_factor
    return scales


def _optimizers_by_part(training: TrainingConfig) -> dict[str | None, OptimizerConfig]:
    """Map each of `training.parts` to its optimizer's settings, and None to those of all other parameters."""
    return {None: training.optimizer} | {part: training.parts[part].optimizer for part in sorted(training.parts)}


def _trainable_by_name(network: Learner) -> dict[str, Tensor]:
    """Name the trainable parameters, in the order of the flat vector."""
    names = {parameter: name for name, parameter in network.parameters_by_name().items()}
    return {names[parameter]: parameter for parameter in trainable(network)}


def _build_optimizer(
    parameters: list[Tensor], config: OptimizerConfig, scales: Mapping[Tensor, float]
) -> optim.Optimizer:
    """Build an optimizer with a parameter group for each factor on the rate."""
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
