"""What a module's first steps show: its lazy layers, its device, what it unfreezes, and faults of its loss."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardfit.configs.training import TrainingConfig
from shardfit.core.cancellation import stop_if_cancelled
from shardfit.core.errors import InputError, listed
from shardfit.learning.modules.ignored_labels import IgnoredLabels
from shardfit.learning.modules.items import Items
from shardfit.learning.modules.learner import ModuleLearner, lazy_tensors
from shardfit.learning.runtime.generators import seed_generators
from shardfit.learning.sync.partitions import is_trained
from shardfit.learning.training.updates import Updater

Build = Callable[[], ModuleLearner]


class FirstStep(NamedTuple):
    """A copy of the module that has taken a step on the job's device, and whether it can take one on the CPU."""

    learner: ModuleLearner
    runs_on_cpu: bool


def first_values(learner: ModuleLearner, items: Items, seed: int) -> dict[str, Tensor]:
    """Run a batch through a module with lazy layers, so that they make their tensors, and return those by name."""
    lazy = lazy_tensors(learner.module)
    # A layer may run only in training, and there a batch would change the running statistics.
    for is_training in (False, True):
        if lazy_tensors(learner.module):
            batch = items.batch(learner.train(is_training), range(len(items)), 0)
            seed_generators(seed)
            with torch.no_grad():
                learner.step(batch, len(items))
    if unused := list(lazy_tensors(learner.module)):
        raise InputError(f"The module's {listed(unused, 3)} has no shape after a step. Give its layer its sizes.")
    return lazy


def try_devices(build: Build, items: Items, device: torch.device) -> FirstStep:
    """Take a step on the CPU and on the device, to find where the module runs and what must move with it.

    The CPU comes first, since on CUDA a label or an id that is out of range ruins the process. Any other failure on the
    CPU is only noted, if the device is another one. A step that fails on the device is tried again with the tensors in
    plain attributes moved there too.
    """
    runs_on_cpu = True
    learner = build()
    try:
        _check_loss(learner, items)
    except InputError as error:
        if device.type == "cpu" or isinstance(error.__cause__, IndexError):
            raise
        runs_on_cpu = False
    if device.type == "cpu":
        # The model may later be loaded on a device, where nothing has shown that it can do without them.
        learner.moves_attributes = True
        return FirstStep(learner, runs_on_cpu)
    learner = build()
    with suppress(InputError):
        _check_loss(learner.on(device), items)
        return FirstStep(learner, runs_on_cpu)
    learner = build()
    learner.moves_attributes = True
    _check_loss(learner.on(device), items)
    return FirstStep(learner, runs_on_cpu)


def unfrozen_later(learner: ModuleLearner, training: TrainingConfig, steps: int) -> list[str]:
    """Call `after_step` for every step of the run, without training, and name the frozen parameters that it frees."""
    frozen = {name: each for name, each in learner.module.named_parameters() if not is_trained(each)}
    after_step = learner.method("after_step")
    if not (frozen and after_step):
        return []
    names = set()
    # It may use the optimizer. If it fails, the steps of training will say why.
    with suppress(Exception), warnings.catch_warnings(action="ignore"), torch.no_grad():
        Updater(learner.train(), training, {}, (0, steps))
        for step in range(steps):
            stop_if_cancelled()
            after_step(step)
            names |= {name for name, each in frozen.items() if each.requires_grad}
            if len(names) == len(frozen):
                break
    stop_if_cancelled()
    return sorted(names)


def reads_other_parameters() -> InputError:
    """Make the error for a loss whose gradient reaches parameters that are not the module's."""
    return InputError(
        "The loss reads parameters outside the module, or of its own copy of it, which no worker would train. Keep "
        "them in the module, and read them in the step of a task of type torch. For a penalty, use training.l1, "
        "training.l2 or weight_decay. If they are to stay fixed, as a teacher's are, call requires_grad_(False)."
    )


def _check_loss(learner: ModuleLearner, items: Items) -> None:
    """Take one step, and refuse a loss that is not finite, counts ignored labels, or reads foreign parameters."""
    batch = items.batch(learner.collator(train=True), range(len(items)), 0)
    seed_generators(0, learner.device)
    with IgnoredLabels() as seen:
        loss = learner.train().step(batch, len(items))["loss"]
    values = loss.detach().cpu()
    if not values.isfinite().all():
        raise InputError("The loss is not finite before any training. Look for missing values in the items.")
    ignored = 0 if seen.labels is None else int((seen.labels.cpu() == seen.ignore_index).sum())
    if 0 < ignored <= (values == 0).sum():
        raise InputError(
            "The module's step returns a loss of 0 for each ignored label, so padding would count as targets. Leave "
            f"those out, as in loss[labels != {seen.ignore_index}]."
        )
    if _reached_parameters(loss) - set(map(id, learner.parameters())):
        raise reads_other_parameters()


def _reached_parameters(loss: Tensor) -> set[int]:
    """Find the ids of the parameters that the loss's gradient would reach."""
    seen = set[Any]()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return {id(node.variable) for node in seen if isinstance(getattr(node, "variable", None), torch.nn.Parameter)}
