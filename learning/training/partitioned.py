"""What is known of PyTorch's optimizers, so that allreduce can cut their work and their state into partitions."""

from collections.abc import Mapping

from torch import Tensor, nn, optim
from torch.optim.lr_scheduler import LRScheduler

from shardfit.learning.runtime.trees import leaves_of
from shardfit.learning.sync.partitions import laid_out_like
from shardfit.learning.training.segments import Segments

SLOTS = "slots/"
_MOST_SEARCHED = 100

# By name, since older versions of PyTorch lack some. A subclass may do anything, so it does not count.
_STEP_EACH_ALONE = {
    getattr(optim, name, None)
    for name in (
        *("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD"),
        *("Muon", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam"),
    )
}


def steps_each_alone(optimizer: optim.Optimizer) -> bool:
    """Tell whether each parameter's step is known to depend on no other parameter or gradient."""
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    # A scheduler wraps the step too, but only to count its calls.
    own_step = vars(optimizer).get("step")
    is_wrapped = own_step is not None and not hasattr(own_step, "_wrapped_by_lr_sched")
    return type(optimizer) in _STEP_EACH_ALONE and not has_hooks and not is_wrapped


def holds_an_optimizer(network: nn.Module) -> bool:
    """Tell whether the network keeps an optimizer in an attribute, and so may use any parameter's state."""
    for layer in network.modules():
        for _, leaf in leaves_of([each for each in vars(layer).values() if _may_hold_one(each)]):
            if isinstance(leaf, optim.Optimizer | LRScheduler):
                return True
    return False


def _may_hold_one(attribute: object) -> bool:
    """Tell whether an attribute is worth searching for an optimizer. A vocabulary or other long container is not."""
    return not isinstance(attribute, Mapping | list | tuple) or len(attribute) <= _MOST_SEARCHED


def leaves_other_rows(segments: Segments, parameter: Tensor) -> bool:
    """Tell whether the parameter's optimizer, given a sparse gradient, changes only that gradient's rows."""
    for optimizer in segments.optimizers:
        for group in optimizer.param_groups:
            if any(each is parameter for each in group["params"]):
                if type(optimizer) is optim.SGD:
                    return not (group["momentum"] or group["weight_decay"])
                return type(optimizer) in (optim.SparseAdam, optim.Adagrad)
    return False


def slot_name(position: int, slot: str = "") -> str:
    """Name a tensor of a parameter's optimizer state, such as exp_avg. Without `slot`, give the prefix of them all."""
    return f"{SLOTS}{position}/{slot}"


def take_slots(segments: Segments) -> dict[str, Tensor]:
    """Move the state that is as large as its parameter out of the optimizers, with no copy. They cannot go on."""
    taken = {}
    for optimizer in segments.optimizers:
        for position, parameter in enumerate(segments.parameters):
            state = optimizer.state.get(parameter, {})
            for slot, value in list(state.items()):
                is_dense = isinstance(value, Tensor) and not value.is_sparse
                if is_dense and value.ndim and value.shape == parameter.shape:
                    taken[slot_name(position, slot)] = state.pop(slot).cpu()
    return taken


def put_slots(segments: Segments, state: Mapping[str, Tensor]) -> None:
    """Put state tensors, named by `slot_name`, back into their parameters' optimizers, which change them in place."""
    optimizers = {
        parameter: optimizer
        for optimizer in segments.optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    for name, tensor in state.items():
        position, _, slot = name.removeprefix(SLOTS).partition("/")
        parameter = segments.parameters[int(position)]
        optimizers[parameter].state[parameter][slot] = laid_out_like(parameter, tensor.to(parameter.device))
