"""Trying a user's module on a few items, so that what would train wrongly is refused before any training."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from shardfit.configs.metric_names import SKILL
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, blaming, did_you_mean, listed
from shardfit.learning.batching.epoch_sizes import choose_epoch_sizes
from shardfit.learning.modules.ignored_labels import IgnoredLabels
from shardfit.learning.modules.items import Items, array_of, key_of
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.state import name_of, numbers_in
from shardfit.learning.runtime.generators import seed_generators
from shardfit.learning.runtime.trees import leaves_of
from shardfit.learning.sync.partitions import trainable
from shardfit.learning.training.context import TrainingContext
from shardfit.learning.training.updates import Updater

_TRIED_ITEMS, _COMPARED_ITEMS = 8, 16
GLOBAL_GENERATORS = (
    "Draw from the global generators, as in torch.rand, np.random.rand or random.random, or seed yours from them"
)


def check_methods(learner: ModuleLearner, config: Config) -> None:
    for name, signature in learner.required_methods.items():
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
    for items in (each.sample(_TRIED_ITEMS) for each in splits):
        # Taken after a pass, the numbers may tell which file is open, and still count nothing.
        (first, numbers), (second, later) = (
            (key_of(items.load(range(len(items)), 0)), dict(numbers_in(items.dataset, "dataset", set())))
            for _ in range(2)
        )
        for name in (name for name, each in numbers.items() if str(later.get(name, each)) != str(each)):
            raise _keeps_state(f"Loading an item changes {name}")
        if first != second:
            raise InputError(
                f"The dataset gives other items under the same seed, so the weights would not repeat. "
                f"{GLOBAL_GENERATORS}, and change no stored item in place."
            )


def check_loading_keeps_nothing(learner: ModuleLearner, whole: Items, build: Callable[[], ModuleLearner]) -> None:
    """A fresh twin of the module must give the same batch, though it has other weights and loads in another order."""
    twin, items = build(), whole.sample(_COMPARED_ITEMS)
    for each in (learner, twin):
        # Changes count from here, since the module's own train() may set an attribute.
        each.train().load_changed_state({})
    twins = Items(twin.dataset(whole.files, train=True), whole.files).sample(_COMPARED_ITEMS)
    loaded = [items.load([place], place)[0] for place in range(len(items))]
    keys, batch = list(map(key_of, loaded)), key_of(items.batch(learner, range(len(items)), 0))
    for parameter in trainable(twin):
        parameter.detach().add_(1)
    # Where words or classes are numbered as they come, the highest number would now be the lowest.
    order = sorted(range(len(items)), key=lambda place: (_whole_numbers(loaded[place]), place), reverse=True)
    is_same = len(twins) == len(items) and all(key_of(twins.load([each], each)[0]) == keys[each] for each in order)
    if is_same:
        twins.batch(twin, order, 1)
    for place in learner.state.changed_attributes() | twin.state.changed_attributes():
        raise _keeps_state(f"Loading a batch changes {name_of(place)}")
    if not is_same or key_of(twins.batch(twin, range(len(items)), 0)) != batch:
        raise _keeps_state("A batch depends on the weights, or on what was loaded before it")


def _whole_numbers(item: Any) -> list[int]:
    arrays = (array_of(leaf) for _, leaf in leaves_of(item))
    return [each.item() for each in arrays if each is not None and each.size == 1 and each.dtype.kind == "i"]


def _keeps_state(fault: str) -> InputError:
    return InputError(
        f"{fault}, so the weights would depend on which process loads it. Fix any vocabulary in __init__, count in "
        "after_step, and use the weights only in step. The dataset and collate may read the module's attributes."
    )


def try_a_step(build: Callable[[], ModuleLearner], items: Items, config: Config) -> None:
    pace = choose_epoch_sizes(config, {"": [len(items)]})
    sample, losses = items.sample(min(_TRIED_ITEMS, min(pace.batch_sizes) // config.parallel.sub_models)), []
    for _ in range(2):
        learner = build().train()
        load = partial(sample.batch, learner.collator(train=True), range(len(sample)), 0)
        key = key_of(batch := load())
        seed_generators(0)
        with IgnoredLabels() as seen:
            losses.append(learner.step(batch)["loss"])
    loss, ignored = losses[1], 0 if seen.labels is None else int((seen.labels == seen.ignore_index).sum())
    if not loss.isfinite().all():
        raise InputError("The loss is not finite before any training. Look for missing values in the items.")
    if not torch.equal(*losses):
        raise InputError(f"The module gives another loss under the same seed. {GLOBAL_GENERATORS}.")
    if 0 < ignored <= (loss == 0).sum():
        raise InputError(
            "The module's step returns a loss of 0 for each ignored label, so padding would count as targets. Leave "
            f"those out, as in loss[labels != {seen.ignore_index}]."
        )
    if _leaves_of(loss) - set(map(id, learner.parameters())):
        raise reads_other_parameters()
    with blaming("The module's loss or optimizer failed", "The loss needs a gradient, and the optimizer no closure"):
        updater = Updater(learner, config.training, {}, (0, config.training.max_epochs * len(items)))
        loss.mean().backward()
        updater.apply(TrainingContext(), 0.0)
    updater.state()
    learner.changed_state()
    if learner.method("collate") and key_of(load()) != key:
        raise _keeps_state("A step changes what collate returns, or the stored items")


def reads_other_parameters() -> InputError:
    return InputError(
        "The loss reads parameters outside the module, or of its own copy of it, which no worker would train. Keep "
        "them in the module, and read them in the step of a task of type torch. For a penalty, use training.l1, "
        "training.l2 or weight_decay. If they are to stay fixed, as a teacher's are, call requires_grad_(False)."
    )


def _leaves_of(loss: torch.Tensor) -> set[int]:
    """The ids of the parameters that its gradient would reach."""
    seen, waiting = set[Any](), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return {id(node.variable) for node in seen if isinstance(getattr(node, "variable", None), torch.nn.Parameter)}


def check_metrics(config: Config, offered: Sequence[str]) -> None:
    if SKILL in offered:
        raise InputError(f"The module's step returns {SKILL!r}, a name that the gate needs. Use another.")
    for key, name in config.named_metrics().items():
        if name not in (*offered, *([SKILL] if key.startswith("retrain") else [])):
            raise InputError(
                f"{key} asks for {name!r}, but the module's step returns {listed(offered)}."
                f"{did_you_mean(name, offered)} Use one of those."
            )
