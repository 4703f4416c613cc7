"""Trying a user's module on a few items, so that what would train wrongly is refused before any training."""

from collections.abc import Callable, Sequence

import torch

from shardfit.configs.metric_names import SKILL
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, blaming, did_you_mean, listed
from shardfit.learning.modules.ignored_labels import IgnoredLabels
from shardfit.learning.modules.items import Items, key_of
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.state import name_of
from shardfit.learning.runtime.generators import seed_generators
from shardfit.learning.sync.partitions import trainable
from shardfit.learning.training.context import TrainingContext
from shardfit.learning.training.updates import Updater

_TRIED_ITEMS = 8
_GLOBAL_GENERATORS = (
    "Draw from the global generators, as in torch.rand, np.random.rand or random.random, or seed yours from them"
)


def check_methods(learner: ModuleLearner, config: Config) -> None:
    for name, signature in {"dataset": "files, train", "step": "batch"}.items():
        if not learner.method(name):
            raise InputError(f"{type(learner.module).__name__} has no method {name}(self, {signature}). Add it.")
    if not trainable(learner):
        raise InputError("All of the module's parameters are frozen. Set requires_grad on some.")
    changed = config.training.changed_keys()
    for key, name in {"optimizer": "optimizer", "parts": "optimizer", "schedule": "rate"}.items():
        if key in changed and learner.method(name):
            raise InputError(f"training.{key} does nothing, since the module has its own {name}. Remove either.")
    if config.parallel.average_optimizer_state and learner.method("optimizer"):
        raise InputError("parallel.average_optimizer_state cannot average the module's own optimizer. Remove either.")
    if hasattr(learner.module, "configure_optimizers") and not learner.method("optimizer"):
        raise InputError(
            "The module's configure_optimizers would not be called. Return its optimizer from optimizer()."
        )


def check_items(learner: ModuleLearner, *splits: Items) -> None:
    if changed := learner.state.changed_attributes():
        raise InputError(
            f"The module's dataset sets {name_of(next(iter(changed)))}, which prediction would lack. Set it in "
            "__init__, from options or from a file under depends."
        )
    check_repeatable(*splits)


def check_repeatable(*splits: Items) -> None:
    for items in (each.sample(_TRIED_ITEMS) for each in splits):
        if key_of(items.load(range(len(items)), 0)) != key_of(items.load(range(len(items)), 0)):
            raise InputError(
                f"The dataset gives other items under the same seed, so the weights would not repeat. "
                f"{_GLOBAL_GENERATORS}, and change no stored item in place."
            )


def try_a_step(build: Callable[[], ModuleLearner], items: Items, config: Config) -> None:
    sample = items.sample(min(_TRIED_ITEMS, config.training.batch_size or _TRIED_ITEMS))
    losses = []
    for _ in range(2):
        learner = build().train()
        batch = learner.collate(sample.load(range(len(sample)), 0))
        seed_generators(0)
        with IgnoredLabels() as seen:
            losses.append(learner.step(batch)["loss"])
    loss, ignored = losses[1], 0 if seen.labels is None else int((seen.labels == seen.ignore_index).sum())
    if not loss.isfinite().all():
        raise InputError("The loss is not finite before any training. Look for missing values in the items.")
    if not torch.equal(*losses):
        raise InputError(f"The module gives another loss under the same seed. {_GLOBAL_GENERATORS}.")
    if 0 < ignored <= (loss == 0).sum():
        raise InputError(
            "The module's step returns a loss of 0 for each ignored label, so padding would count as targets. Leave "
            f"those out, as in loss[labels != {seen.ignore_index}]."
        )
    with blaming("The module's loss or optimizer failed", "The loss needs a gradient, and the optimizer no closure"):
        updater = Updater(learner, config.training, {}, (0, config.training.max_epochs * len(items)))
        loss.mean().backward()
        updater.apply(TrainingContext(), 0.0)
    updater.state()
    learner.changed_state()


def check_metrics(config: Config, offered: Sequence[str]) -> None:
    if SKILL in offered:
        raise InputError(f"The module's step returns {SKILL!r}, a name that the gate needs. Use another.")
    for key, name in config.named_metrics().items():
        if name not in (*offered, *([SKILL] if key.startswith("retrain") else [])):
            raise InputError(
                f"{key} asks for {name!r}, but the module's step returns {listed(offered)}."
                f"{did_you_mean(name, offered)} Use one of those."
            )
