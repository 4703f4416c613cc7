"""Whether a module has the methods that training calls, and none that it would silently leave uncalled."""

import inspect
import re
from collections.abc import Iterator, Sequence
from types import CodeType

from torch import nn

from shardfit.configs.metric_names import SKILL
from shardfit.configs.schema import Config
from shardfit.core.errors import InputError, did_you_mean, listed
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.sync.partitions import trainable

_LIGHTNING = ("lightning", "pytorch_lightning")
_HOOK = re.compile(
    r"on_(train|validation|test|predict|fit|before|after|save|load|epoch|batch)_\w+"
    r"|(training|validation|test|predict|optimizer|lr_scheduler)_step"
    r"|(training|validation|test)_(step|epoch)_end"
    r"|configure_(optimizers|gradient_clipping|callbacks|model)"
    r"|(train|val|test|predict)_dataloader|optimizer_zero_grad|transfer_batch_to_device"
)
# On any other module, these are ordinary names.
_HOOKS_OF_LIGHTNING_ALONE = ("setup", "teardown", "prepare_data", "backward")


def check_methods(learner: ModuleLearner, config: Config) -> None:
    """Refuse a module that lacks a method, has one that would never be called, or overrides a setting."""
    for name, signature in learner.required_methods.items():
        if not learner.method(name):
            raise InputError(f"{type(learner.module).__name__} has no method {name}(self, {signature}). Add it.")
    if learner.method("metrics") and not learner.method("outputs"):
        raise InputError("The module's metrics would never be called, since it has no outputs(self, batch). Add that.")
    if not trainable(learner):
        raise InputError("All of the module's parameters are frozen. Set requires_grad on some.")
    changed = config.training.changed_keys()
    for key, name in {"optimizer": "optimizer", "parts": "optimizer", "schedule": "rate"}.items():
        if key in changed and learner.method(name):
            raise InputError(f"training.{key} does nothing, since the module has its own {name}. Remove either.")
    if config.parallel.average_optimizer_state and learner.method("optimizer"):
        raise InputError("parallel.average_optimizer_state cannot average the module's own optimizer. Remove either.")
    if hooks := _idle_hooks(learner.module):
        raise InputError(
            f"The module's {listed(hooks)} would never be called. Call it from step, optimizer or "
            "after_step(self, step), which runs after each update, or remove it."
        )


def check_metrics(config: Config, offered: Sequence[str]) -> None:
    """Refuse a config that names a metric which the module does not return."""
    if SKILL in offered:
        raise InputError(f"The module returns {SKILL!r}, a name that the gate needs. Use another.")
    named = config.named_metrics() | {f"training.directions.{name}": name for name in config.training.directions}
    for key, name in named.items():
        is_skill_of_the_gate = name == SKILL and key.startswith("retrain")
        if name not in offered and not is_skill_of_the_gate:
            raise InputError(
                f"{key} asks for {name!r}, but the module returns {listed(offered)}."
                f"{did_you_mean(name, offered)} Use one of those."
            )


def _idle_hooks(module: nn.Module) -> list[str]:
    """Find the hooks of Lightning that the module or a part of it defines, and that none of their methods names."""
    hooks = set()
    named = set()
    for layer in {type(each) for each in module.modules()}:
        classes = [each for each in layer.__mro__ if each.__module__.partition(".")[0] not in _LIGHTNING]
        is_lightning = len(classes) < len(layer.__mro__)
        for each in classes:
            for name, member in vars(each).items():
                if not inspect.isfunction(member):
                    continue
                named |= set(_names_in(inspect.unwrap(member).__code__)) - {name}
                if _HOOK.fullmatch(name) or (is_lightning and name in _HOOKS_OF_LIGHTNING_ALONE):
                    hooks.add(name)
    return sorted(hooks - named)


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the names that a function's code uses, also in nested functions."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
