import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from torch import nn

from shardfit.configs.parallel import ParallelConfig
from shardfit.learning.batching.epoch_sizes import even_ranges
from shardfit.learning.sync.gradients import Gradient, weighted_mean
from shardfit.learning.sync.outer_step import OuterStep
from shardfit.learning.sync.partitions import flatten, movement

AVERAGE, DILOCO = ParallelConfig(sync="average"), ParallelConfig(sync="diloco", outer_lr=0.7, outer_momentum=0.9)


def fold(weights, state, gradients, config):
    return OuterStep(config).apply(weights, state, weighted_mean(gradients))[:2]


def gradient(values, examples):
    """One segment per value."""
    return Gradient(
        torch.tensor(values),
        torch.ones(len(values), dtype=torch.int64),
        torch.tensor(examples),
        torch.zeros(len(values), dtype=torch.bool),
    )


@pytest.mark.parametrize(
    ("config", "expected"),
    [(AVERAGE, 0.8), (ParallelConfig(sync="diloco", outer_lr=1, outer_momentum=0), 0.8), (DILOCO, 0.734)],
)
def test_outer_arithmetic(config, expected):
    """The global weight is 1.0, and the replica ends at 0.8."""
    weights, _ = fold(torch.tensor([1.0]), {}, [gradient([0.2], [5])], config)
    assert weights.item() == pytest.approx(expected, abs=1e-6)


def test_diloco_follows_pytorchs_nesterov():
    steps = torch.randn(6, 3, generator=torch.Generator().manual_seed(0))
    reference = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([reference], lr=0.7, momentum=0.9, nesterov=True)
    weights, state = torch.ones(3), {}
    for step in steps:
        reference.grad = step.clone()
        optimizer.step()
        weights, state = fold(weights, state, [gradient(step.tolist(), [1, 1, 1])], DILOCO)
    torch.testing.assert_close(weights, reference.detach())


def test_shards_of_0_1_7_and_1000_rows_weigh_by_their_rows():
    moves, rows = [9.0, 0.5, -2.0, 0.25], [0, 1, 7, 1000]
    gradients = [gradient([move], [count]) for move, count in zip(moves, rows, strict=True)]
    weights, _ = fold(torch.zeros(1), {}, gradients, AVERAGE)
    assert -weights.item() == pytest.approx(np.average(moves, weights=rows))


def test_a_segment_is_weighed_only_by_the_examples_that_reached_it():
    gradients = [gradient([0.5, 0.25, 0.0], [10, 10, 0]), gradient([0.25, 0.0, 0.0], [10, 0, 0])]
    weights, _ = fold(torch.ones(3), {}, gradients, AVERAGE)
    assert weights.tolist() == [0.625, 0.75, 1.0]
    weights, state = fold(torch.ones(3), {"momentum": torch.ones(3)}, gradients, DILOCO)
    assert (weights[2], state["momentum"][2]) == (1.0, 1.0)


@given(st.integers(2, 40), st.integers(0, 1000), st.sampled_from(["none", "bf16", "fp16", "int8"]))
def test_partitions_leave_no_trace_in_the_bits(partitions, seed, compression):
    torch.manual_seed(seed)
    start, *replicas = (nn.Sequential(nn.Linear(59, 11), nn.Linear(11, 3)) for _ in range(4))
    reached, momentum = torch.randint(0, 999, (3, 4)).tolist(), torch.randn(len(flatten(start)))

    moves = [movement(flatten(start), *each, 1) for each in zip(replicas, reached, strict=True)]

    def folded_part(part):
        weights, state = (each[part.start : part.stop] for each in (flatten(start), momentum))
        sent = [Gradient.unpack(move.pack(part, compression)) for move in moves]
        return fold(weights, {"momentum": state}, sent, DILOCO)[0]

    def folded(count):
        return torch.cat([folded_part(part) for part in even_ranges(len(momentum), count)])

    assert torch.equal(folded(partitions), folded(1))
