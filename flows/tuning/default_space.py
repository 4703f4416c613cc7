"""The space of a config that names none. It lies around the config's own values."""

from collections.abc import Iterable
from typing import Any

from shardfit.configs.schema import Config
from shardfit.configs.tuning import Dimension, Range
from shardfit.core.errors import InputError
from shardfit.learning.modules.source import ModuleClass
from shardfit.learning.training.optimizers import base_rate

RATE = "training.optimizer.lr"


def default_space(config: Config) -> dict[str, Dimension]:
    """Choose the keys and values to search, around the config's own, if tune.space is not set.

    They are the learning rate, dropout, batch size, weight decay and layer widths, each where it applies to the model.
    None of them changes the prepared data of a built-in task.
    """
    model = config.model
    training = config.training
    rate = base_rate(training.optimizer)
    space: dict[str, Dimension] = {RATE: Range(low=_three_digits(rate / 4), high=_three_digits(rate * 4), log=True)}
    if not config.model_kind.builds_network:
        if ModuleClass.of(config).has_method("optimizer"):
            del space[RATE]
    elif not model.factory:
        dropouts = (0.0, 0.1, 0.2) if model.members else (0.1, 0.3, 0.5)
        space["model.dropout"] = _choices([model.dropout, *dropouts])
    has_table = any(task.kind.inputs.is_table for task in config.tasks.values())
    size = training.batch_size
    if size and not has_table:
        space["training.batch_size"] = _choices([max(size // 2, config.parallel.sub_models), size, 2 * size])
    if training.optimizer.name in ("muon", "adamw") and RATE in space:
        space["training.optimizer.weight_decay"] = Range(low=0.01, high=0.5, log=True)
    if has_table and model.hidden and not (model.factory or model.init_from):
        # Twice the width would cost three times as much.
        space["model.hidden"] = _choices([list(model.hidden), [3 * width // 2 for width in model.hidden]])
        if model.members:
            # Alone, model.hidden would choose the plain network.
            space["model.members"] = (model.members,)
    if not space:
        raise InputError("tune.space is missing, and the module has its own optimizer. List some of its options there.")
    return dict(sorted(space.items()))


def _choices(values: Iterable[Any]) -> tuple[Any, ...]:
    """Sort the values, and drop repeated ones. They may be lists, which a set cannot hold."""
    return tuple(sorted({str(each): each for each in values}.values()))


def _three_digits(number: float) -> float:
    """Round a number to three significant digits."""
    return float(f"{number:.3g}")
