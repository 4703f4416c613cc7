"""Moving a user's batch. PyTorch's `meta` device stands in where there is no GPU."""

from collections import defaultdict
from dataclasses import dataclass

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from transformers import BatchEncoding

from shardfit.learning.runtime.devices import batch_on


class Example(dict):
    def __init__(self, source, **columns):
        super().__init__(**columns)
        self.source = source


@dataclass
class Graph:
    edges: torch.Tensor
    name: str


@pytest.fixture(params=["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    return torch.device(request.param)


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu(target):
    (placed,) = batch_on([pack_sequence([torch.ones(3, 2), torch.ones(1, 2)])], target)
    assert isinstance(placed, PackedSequence)
    assert placed.data.device.type == target.type
    assert placed.batch_sizes.tolist() == [2, 1, 1]


@pytest.mark.parametrize(
    "batch",
    [
        BatchEncoding({"ids": torch.ones(2)}),
        Example("a.csv", ids=torch.ones(2)),
        defaultdict(list, ids=torch.ones(2)),
    ],
    ids=lambda batch: type(batch).__name__,
)
def test_a_mapping_keeps_its_type_and_the_original_stays(target, batch):
    placed = batch_on(batch, target)
    assert type(placed) is type(batch)
    assert getattr(placed, "source", None) == getattr(batch, "source", None)
    assert placed["ids"].device.type == target.type
    assert batch["ids"].is_cpu


def test_tensors_of_any_layout_arrive_whole(target):
    tensors = {
        "expanded": torch.arange(3.0).expand(4, 3),
        "channels_last": torch.rand(2, 3, 4, 4).contiguous(memory_format=torch.channels_last),
        "sparse": torch.eye(3).to_sparse(),
        "empty": torch.zeros(0, 3),
    }
    placed = batch_on({name: Graph(tensor, name) for name, tensor in tensors.items()}, target)
    for name, graph in placed.items():
        assert graph.name == name
        assert graph.edges.device.type == target.type
        assert graph.edges.shape == tensors[name].shape
        if target.type == "cuda":
            torch.testing.assert_close(graph.edges.cpu(), tensors[name])
    assert placed["channels_last"].edges.is_contiguous(memory_format=torch.channels_last)
