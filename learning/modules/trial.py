"""Trying a user's module, loss and metrics on a few rows, so that a misfit shows before any training."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional

from shardfit.core.errors import InputError, blaming, did_you_mean, listed
from shardfit.core.records import Record
from shardfit.learning.batching.examples import Examples, take
from shardfit.learning.modules.code_trace import CodeTrace
from shardfit.learning.modules.metrics import Metric, top_k
from shardfit.learning.modules.network import Classes, ClassShares, Flags, Goal, ModuleNetwork, Numbers, outputs_of
from shardfit.learning.networks.learner import Loss
from shardfit.learning.sync.partitions import saved_buffers, trainable

# With an output for each target, only the loss tells classes from amounts.
_GOALS_OF_LOSSES: dict[object, type[Goal]] = {
    nn.BCEWithLogitsLoss: Flags,
    functional.binary_cross_entropy_with_logits: Flags,
    nn.CrossEntropyLoss: ClassShares,
    functional.cross_entropy: ClassShares,
}


class TargetRange(Record):
    least: float
    most: float
    mean: float
    is_whole: bool


def check_module(module: nn.Module) -> None:
    parameters = dict(module.named_parameters())
    if lazy := [name for name, each in parameters.items() if isinstance(each, nn.UninitializedParameter)]:
        raise InputError(f"The module's {listed(lazy, 3)} has no shape yet. Run the module on a batch first.")
    if not parameters:
        raise InputError("The module has no parameters. Give one that has some to train.")
    if odd := [name for name, each in parameters.items() if each.requires_grad and each.dtype != torch.float32]:
        raise InputError(f"The module's {odd[0]!r} is {parameters[odd[0]].dtype}. Call .float() on the module.")


def choose_goal(
    module: nn.Module,
    sample: Examples,
    ranges: Mapping[str, TargetRange],
    loss: Loss | None,
    metrics: Mapping[str, Metric | None],
) -> Goal:
    """The shapes of outputs and targets tell classes from numbers. `ranges` are by setting, the training one first."""
    if not trainable(module):
        raise InputError("All of the module's parameters are frozen. Set requires_grad on some.")
    with blaming(
        f"The module failed on inputs of the shape {tuple(sample['inputs'].shape)}", "Fix that, and return one tensor"
    ):
        outputs = outputs_of(module, sample["inputs"])
    targets, centre = sample["target"], next(iter(ranges.values())).mean
    if len(outputs) != len(targets):
        raise InputError(f"The module gave the shape {tuple(outputs.shape)} for {len(targets)} rows. Put rows first.")
    if _squeezed(outputs.shape) == _squeezed(targets.shape):
        if loss and (kind := _GOALS_OF_LOSSES.get(loss if inspect.isfunction(loss) else type(loss))):
            return _with_metrics(kind(loss), metrics, "accuracy")
        return _with_metrics(Numbers(loss or functional.mse_loss, centre=centre), metrics, "rmse")
    labels_fit = outputs.ndim > 1 and _squeezed(outputs[:, 0].shape) == _squeezed(targets.shape)
    misfit = next(_label_misfits(outputs.shape[1], ranges, may_ignore=bool(loss)), None) if labels_fit else None
    if labels_fit and not misfit:
        if loss is None and (outputs >= 0).all() and torch.allclose(outputs.sum(dim=1), torch.ones(())):
            raise InputError("The module ends in a softmax, which the loss applies again. Remove it, or call set_loss.")
        return _with_metrics(Classes(loss or functional.cross_entropy), metrics, "accuracy")
    if loss is None or (misfit and isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss)):
        raise misfit or InputError(
            f"The module's outputs have the shape {tuple(outputs.shape)}, and the targets {tuple(targets.shape)}. Give "
            "an output for each target, or one for each class along the second dimension, or call set_loss."
        )
    return _with_metrics(Goal(loss), metrics, "loss")


def trial_step(module: nn.Module, goal: Goal, sample: Examples) -> str:
    """Take a step's gradient and score it. Returns a hash of the code that ran."""
    network, wanted = ModuleNetwork(module, goal), "It must take outputs and targets, and return one number"
    if isinstance(goal.loss, nn.Module) and trainable(goal.loss):
        raise InputError("set_loss has a loss with parameters, which would not be trained. Move them into the module.")
    if (reduction := getattr(goal.loss, "reduction", "mean")) not in ("mean", "batchmean"):
        raise InputError(f"set_loss has a loss whose reduction is {reduction!r}. Use 'mean'.")
    trace = CodeTrace([*module.parameters(), *saved_buffers(module).values(), sample["inputs"], sample["target"]])
    with trace:
        with blaming("The module failed in training mode", "It must take one tensor of rows"):
            outputs = network.train()("", sample)
        with blaming("The loss failed", f"{wanted} that has a gradient"):
            network.loss("", outputs, sample).view(()).backward()
        with blaming("set_eval_metric has a function that failed", wanted):
            network.tally("", network.infer("", sample), sample)
    trace.add_code([*module.modules(), goal.loss, *goal.metrics.values()])
    return trace.hexdigest()


def try_one_row(module: nn.Module, goal: Goal, sample: Examples) -> None:
    with blaming("The module failed on a step of one row", "Raise set_batch_size, so that each device gets more"):
        ModuleNetwork(module, goal).train()("", take(sample, torch.tensor([0])))


def _squeezed(shape: torch.Size) -> list[int]:
    return [size for size in shape[1:] if size != 1]


def _label_misfits(classes: int, ranges: Mapping[str, TargetRange], *, may_ignore: bool) -> Iterator[InputError]:
    for setting, found in ranges.items():
        if not found.is_whole or found.most >= classes or (found.least < 0 and not may_ignore):
            yield InputError(
                f"{setting} has targets from {found.least:g} to {found.most:g}, but the module has {classes} outputs. "
                f"Give classes as whole numbers from 0 to {classes - 1}, or give the module one output for an amount."
            )


def _with_metrics(goal: Goal, metrics: Mapping[str, Metric | None], default: str) -> Goal:
    chosen = dict(metrics) or {default: None}
    for name, function in chosen.items():
        if function is None and "top_K" in goal.offered:
            chosen[name] = top_k(name)
        if chosen[name] is None and (name not in goal.offered or name == "top_K"):
            raise InputError(
                f"set_eval_metric has {name!r}, but these outputs and targets allow {listed(goal.offered)}."
                f"{did_you_mean(name, goal.offered)} Use one of them, or a function of outputs and targets."
            )
    return replace(goal, metrics=chosen)
