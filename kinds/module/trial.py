"""Trying a task's module on its items and its device, before any training."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from shardfit.configs.schema import Config
from shardfit.core.errors import InputError
from shardfit.kinds.module.makers import ModuleMaker
from shardfit.learning.batching.epoch_sizes import choose_epoch_sizes
from shardfit.learning.batching.item_order import chunk_sizes
from shardfit.learning.batching.planning import EpochPlan
from shardfit.learning.modules.built import Built
from shardfit.learning.modules.items import PROFILED_ITEMS, Items
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.predicting import Sample
from shardfit.learning.sync.partitions import is_trained
from shardfit.learning.trials.behaviour import TRIED_STEPS, ModuleTrial
from shardfit.learning.trials.first_step import FirstStep, try_devices, unfrozen_later

TRIED_ITEMS = 8


def plan_trial(
    config: Config, maker: ModuleMaker, prepare: Callable[[], Built], built: Built, items: Items, device: torch.device
) -> tuple[ModuleTrial, FirstStep]:
    """Take one training step on the `items`, and plan the few trial steps by which the module is checked.

    Return that plan, and what the step showed, such as whether the module runs on a CPU.
    """
    chunks = {"": chunk_sizes(len(items))}
    sizes = choose_epoch_sizes(config, chunks)
    rounds = EpochPlan(chunks, sizes, seed=config.seed, epoch=1).rounds()
    steps = config.training.max_epochs * sum(each.common_steps[""] for each in rounds)
    size = max(min(TRIED_ITEMS, min(sizes.batch_sizes) // config.parallel.sub_models), 1)
    build = partial(maker.build, built)
    first = try_devices(build, items.sample(size), device)
    trial = ModuleTrial(
        build=build,
        prepare=prepare,
        built=built,
        config=config,
        files=items.files,
        batches=list(np.resize(np.random.default_rng(0).permutation(len(items)), (TRIED_STEPS, size))),
        scored_files=items.files,
        steps=max(steps, TRIED_STEPS),
        device=device,
        moves_attributes=first.learner.moves_attributes,
    )
    return trial, first


def with_unfreezing(trial: ModuleTrial, maker: ModuleMaker, learner: ModuleLearner) -> ModuleTrial:
    """Find the frozen parameters that `after_step` will unfreeze, and count them as trained from the start.

    The `learner` is changed in place, and the returned trial builds its modules likewise. Nothing changes if the module
    has no `after_step` or no frozen parameter.
    """
    if not learner.method("after_step") or all(map(is_trained, learner.parameters())):
        return trial
    built = trial.built.with_unfrozen(unfrozen_later(trial.placed(trial.build()), trial.config.training, trial.steps))
    built.complete(learner.module)
    return replace(trial, built=built, build=partial(maker.build, built))


@contextmanager
def scoring_a_sample(
    trial: ModuleTrial, samples: tuple[Sample, ...], files: Mapping[str, Path]
) -> Iterator[ModuleTrial]:
    """Yield the trial, set to score its saved model on the last sample in place of the training files.

    A sample is the start of a training file, which may be copied to a scratch file for the duration. The trial is
    unchanged if there is no sample, or the file no longer starts with it.
    """
    if not samples:
        yield trial
        return
    with samples[-1].laid_out(files[samples[-1].name]) as path:
        yield replace(trial, scored_files=[path]) if path else trial


def metric_names(learner: ModuleLearner, items: Items, size: int) -> tuple[str, ...]:
    """Find the names of the module's metrics, by scoring as few items as will do, in batches of that `size`.

    Without a `metrics` method, one batch shows all that `step` returns. With one, a larger sample is scored, and all
    items if that fails.
    """
    if not learner.method("metrics"):
        return tuple(items.sample(size).score(learner, size).sums)
    # A sample may lack a rare class.
    with suppress(InputError):
        return tuple(items.sample(PROFILED_ITEMS).score(learner, size).sums)
    return tuple(items.score(learner, size).sums)
