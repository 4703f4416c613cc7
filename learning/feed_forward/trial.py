"""Trying a user's module, loss and metrics on a few rows, so that a misfit shows before any training."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn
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
    LossSpec,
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
_SPECS_OF_LOSSES: dict[object, type[LossSpec]] = {
    nn.BCEWithLogitsLoss: Flags,
    functional.binary_cross_entropy_with_logits: Flags,
    nn.CrossEntropyLoss: ClassShares,
    functional.cross_entropy: ClassShares,
}


class TargetRange(Record):
    """A summary of a dataset's targets.

    `extremes` is sorted. It has the two least and the two greatest values, since the loss may ignore one.
    """

    extremes: tuple[float, ...]
    mean: float
    is_whole: bool


def check_plain(module: nn.Module) -> None:
    """Refuse a module that has Lightning's training methods."""
    check_module(module)
    for name in ("training_step", "configure_optimizers"):
        if hasattr(module, name):
            raise InputError(
                f"The module has {name}, which the builder would not call. Train it as a task of type torch, with the "
                "methods step and optimizer, or give the builder the plain module inside it."
            )


def check_loss(loss: object, *modules: object) -> None:
    """Refuse a loss that has parameters, is no mean, or reads the parameters of the `modules`."""
    if isinstance(loss, nn.Module) and trainable(loss):
        raise InputError("set_loss has a loss with parameters, which would not be trained. Move them into the module.")
    reduction = getattr(loss, "reduction", "mean")
    if reduction not in ("mean", "batchmean"):
        raise InputError(f"set_loss has a loss whose reduction is {reduction!r}. Use 'mean'.")
    if CodeHash(loss).parameters & CodeHash(*modules).parameters:
        raise reads_other_parameters()


def choose_loss_spec(
    module: nn.Module,
    sample: Examples,
    ranges: Mapping[str, TargetRange],
    loss: Loss | None,
    metrics: Mapping[str, Metric | None],
) -> LossSpec:
    """Tell classes from numbers by the shapes of outputs and targets, and choose the loss and metrics to match.

    With one output for each target, they are numbers, unless the loss is one that is known to take classes. `ranges`
    summarises the targets of each dataset under the name of its setting, the training one first.
    """
    shape = tuple(sample["inputs"].shape)
    with blaming(f"The module failed on inputs of the shape {shape}", "Fix that, and return one tensor"):
        outputs = outputs_of(module, sample["inputs"])
    targets = sample["target"]
    if len(outputs) != len(targets):
        raise InputError(f"The module gave the shape {tuple(outputs.shape)} for {len(targets)} rows. Put rows first.")
    if _squeezed(outputs.shape) == _squeezed(targets.shape):
        kind = _SPECS_OF_LOSSES.get(loss if inspect.isfunction(loss) else type(loss))
        if loss and kind:
            return _with_metrics(kind(loss), metrics, "accuracy")
        centre = next(iter(ranges.values())).mean
        return _with_metrics(Numbers(loss or functional.mse_loss, centre=centre), metrics, "rmse")
    return _spec_for_labels(outputs, targets, ranges, loss, metrics)


def _spec_for_labels(
    outputs: Tensor,
    targets: Tensor,
    ranges: Mapping[str, TargetRange],
    loss: Loss | None,
    metrics: Mapping[str, Metric | None],
) -> LossSpec:
    """Take the targets as class labels if they fit the outputs, and otherwise leave them to the user's loss.

    They fit if the outputs have one more dimension, the second, and the targets are indices into it. If all dimensions
    after the first have one size, the loss must also pass the outputs as they are to a cross-entropy. Labels out of
    range are refused unless the loss is a custom one.
    """
    labels_fit = outputs.ndim > 1 and _squeezed(outputs[:, 0].shape) == _squeezed(targets.shape)
    kind = Classes if labels_fit else LossSpec
    with IgnoredLabels() as seen, suppress(Exception):
        # Only to see its labels. Any failure is explained below, or by the first step.
        if loss:
            loss(outputs, kind(loss).shaped(outputs, targets))
    is_plain = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss)
    may_ignore = _may_ignore_labels(seen, ranges, is_plain=is_plain)
    has_equal_dimensions = outputs.ndim > 2 and len(set(outputs.shape[1:])) == 1
    if labels_fit and has_equal_dimensions and seen.logits is not outputs:
        if loss is None:
            raise InputError(
                f"The module's outputs have the shape {tuple(outputs.shape)}, so the classes may lie along either "
                "of two dimensions. Put them second, and call set_loss(nn.CrossEntropyLoss())."
            )
        labels_fit = False
    if labels_fit:
        ignored = None if seen.labels is None else seen.ignore_index
        misfit = _label_misfit(outputs.shape[1], ranges, ignored, may_be_negative=bool(loss) and not is_plain)
        if misfit is None:
            if loss is None:
                _check_logits(outputs)
            return _with_metrics(Classes(loss or cross_entropy, may_ignore=may_ignore), metrics, "accuracy")
        if loss is None or is_plain:
            raise misfit
    if loss is None:
        raise InputError(
            f"The module's outputs have the shape {tuple(outputs.shape)}, and the targets {tuple(targets.shape)}. Give "
            "an output for each target, or one for each class along the second dimension, or call set_loss."
        )
    return _with_metrics(LossSpec(loss, may_ignore=may_ignore), metrics, "loss")


def _may_ignore_labels(seen: IgnoredLabels, ranges: Mapping[str, TargetRange], *, is_plain: bool) -> bool:
    """Whether the loss has a cross-entropy that may leave labels out, or weigh them.

    `seen` has the arguments of the cross-entropy that the loss called, if any. `is_plain` means that the loss is
    PyTorch's own class. Without class weights, that leaves labels out only if its `ignore_index` lies within the
    `ranges` of the targets. Any other loss is assumed to do so.
    """
    if seen.labels is None:
        return False
    if not is_plain or seen.weights is not None:
        return True
    return any(found.extremes[0] <= seen.ignore_index <= found.extremes[-1] for found in ranges.values())


def _check_logits(outputs: Tensor) -> None:
    """Refuse outputs that are probabilities already."""
    if (outputs >= 0).all() and torch.allclose(outputs.sum(dim=1), torch.ones(())):
        raise InputError("The module ends in a softmax, which the loss applies again. Remove it, or call set_loss.")


def _squeezed(shape: torch.Size) -> list[int]:
    """Return the shape of one row, without its dimensions of size 1."""
    return [size for size in shape[1:] if size != 1]


def _label_misfit(
    classes: int, ranges: Mapping[str, TargetRange], ignored: int | None, *, may_be_negative: bool
) -> InputError | None:
    """Return the error for the first dataset whose targets are not labels of so many classes, if there is one."""
    for setting, found in ranges.items():
        labels = [each for each in found.extremes if each != ignored] or [0]
        if not found.is_whole or labels[-1] >= classes or (labels[0] < 0 and not may_be_negative):
            return InputError(
                f"{setting} has targets from {labels[0]:g} to {labels[-1]:g}, but the module has {classes} outputs. "
                f"Give classes as whole numbers from 0 to {classes - 1}, or give the module one output for an amount."
            )
    return None


def _with_metrics(loss_spec: LossSpec, metrics: Mapping[str, Metric | None], default: str) -> LossSpec:
    """Give the spec the chosen metrics, or else the `default` one. Refuse a name that it does not offer."""
    chosen = dict(metrics) or {default: None}
    for name, function in chosen.items():
        if function is None and "top_K" in loss_spec.offered:
            chosen[name] = top_k(name)
        if chosen[name] is None and (name not in loss_spec.offered or name == "top_K"):
            raise InputError(
                f"set_eval_metric has {name!r}, but these outputs and targets allow {listed(loss_spec.offered)}."
                f"{did_you_mean(name, loss_spec.offered)} Use one of them, or a function of outputs and targets."
            )
    return replace(loss_spec, metrics=chosen)
