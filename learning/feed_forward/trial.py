"""Trying a user's module, loss and metrics on a few rows, so that a misfit shows before any training."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional

from shardfit.core.errors import InputError, blaming, did_you_mean, listed
from shardfit.core.records import Record
from shardfit.learning.batching.examples import Examples
from shardfit.learning.feed_forward.code_hash import CodeHash
from shardfit.learning.feed_forward.metrics import Metric, top_k
from shardfit.learning.feed_forward.network import (
    Classes,
    ClassShares,
    Flags,
    Goal,
    Numbers,
    cross_entropy,
    outputs_of,
)
from shardfit.learning.modules.ignored_labels import IgnoredLabels
from shardfit.learning.modules.learner import check_module
from shardfit.learning.networks.learner import Loss
from shardfit.learning.sync.partitions import trainable
from shardfit.learning.trials.first_step import reads_other_parameters

# With an output for each target, only the loss tells classes from amounts.
_GOALS_OF_LOSSES: dict[object, type[Goal]] = {
    nn.BCEWithLogitsLoss: Flags,
    functional.binary_cross_entropy_with_logits: Flags,
    nn.CrossEntropyLoss: ClassShares,
    functional.cross_entropy: ClassShares,
}


class TargetRange(Record):
    """`extremes` is sorted. It has the two least and the two greatest values, since the loss may ignore one."""

    extremes: tuple[float, ...]
    mean: float
    is_whole: bool


def check_plain(module: nn.Module) -> None:
    check_module(module)
    for name in (name for name in ("training_step", "configure_optimizers") if hasattr(module, name)):
        raise InputError(
            f"The module has {name}, which the builder would not call. Train it as a task of type torch, with the "
            "methods step and optimizer, or give the builder the plain module inside it."
        )


def check_loss(loss: object, *modules: object) -> None:
    if isinstance(loss, nn.Module) and trainable(loss):
        raise InputError("set_loss has a loss with parameters, which would not be trained. Move them into the module.")
    if (reduction := getattr(loss, "reduction", "mean")) not in ("mean", "batchmean"):
        raise InputError(f"set_loss has a loss whose reduction is {reduction!r}. Use 'mean'.")
    if CodeHash(loss).parameters & CodeHash(*modules).parameters:
        raise reads_other_parameters()


def choose_goal(
    module: nn.Module,
    sample: Examples,
    ranges: Mapping[str, TargetRange],
    loss: Loss | None,
    metrics: Mapping[str, Metric | None],
) -> Goal:
    """The shapes of outputs and targets tell classes from numbers. `ranges` are by setting, the training one first."""
    with blaming(
        f"The module failed on inputs of the shape {tuple(sample['inputs'].shape)}", "Fix that, and return one tensor"
    ):
        outputs = outputs_of(module, sample["inputs"])
    targets = sample["target"]
    centre = next(iter(ranges.values())).mean
    if len(outputs) != len(targets):
        raise InputError(f"The module gave the shape {tuple(outputs.shape)} for {len(targets)} rows. Put rows first.")
    if _squeezed(outputs.shape) == _squeezed(targets.shape):
        if loss and (kind := _GOALS_OF_LOSSES.get(loss if inspect.isfunction(loss) else type(loss))):
            return _with_metrics(kind(loss), metrics, "accuracy")
        return _with_metrics(Numbers(loss or functional.mse_loss, centre=centre), metrics, "rmse")
    labels_fit = outputs.ndim > 1 and _squeezed(outputs[:, 0].shape) == _squeezed(targets.shape)
    kind = Classes if labels_fit else Goal
    with IgnoredLabels() as seen, suppress(Exception):
        # Only to see its labels. Any failure is explained below, or by the first step.
        if loss:
            loss(outputs, kind(loss).shaped(outputs, targets))
    has_entropy = seen.labels is not None
    ignored = seen.ignore_index if has_entropy else None
    spans = [(found.extremes[0], found.extremes[-1]) for found in ranges.values()]
    is_plain = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss)
    may_ignore = has_entropy and (
        not is_plain or seen.weights is not None or any(low <= seen.ignore_index <= high for low, high in spans)
    )
    if labels_fit and outputs.ndim > 2 and len(set(outputs.shape[1:])) == 1 and seen.logits is not outputs:
        if loss is None:
            raise InputError(
                f"The module's outputs have the shape {tuple(outputs.shape)}, so the classes may lie along either "
                "of two dimensions. Put them second, and call set_loss(nn.CrossEntropyLoss())."
            )
        labels_fit = False
    misfits = (
        _label_misfits(outputs.shape[1], ranges, ignored, may_be_negative=bool(loss) and not is_plain)
        if labels_fit
        else iter(())
    )
    if labels_fit and not (misfit := next(misfits, None)):
        if loss is None and (outputs >= 0).all() and torch.allclose(outputs.sum(dim=1), torch.ones(())):
            raise InputError("The module ends in a softmax, which the loss applies again. Remove it, or call set_loss.")
        return _with_metrics(Classes(loss or cross_entropy, may_ignore=may_ignore), metrics, "accuracy")
    if labels_fit and misfit and (loss is None or is_plain):
        raise misfit
    if loss is None:
        raise InputError(
            f"The module's outputs have the shape {tuple(outputs.shape)}, and the targets {tuple(targets.shape)}. Give "
            "an output for each target, or one for each class along the second dimension, or call set_loss."
        )
    return _with_metrics(Goal(loss, may_ignore=may_ignore), metrics, "loss")


def _squeezed(shape: torch.Size) -> list[int]:
    return [size for size in shape[1:] if size != 1]


def _label_misfits(
    classes: int, ranges: Mapping[str, TargetRange], ignored: int | None, *, may_be_negative: bool
) -> Iterator[InputError]:
    for setting, found in ranges.items():
        labels = [each for each in found.extremes if each != ignored] or [0]
        if not found.is_whole or labels[-1] >= classes or (labels[0] < 0 and not may_be_negative):
            yield InputError(
                f"{setting} has targets from {labels[0]:g} to {labels[-1]:g}, but the module has {classes} outputs. "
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
