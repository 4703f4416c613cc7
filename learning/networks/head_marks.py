"""What a factory's modules answer to made-up rows. Weights of the right shapes also fit another activation."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch

from shardfit.learning.networks.network import Network, TaskLayers

Marks = dict[str, tuple[float, ...]]

_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
_MOST_OUTPUTS = 8
# Far above the rounding of another processor or PyTorch.
_TOLERANCE = 1e-3


def head_marks(network: Network) -> Marks:
    """By task. A module that draws random numbers in evaluation, or refuses the rows, has none."""
    found = {task: [_mark(network.layers_of(task), seed) for seed in (0, 1)] for task in network.tasks}
    return {task: first for task, (first, second) in found.items() if first and first == second}


def has_marks(network: Network, marks: Mapping[str, Sequence[float]]) -> bool:
    for task, wanted in marks.items():
        found = _mark(network.layers_of(task), 0)
        reach = _TOLERANCE * max(1, *map(abs, wanted))
        if len(found) != len(wanted) or any(abs(a - b) > reach for a, b in zip(found, wanted, strict=True)):
            return False
    return True


def _mark(layers: TaskLayers, seed: int) -> tuple[float, ...]:
    angles = torch.arange(len(_SCALES) * layers.branch.width, dtype=torch.float64).view(len(_SCALES), -1)
    rows = (angles.square().sin() * torch.tensor(_SCALES)[:, None]).float()
    # The user's module may raise anything on rows that no data would give.
    with torch.no_grad(), torch.random.fork_rng(devices=[]), suppress(Exception):
        torch.default_generator.manual_seed(seed)
        if (outputs := layers.head.eval()(rows)[:, :_MOST_OUTPUTS]).isfinite().all():
            return tuple(outputs.flatten().tolist())
    return ()
