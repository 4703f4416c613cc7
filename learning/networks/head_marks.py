"""The outputs of a factory's modules on fixed inputs, by which a change to their code is noticed.

Loading the weights would not notice, since weights of the right shapes also fit another activation.
"""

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
    """Record the outputs of each task's last layers on fixed inputs, to notice later if their code has changed.

    A head that draws random numbers in evaluation, or refuses those inputs, is left out.
    """
    marks = {}
    for task in network.tasks:
        layers = network.layers_of(task)
        outputs = _probe(layers, seed=0)
        if outputs and outputs == _probe(layers, seed=1):
            marks[task] = outputs
    return marks


def has_marks(network: Network, marks: Mapping[str, Sequence[float]]) -> bool:
    """Whether each task's head still gives the outputs on fixed inputs that `head_marks` recorded."""
    for task, wanted in marks.items():
        found = _probe(network.layers_of(task), seed=0)
        tolerance = _TOLERANCE * max(1, *map(abs, wanted))
        if len(found) != len(wanted) or any(abs(a - b) > tolerance for a, b in zip(found, wanted, strict=True)):
            return False
    return True


def _probe(layers: TaskLayers, seed: int) -> tuple[float, ...]:
    """Run a head on fixed rows of several scales. It gives nothing if the head fails or is not finite."""
    angles = torch.arange(len(_SCALES) * layers.branch.width, dtype=torch.float64).view(len(_SCALES), -1)
    rows = (angles.square().sin() * torch.tensor(_SCALES)[:, None]).float()
    # The user's module may raise anything on rows that no data would give.
    with torch.no_grad(), torch.random.fork_rng(devices=[]), suppress(Exception):
        torch.default_generator.manual_seed(seed)
        outputs = layers.head.eval()(rows)[:, :_MOST_OUTPUTS]
        if outputs.isfinite().all():
            return tuple(outputs.flatten().tolist())
    return ()
