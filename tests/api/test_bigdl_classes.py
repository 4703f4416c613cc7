"""AllReduceParameter and TrainingContext, as a loop of the user's own would use them."""

import copy
import math
from concurrent.futures import Future

import pytest
import torch
from hypothesis import given, strategies as st
from torch import nn

from shardfit import AllReduceParameter, InputError, Segment, Segments, StoreError, TrainingContext
from shardfit.learning.sync.compression import decode, encode
from shardfit.learning.sync.gradients import Gradient, weighted_mean


@pytest.mark.parametrize("place", ["tmp_path", "bucket"])
def test_a_step_between_objects_that_share_only_a_store(request, place):
    store = request.getfixturevalue(place)
    owners = [AllReduceParameter("w", 3, 10, store) for _ in range(3)]
    assert [owners[0].partition_range(each) for each in range(3)] == [range(4), range(4, 7), range(7, 10)]
    weights, gradients = torch.arange(10.0), [torch.full((10,), 1.0), torch.linspace(-3, 3, 10)]
    for partition, owner in enumerate(owners):
        owner.init(weights, partition)
    assert owners[1].gradient_partition(1).tolist() == [0, 0, 0]
    for sender, examples in [(0, 1), (1, 3), (1, 3)]:
        owners[sender].put_gradients(gradients[sender], sender, examples=examples)
    for partition, owner in enumerate(owners):
        mean = owner.aggregate_gradient_partition(partition, senders=2)
        assert torch.equal(owner.gradient_partition(partition), mean)
        assert torch.equal(owner.get_weights().result(), weights)
        owner.send_weight_partition(partition, owner.weight_partition(partition) - mean)
    future = owners[0].get_weights()
    assert isinstance(future, Future)
    torch.testing.assert_close(future.result(), weights - (gradients[0] + 3 * gradients[1]) / 4)
    names = owners[0].store.names()
    for block_id in owners[0].weight_block_id(2, 1), owners[0].gradient_block_id(1, 2, 1):
        assert sum(name.startswith(f"{block_id}-") for name in names) == 1
    with pytest.raises(InputError, match="already has later weights"):
        owners[0].init(weights)
    owners[0].prune(keep=1)
    with pytest.raises(InputError, match="no weights for step 0"):
        owners[0].get_weights(0).result()


def test_misuse_is_refused(tmp_path):
    parameter = AllReduceParameter(1, 2, 4, tmp_path)
    with pytest.raises(InputError, match="partitions is 5, but there are 4"):
        AllReduceParameter(1, 5, 4, tmp_path)
    with pytest.raises(InputError, match="Call init first"):
        parameter.weight_partition(0)
    parameter.init(torch.zeros(4))
    with pytest.raises(InputError, match="flat vector of 4 values"):
        parameter.put_gradients(torch.zeros(5))
    parameter.put_gradients(torch.zeros(4))
    with pytest.raises(InputError, match="1 of 2 gradients"):
        parameter.aggregate_gradient_partition(0, senders=2)
    parameter.put_gradients(torch.ones(4))
    with pytest.raises(StoreError, match="two different blocks"):
        parameter.aggregate_gradient_partition(0)


@pytest.mark.parametrize(
    ("compression", "fewer", "error"), [("bf16", 2, 2**-8), ("fp16", 2, 2**-11), ("int8", 3.9, 1 / 254)]
)
def test_compression_shrinks_gradients_and_spares_the_weights(tmp_path, compression, fewer, error):
    values = torch.rand(100_000, generator=torch.Generator().manual_seed(0)) * 2 - 1
    parameter = AllReduceParameter("w", 1, len(values), tmp_path, compression=compression)
    parameter.init(values)
    (block,) = parameter.put_gradients(values)
    assert values.nbytes / (tmp_path / block.name).stat().st_size == pytest.approx(fewer, rel=0.01)
    assert error / 4 < (parameter.aggregate_gradient_partition(0) - values).abs().max() <= error * 1.001
    assert torch.equal(parameter.get_weights().result(), values)


def test_sums_do_not_stall_in_the_compressed_format():
    packed = [Gradient.plain(torch.tensor([float(each > 0)]), 1).pack(range(1), "bf16") for each in range(1001)]
    assert weighted_mean(map(Gradient.unpack, packed)).values.item() == pytest.approx(1000 / 1001)


@given(st.integers(1, 900), st.data())
def test_a_cut_changes_no_int8_value(size, data):
    values, cut = torch.randn(size, generator=torch.Generator().manual_seed(size)), data.draw(st.integers(0, size))
    parts = [Gradient.plain(values, 1).pack(part, "int8") for part in (range(cut), range(cut, size)) if part]
    assert torch.equal(torch.cat([Gradient.unpack(part).values for part in parts]), decode(encode(values, "int8")))


def test_sub_models_add_up_to_the_whole_batch():
    torch.manual_seed(0)
    model, inputs, labels = nn.Linear(3, 2), torch.randn(10, 3), torch.randint(2, (10,))
    plain, context = copy.deepcopy(model), TrainingContext(sub_models=3, samples=20)
    batches = iter([(inputs, labels)] * 2)
    parts = context.fetch_batch(batches)
    results = context.train(parts, model, nn.functional.cross_entropy)
    loss = nn.functional.cross_entropy(plain(inputs), labels)
    loss.backward()
    assert [(each.index, each.targets) for each in results] == [(0, 4), (1, 3), (2, 3)]
    assert all(each.seconds > 0 for each in results) and not context.has_completed_all_samples()
    torch.testing.assert_close(results[1].loss, nn.functional.cross_entropy(plain(inputs[4:7]), labels[4:7]))
    torch.testing.assert_close([context.state["loss"], model.weight.grad], [loss, plain.weight.grad])
    context.train(context.fetch_batch(batches), model, nn.functional.cross_entropy)
    assert context.has_completed_all_samples()


def test_state_and_aggregate():
    context = TrainingContext(2, samples=5)
    assert (context.state["epoch"], context.state["loss"]) == (1, math.inf)
    assert context.load_state({"epoch": 4, "samples_done": 5}).has_completed_all_samples()
    context.next_epoch()
    assert (context.state["epoch"], context.state["parallelism"], context.has_completed_all_samples()) == (5, 2, False)
    first = torch.ones(2)
    assert context.aggregate([first, torch.tensor([1.0, 2.0])]) is first and first.tolist() == [2, 3]


def sgd(rate):
    return lambda parameters: torch.optim.SGD(parameters, rate)


def test_segments_are_cut_down_to_a_partition():
    segments = {"a": Segment(0, 5, sgd(1)), "b": Segment(5, 3, sgd(10)), "c": Segment(8, 2, sgd(100))}
    partition = torch.zeros(3)
    TrainingContext().update(Segments.over(partition, segments, offset=4), torch.ones(3))
    assert partition.tolist() == [-1, -10, -10]


@pytest.mark.parametrize(("start", "fault"), [(6, "leave a gap from 4 to 6"), (3, "overlap from 3 to 4")])
def test_segments_cover_each_weight_once(start, fault):
    with pytest.raises(InputError, match=fault):
        Segments.over(torch.zeros(10), {"a": Segment(0, 4, sgd(1)), "b": Segment(start, 10 - start, sgd(1))})
