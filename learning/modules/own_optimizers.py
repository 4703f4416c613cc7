"""What a module's `optimizer` returns: optimizers, and any of PyTorch's schedulers beside them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from shardfit.core.errors import InputError
from shardfit.learning.networks.learner import OwnOptimizers
from shardfit.learning.sync.partitions import trainable

_FORM = "Return an optimizer, a list of them, or a tuple such as (optimizer, scheduler)"


def own_optimizers(module: nn.Module, make: Callable[[], Any]) -> OwnOptimizers:
    """Call `make`, which runs a module's `optimizer`, and sort the result into optimizers and schedulers.

    Refuse schedulers that cannot work. One that is only an attribute of the module is left to its `after_step`, if it
    has that.
    """
    # An optimizer that picks its parameters by requires_grad must also get those that are frozen for a while.
    frozen = [each for each in trainable(module) if not each.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    parts = list(_parts_of(make()))
    for parameter in frozen:
        parameter.requires_grad_(False)

    optimizers = [each for each in parts if isinstance(each, Optimizer)]
    if not optimizers:
        raise InputError(f"The module's optimizer returned no optimizer. {_FORM}.")
    returned = [each for each in parts if isinstance(each, LRScheduler)]
    kept = [each for each in vars(module).values() if isinstance(each, LRScheduler) and each not in returned]
    schedulers = returned + kept
    for scheduler in schedulers:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise InputError(
                "ReduceLROnPlateau needs dev scores, which no step has. Use a scheduler that counts steps."
            )
    scheduled = [each.optimizer for each in schedulers]
    for optimizer in optimizers:
        if optimizer not in scheduled and any("initial_lr" in group for group in optimizer.param_groups):
            raise InputError(
                "The module's optimizer makes a scheduler that nothing steps. Return (optimizer, scheduler)."
            )
    stepped = returned if hasattr(module, "after_step") else schedulers
    return OwnOptimizers(optimizers, schedulers, stepped)


def _parts_of(given: Any) -> Iterator[Optimizer | LRScheduler]:
    """Yield the optimizers and schedulers. It also takes the forms of Lightning's `configure_optimizers`."""
    if isinstance(given, Optimizer | LRScheduler):
        yield given
    elif isinstance(given, list | tuple):
        for each in given:
            yield from _parts_of(each)
    elif isinstance(given, Mapping):
        is_for_steps = given.get("interval") == "step" and given.get("frequency", 1) == 1
        if "scheduler" in given and "optimizer" not in given and not is_for_steps:
            raise InputError(
                "The module's scheduler is meant for epochs, but would be stepped after each update. Count it in "
                "steps, and set its interval to 'step'."
            )
        yield from _parts_of([given[key] for key in ("optimizer", "lr_scheduler", "scheduler") if key in given])
    else:
        raise InputError(f"The module's optimizer returned a {type(given).__name__}. {_FORM}.")
