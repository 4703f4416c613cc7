"""A kind of target that shardfit lacks, in one file: the median of a number."""

from typing import ClassVar

import numpy as np
import pyarrow as pa
import torch

from shardfit.learning.metrics.numbers import NumberTally
from shardfit.learning.targets.base import Fitter, Target


class MedianTarget(Target):
    centre: float

    labels: ClassVar = ()
    keys: ClassVar = pa.array(["median"])
    metric_names: ClassVar = ["loss", "rmse", "mae", "r2"]
    onnx_output: ClassVar = "prediction"

    @classmethod
    def fitter(cls, name, key, inherited):
        return MedianFitter()

    def for_scoring(self, values):
        return {"target": torch.tensor(values.to_numpy())}

    def for_training(self, values):
        return {"target": (self.for_scoring(values)["target"] - self.centre).float()}

    def decoder(self, *, viterbi):
        return self

    def finish(self, outputs):
        return outputs[:, 0].double() + self.centre

    def loss(self, outputs, examples):
        return (outputs[:, 0] - examples["target"]).abs().mean()

    def tally(self, outputs, examples):
        return NumberTally.of(self.finish(outputs).numpy(), examples["target"].numpy(), self.centre)

    def predictions(self, outputs, examples):
        return {"prediction": pa.array(self.finish(outputs).numpy())}


class MedianFitter(Fitter):
    def __init__(self):
        self._medians = []

    def add(self, values):
        self._medians.append(np.median(values.to_numpy()))

    def target(self):
        return MedianTarget(centre=np.mean(self._medians))
