"""Each task type and mode, through the flow, on a device that is not the CPU."""

import numpy as np
import pytest
import torch
from corpus import text_job
from samples import settings_for, shapes, shapes_job, write
from stand_in_device import MisplacedError, train_on_it

import shardfit
from shardfit.configs.sync_modes import SYNC_MODES
from shardfit.learning.inputs import recurrent

ONCE = "training.max_epochs=1"
MODES = {
    "average": ["parallel.average_optimizer_state=true", "parallel.sub_models=2", "training.clip_norm=1"],
    "diloco": ["parallel={sync: diloco, compression: int8, partitions: 2}"],
    "elastic": ["parallel.sync=elastic"],
    "allreduce": ["parallel={sync: allreduce, compression: int8}", "training.clip_norm=1"],
    "async": ["parallel={sync: async, compression: bf16}"],
    "stragglers": ["parallel.drop_stragglers=true", "training.optimizer={name: sgd, momentum: 0.9}"],
}


def test_no_mode_is_left_out():
    assert MODES.keys() >= SYNC_MODES.keys()


@pytest.fixture
def operations(monkeypatch):
    return train_on_it(monkeypatch)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode(train, operations, tmp_path, mode):
    train(shapes_job(tmp_path, rows=60), ONCE, *MODES[mode])
    assert operations["threshold_backward"]


def test_regression(train, operations, tmp_path):
    train(settings_for(str(write(shapes(60), tmp_path / "a.csv")), "price", type="regression"), ONCE)
    assert operations["threshold_backward"]


def test_text_tags_and_relations(train, operations, tmp_path):
    train(text_job(tmp_path, "intent", "entities", "relations", count=24), ONCE)
    assert operations["embedding_dense_backward"]


def test_a_pretrained_encoder(train, operations, encoder, tmp_path):
    train(text_job(tmp_path, "intent", "entities", count=24, encoder={"pretrained": str(encoder)}), ONCE)
    assert operations["native_layer_norm_backward"]


def test_the_builder_with_buffers(prefect_url, operations):
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 2))
    inputs, targets = np.ones((40, 3), "float32"), np.arange(40) % 2
    builder = shardfit.FeedForward.builder(module).set_train_data(inputs, targets).set_eval_data(inputs, targets)
    builder.set_config({"compute.engine": "inline"}).set_num_epoch(1).build()
    assert operations["native_batch_norm_backward"]


def test_a_tensor_that_is_left_on_the_cpu_is_caught(train, operations, tmp_path, monkeypatch):
    monkeypatch.setattr(recurrent, "moved", lambda tensor, device: tensor)
    with pytest.raises(MisplacedError):
        train(text_job(tmp_path, "entities", count=24), ONCE)
