"""Modules for data that is streamed, and files for them."""

import io
import tarfile

import numpy as np
import torch
from torch import nn
from torch.utils.data import IterableDataset


def shard_files(count, seed=0):
    """The contents of tar files of uneven length. An item is (its number, an id, a target), and one file has none."""
    draws = np.random.default_rng(seed)
    files = {}
    number = 0
    for file in range(count):
        content = io.BytesIO()
        with tarfile.open(fileobj=content, mode="w") as archive:
            for _ in range(0 if file == 3 else draws.integers(4, 9)):
                item = np.array([number, number % 7, number % 7 % 2], np.int64).tobytes()
                member = tarfile.TarInfo(f"{number}.bin")
                member.size = len(item)
                archive.addfile(member, io.BytesIO(item))
                number += 1
        files[f"{file:03}.tar"] = content.getvalue()
    return files


def read(file):
    with tarfile.open(file) as archive:
        for member in archive:
            yield torch.frombuffer(bytearray(archive.extractfile(member).read()), dtype=torch.int64)


class Shuffling(IterableDataset):
    def __init__(self, files, train):
        self.files = files
        self.train = train

    def __iter__(self):
        items = [item for file in self.files for item in read(file)]
        order = torch.randperm(len(items)) if self.train else range(len(items))
        return (items[each] for each in order)


class Streamed(nn.Module):
    @staticmethod
    def prepare(files, previous):
        return {"ids": 1 + max(int(item[1]) for file in files for item in read(file))}

    def __init__(self, prepared, shuffles=True):
        super().__init__()
        self.shuffles = shuffles
        self.table = nn.Embedding(prepared["ids"], 1)

    def dataset(self, files, train):
        return Shuffling(files, train and self.shuffles)

    def step(self, batch):
        return {"loss": (self.table(batch[:, 1])[:, 0] - batch[:, 2]) ** 2}

    def predict(self, batch):
        return {"value": self.table(batch[:, 1])[:, 0]}
