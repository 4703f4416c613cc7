"""A task of type torch, against plain PyTorch."""

import functools
import gc
import os
import random
import signal
import sys
import tempfile
import threading
import time
import weakref
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from own_modules import Decaying, Masked, Noisy, Points, Studious, Tagger, job_for, trained, write_points
from samples import log_entries, said
from torch import nn

import shardfit
from shardfit.flows.runtime.progress import EpochDone, listening
from shardfit.learning.modules.built import Built
from shardfit.learning.modules.learner import ModuleLearner
from shardfit.learning.modules.loader import loaded_ahead
from shardfit.learning.modules.source import ModuleClass
from shardfit.learning.modules.spares import Spares
from shardfit.learning.runtime.generators import own_generators
from shardfit.learning.runtime.trees import pack_tree, unpack_tree

pytestmark = pytest.mark.usefixtures("tried_in_this_process")


@pytest.fixture
def sentences(tmp_path):
    draws = np.random.default_rng(0)
    lines = [" ".join(map(str, draws.integers(1, 10, draws.integers(1, 12)))) for _ in range(24)]
    (tmp_path / "train.txt").write_text("\n".join(lines))
    return tmp_path / "train.txt"


@pytest.mark.parametrize(
    "parallel",
    ["{replicas: 1}", "{replicas: 4}", "{replicas: 3, sub_models: 2}"],
)
def test_whole_batches_with_padding_equal_a_plain_loop(train, tmp_path, sentences, parallel):
    job = job_for(tmp_path, "own_modules:Tagger", sentences, dev=str(sentences))
    job["training"] = {"max_epochs": 4, "total_batch_size": 24, "monitor": "last", "clip_norm": 100}
    result = train(job, f"parallel={parallel}")
    plain = ModuleClass.of(shardfit.load_config(job)).build(Built()).module
    optimizers, batch = plain.optimizer(), plain.collate(plain.dataset([sentences], True))
    schedules = [torch.optim.lr_scheduler.LambdaLR(each, lambda step: plain.rate(step, 4)) for each in optimizers]
    for step in range(4):
        plain.zero_grad()
        plain.step(batch)["loss"].mean().backward()
        for each in (*optimizers, *schedules):
            each.step()
        plain.after_step(step)
    module = trained(result, Tagger)
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=1e-5)
    assert (module.heat, module.seen) == (plain.heat, [0, 1, 2, 3])
    assert result.metrics["main"]["dev"]["loss"] == pytest.approx(plain.eval().step(batch)["loss"].mean().item(), 1e-5)


@pytest.mark.usefixtures("tried_in_a_fresh_process")
def test_steps_count_on_through_rounds_and_a_longer_schedule_is_a_new_run(train, tmp_path, sentences):
    job = job_for(tmp_path, "own_modules:Tagger", sentences, dev_fraction=0)
    settings = ["training={batch_size: 3, monitor: last}", "parallel={sync: average, shards_per_epoch: 4}"]
    short, long = (train(job, *settings, f"training.max_epochs={epochs}") for epochs in (2, 3))
    assert trained(short, Tagger).seen == list(range(8)) and long.run != short.run


@pytest.mark.parametrize("sync", ["average", "allreduce", pytest.param("elastic", marks=pytest.mark.thorough)])
def test_every_draw_is_new_and_repeats_on_any_workers(train, cluster, tmp_path, sync):
    job = job_for(tmp_path, "own_modules:Noisy", write_points(tmp_path, ["a"], rows=32), dev_fraction=0)
    job["parallel"] = {"sync": sync}
    inline = train(job)
    workers = f"compute={{engine: dask, address: '{cluster.scheduler_address}', loaders: 2}}"
    assert train(job, workers, f"store={tmp_path / 'other'}").weights_sha256 == inline.weights_sha256
    draws = trained(inline, Noisy).draws
    assert len(set(draws)) == len(draws) == 2 * 32 * 3


def test_another_thread_does_not_disturb_pythons_generator():
    with own_generators(seed=3):
        first = random.random()
        (other := threading.Thread(target=lambda: [random.choice("ab"), random.random()])).start()
        other.join()
        drawn = [first, random.random()]
    alone = random.Random(3)
    assert drawn == [alone.random(), alone.random()] and isinstance(random.random.__self__, random.Random)


@pytest.mark.parametrize("opener", [tempfile.TemporaryFile, tempfile.NamedTemporaryFile])
def test_a_loader_that_is_killed_is_replaced_and_an_open_file_is_its_own(tmp_path, opener):
    def load(number):
        if number == 5 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        file.seek(8 * 300 * number)
        time.sleep(0.001)
        return os.getpid(), int.from_bytes(file.read(8), "little")

    with opener(buffering=0) as file:
        file.write(np.arange(100_000).tobytes())
        processes, numbers = zip(*loaded_ahead(load, range(300), 2), strict=True)
    assert numbers == tuple(range(0, 90_000, 300)) and len(set(processes) - {os.getpid()}) == 3


def test_any_state_is_stored_without_code():
    tree = {(1, "a"): [None, 1.5, {2, 3}], "sparse": torch.eye(2).to_sparse(1), "array": np.arange(3), 4: (True,)}
    again = unpack_tree(pack_tree(tree), torch.device("cpu"))
    assert again.pop("sparse").sparse_dim() == 1 and again.pop("array").tolist() == [0, 1, 2]
    assert again == {(1, "a"): [None, 1.5, {2, 3}], 4: (True,)}


def test_remote_files_are_fetched_once_and_held_out_by_name(train, tmp_path):
    write_points(tmp_path / "points", [*range(24), "_odd"])
    fsspec.filesystem("memory").put(str(tmp_path / "points"), remote := f"/{tmp_path.name}", recursive=True)
    job = job_for(tmp_path, "own_modules:Points", f"memory://{remote}/*/*.npy", dev_fraction=0.2)
    result = train(job, f"compute.cache_dir={tmp_path / 'cache'}")
    local = train(job_for(tmp_path, "own_modules:Points", tmp_path / "points/*/*.npy", dev_fraction=0.2))
    assert result.weights_sha256 == local.weights_sha256 and result.metrics["main"]["dev"]["accuracy"] > 0
    copies = list((tmp_path / "cache").rglob("*.npy"))
    assert len(copies) == 50 and {(each.parent.name, each.stat().st_nlink) for each in copies} == {
        ("near", 2),
        ("far", 2),
    }
    assert result.rows["main"] % 2 == 0 and f"{result.rows['main']} train, {50 - result.rows['main']} dev" in said(
        train
    )


def test_replicas_step_together_by_default_and_are_otherwise_averaged_often(tmp_path):
    job = job_for(tmp_path, "own_modules:Points", write_points(tmp_path, ["a"], rows=256), dev_fraction=0)
    rounds = [
        shardfit.TaskManager(job, [f"training.batch_size={size}", "parallel.sync=average"]).pace.rounds_per_epoch
        for size in (1, 4, 64)
    ]
    assert rounds == [8, 4, 1] and shardfit.load_config(job).parallel.sync == "allreduce"


def test_predictions_name_their_files_and_need_the_class_named(train, cli, tmp_path):
    result = train(job_for(tmp_path, "own_modules:Points", write_points(tmp_path, ["a", "b"], rows=9)))
    with pytest.raises(shardfit.InputError, match="--module own_modules:Points"):
        shardfit.load(result.model)
    model, files = shardfit.load(result.model, module=Points), sorted(tmp_path.glob("*/*.npy"))
    frame = model.predict(tmp_path / "*/*.npy")
    assert (
        frame.file.tolist() == [str(file) for file in files for _ in range(9)]
        and frame.item.tolist() == [*range(9)] * 4
    )
    points = torch.from_numpy(np.concatenate([np.load(file) for file in files]))
    np.testing.assert_allclose(frame.far, model.module.layers(points).softmax(1)[:, 1].detach(), rtol=1e-5)
    is_right = (frame.far > 0.5) == frame.file.str.contains("/far/")
    assert model.evaluate(tmp_path / "*/*.npy")["accuracy"] == pytest.approx(is_right.mean())
    assert cli("predict", result.model, "*/a.npy", "--module", "own_modules:Points", "--into", "out")[0] == 0
    assert (
        len(Path("out/far/a.npy.csv").read_text().splitlines()) == 10
        and len(log_entries(tmp_path / "store", "model")) == 1
    )
    np.save("wide.npy", np.load(files[0]) * 255)
    status, _, messages = cli("predict", result.model, "wide.npy", "--module", "own_modules:Points", "--strict")
    assert status == 2 and "changed its scale" in " ".join(messages.split())
    runtime = pytest.importorskip("onnxruntime")
    shardfit.export_onnx(model, "points.onnx")
    np.testing.assert_allclose(
        runtime.InferenceSession("points.onnx").run(["far"], {"input_0": points.numpy()})[0], frame.far, rtol=1e-4
    )


@pytest.mark.usefixtures("tried_in_a_fresh_process")
def test_what_a_module_keeps_beside_its_gradients_goes_on(train, tmp_path):
    job = job_for(tmp_path, "own_modules:Studious", write_points(tmp_path, ["a"], rows=8), dev_fraction=0)
    first, second = (train(job, "parallel.replicas=1", f"training.max_epochs={epochs}") for epochs in (1, 2))
    model = shardfit.load(second.model, module=Studious)
    mean = (trained(first, Studious).layers[0].weight + model.module.layers[0].weight) / 2
    torch.testing.assert_close(model.module.average.module[0].weight, mean)
    assert (model.module.levels, model.module.draws) == ([0, 1], np.random.default_rng(0).random(2).tolist())
    expected = model.module.layers(torch.from_numpy(np.load(tmp_path / "far/a.npy"))).softmax(1)[:, 1]
    np.testing.assert_allclose(model.predict(tmp_path / "far/a.npy").far, expected.detach(), rtol=1e-5)


@pytest.mark.usefixtures("tried_in_a_fresh_process")
def test_a_collate_that_reads_the_module_gives_the_same_weights_without_loaders(train, tmp_path):
    job = job_for(tmp_path, "own_modules:Annealed", write_points(tmp_path, ["a"], rows=32), dev_fraction=0.4)
    job["training"] = {"max_epochs": 1, "batch_size": 4}
    own, ahead = (train(job, f"compute.loaders={each}", f"store={tmp_path / str(each)}") for each in (0, 2))
    assert (own.weights_sha256, own.metrics) == (ahead.weights_sha256, ahead.metrics)


@pytest.mark.parametrize(
    "parallel",
    [
        "{sync: allreduce}",
        "{sync: diloco, compression: int8, partitions: 3}",
        *(pytest.param(f"{{sync: {each}}}", marks=pytest.mark.thorough) for each in ("average", "elastic", "async")),
    ],
)
def test_buffers_may_hold_minus_infinity(train, tmp_path, parallel):
    job = job_for(tmp_path, "own_modules:Masked", write_points(tmp_path, ["a"], rows=32), dev_fraction=0)
    module = trained(train(job, f"parallel={parallel}"), Masked)
    assert torch.equal(module.mask, Masked().mask) and module.most.tolist() == [7, -torch.inf]


def test_an_optimizers_own_counter_goes_on_through_rounds(train, tmp_path):
    job = job_for(tmp_path, "own_modules:Decaying", write_points(tmp_path, ["a"], rows=8), dev_fraction=0)
    result = train(job, "parallel.replicas=1", "training.max_epochs=3")
    plain = ModuleClass.of(shardfit.load_config(job)).build(Built()).module
    optimizer, items = plain.optimizer(), plain.dataset(sorted(tmp_path.glob("*/a.npy")), True)
    for _ in range(3):
        plain.zero_grad()
        plain.step(torch.utils.data.default_collate(items))["loss"].mean().backward()
        optimizer.step()
    torch.testing.assert_close(trained(result, Decaying).state_dict(), plain.state_dict())


class Forgetful(nn.Linear):
    def __getstate__(self):
        return {name: each for name, each in vars(self).items() if name != "cache"}

    @functools.cache  # noqa: B019
    def mask(self):
        return torch.rand(2)


@pytest.mark.parametrize(
    ("use", "is_kept"), [(repr, True), (Forgetful.mask, False), (lambda module: setattr(module, "cache", 1), False)]
)
def test_a_cache_that_a_pickle_lacks_reaches_no_other_job(use, is_kept):
    def take():
        return spares.take(lambda: ModuleLearner(Forgetful(2, 2)), torch.device("cpu")).module

    spares = Spares(1)
    use(first := take())
    assert (take() is first) == is_kept


@pytest.mark.parametrize("hides", [False, True])
def test_a_worker_keeps_a_module_only_while_it_is_as_built(train, tmp_path, monkeypatch, hides):
    files = write_points(tmp_path, ["a"], rows=20)
    job, counts = job_for(tmp_path, "own_modules:Costly", files, options={"hides": hides}), []
    job["training"]["max_epochs"] = 3

    def note(event):
        if isinstance(event, EpochDone):
            counts.append(sys.modules["own_modules"].Costly.builds)

    with listening(note):
        kept = shardfit.train(job)
    assert (counts[0] < counts[-1]) == hides
    monkeypatch.setattr(Spares, "take", lambda self, build, device: build())
    assert train(job, f"store={tmp_path / 'other'}").weights_sha256 == kept.weights_sha256


def test_no_copy_of_the_module_outlives_an_inline_run(train, tmp_path, monkeypatch):
    copies = weakref.WeakSet()
    take = Spares.take
    counts = []

    def noting(spares, build, device):
        learner = take(spares, build, device)
        copies.add(learner.module)
        counts.append(len(copies))
        return learner

    monkeypatch.setattr(Spares, "take", noting)
    train(job_for(tmp_path, "own_modules:Points", write_points(tmp_path, ["a"], rows=20)))
    gc.collect()
    assert max(counts) == 2
    assert not copies
