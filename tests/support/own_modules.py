"""Modules of type torch, and jobs for them. A job finds its class here, or in a file that a test writes."""

import copy
import itertools
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import shardfit

HERE = Path(__file__).parent
PADDING = -100


def job_for(folder, module, train, **task):
    return {
        "name": "own",
        "store": str(folder / "store"),
        "tasks": {"main": {"type": "torch", "module": module, "train": str(train), **task}},
        "model": {"import_path": str(HERE if module.startswith("own_modules:") else folder)},
        "training": {"max_epochs": 2, "batch_size": 16},
        "compute": {"engine": "inline", "device": "cpu", "loaders": 0},
        "tracking": {"report": False, "artifacts": False},
    }


def trained(result, module):
    return shardfit.load(result.model, module=module).module


def write_points(folder, names, rows=1, scale=1.0, flip=False, seed=0):
    """Files of points in four dimensions, whose class is their folder."""
    draws = np.random.default_rng(seed)
    for name in names:
        for label, kind in enumerate(("near", "far")):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            points = scale * draws.normal(1 - 2 * (label != flip), 0.8, (rows, 4))
            np.save(folder / kind / f"{name}.npy", np.float32(points))
    return folder / "*" / "*.npy"


class Points(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2))

    def dataset(self, files, train):
        return [(row, int(file.parent.name == "far")) for file in files for row in torch.from_numpy(np.load(file))]

    def step(self, batch):
        logits = self.layers(batch[0])
        loss = functional.cross_entropy(logits, batch[1], reduction="none")
        return {"loss": loss, "accuracy": logits.argmax(dim=1) == batch[1]}

    def predict(self, batch):
        return {"far": self.layers(batch[0]).softmax(dim=1)[:, 1]}


class Regional(Points):
    """Its items are dicts, whose region is the name of their file."""

    def dataset(self, files, train):
        return [
            {"point": point, "label": label, "region": file.stem}
            for file in files
            for point, label in Points.dataset(self, [file], train)
        ]

    def step(self, batch):
        return super().step((batch["point"], batch["label"]))

    def predict(self, batch):
        return {"prediction": self.layers(batch["point"]).argmax(dim=1)}


class Tagger(nn.Module):
    """Ragged dict batches, a sparse embedding, optimizers with groups, a schedule, an EMA and a counter."""

    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(10, 4, sparse=True), nn.Linear(4, 3)
        self.average, self.heat, self.seen = copy.deepcopy(self.out).requires_grad_(False), 2.0, []

    def dataset(self, files, train):
        return [[int(word) for word in line.split()] for file in files for line in file.read_text().splitlines()]

    def collate(self, items):
        ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, items)), batch_first=True)
        return {"ids": ids, "labels": torch.where(ids > 0, ids % 3, PADDING)}

    def step(self, batch):
        logits = (self.out if self.training else self.average)(self.words(batch["ids"])) / self.heat
        loss = functional.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")
        return {"loss": loss[batch["labels"] != PADDING]}

    def optimizer(self):
        groups = [{"params": [self.out.weight], "weight_decay": 0.1}, {"params": [self.out.bias], "lr": 0.01}]
        return [torch.optim.SparseAdam([self.words.weight], 0.05), torch.optim.NAdam(groups, 0.03)]

    def rate(self, step, steps):
        return 1 - step / steps

    def after_step(self, step):
        self.heat *= 0.9
        self.seen.append(step)
        with torch.no_grad():
            for mean, each in zip(self.average.parameters(), self.out.parameters(), strict=True):
                mean.lerp_(each, 0.3)


class Noise:
    def __init__(self, rows, train):
        self.rows, self.train = rows, train

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        draws = [torch.rand(()).item(), np.random.rand(), random.random()] if self.train else [0.0] * 3
        return *self.rows[row], torch.tensor(draws)


class Noisy(Points):
    """It keeps every draw of its items, and draws in its step too."""

    def __init__(self):
        super().__init__()
        self.draws = []

    def dataset(self, files, train):
        return Noise(super().dataset(files, train), train)

    def step(self, batch):
        if self.training:
            self.draws += batch[2].flatten().tolist()
        shift = batch[2].sum(dim=1, keepdim=True) * (random.random() + np.random.rand() + torch.rand(()))
        return super().step([batch[0] + shift, batch[1]])


class Levels:
    def __init__(self, rows, module):
        self.rows, self.module = rows, module

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return *self.rows[row], self.module.level


class Studious(Points):
    """An AveragedModel, a dataset that reads the module, a generator of its own, and a collate that sorts."""

    def __init__(self):
        super().__init__()
        self.average, self.noise = torch.optim.swa_utils.AveragedModel(self.layers), np.random.default_rng(0)
        self.level, self.levels, self.draws = 0, [], []

    def dataset(self, files, train):
        return Levels(super().dataset(files, train), self)

    def collate(self, items):
        return torch.utils.data.default_collate(sorted(items, key=lambda item: item[0][0]))

    def step(self, batch):
        self.levels.append(int(batch[2][0]))
        return super().step(batch)

    def after_step(self, step):
        self.level += 1
        self.draws.append(self.noise.random())
        self.average.update_parameters(self.layers)


class Batch:
    def __init__(self, items, scale):
        self.points, self.labels = torch.utils.data.default_collate(items)
        self.points *= scale


class Annealed(Points):
    """Its collate reads what its steps change, and returns an object of its own."""

    def __init__(self):
        super().__init__()
        self.scale = 1.0
        self.register_buffer("shift", torch.ones(()))

    def collate(self, items):
        return Batch(items, self.scale * self.shift)

    def step(self, batch):
        self.scale *= 0.9
        return super().step([batch.points, batch.labels])

    def after_step(self, step):
        self.shift += 0.1

    def predict(self, batch):
        return super().predict([batch.points])


class Masked(Points):
    """A causal mask, and a running maximum that starts at minus infinity."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1))
        self.register_buffer("most", torch.full((2,), -torch.inf))

    def step(self, batch):
        if self.training:
            self.most[0] = self.most[0].clamp_min(7)
        return super().step([batch[0] @ self.mask.softmax(dim=1), batch[1]])


class Counting(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for parameter in self.param_groups[0]["params"]:
            parameter -= parameter.grad / self.steps


class Decaying(Points):
    def optimizer(self):
        return Counting(self.parameters())


class Costly(Points):
    """It counts its builds. If `hides`, it counts its steps where they are not restored, to no effect."""

    builds = 0

    def __init__(self, hides):
        super().__init__()
        type(self).builds += 1
        self.norm, self.steps = nn.BatchNorm1d(4), itertools.count(1) if hides else None

    def train(self, mode=True):
        self.kernels = "training" if mode else "inference"
        return super().train(mode)

    def step(self, batch):
        if self.steps:
            next(self.steps)
        return super().step([self.norm(batch[0]), batch[1]])
