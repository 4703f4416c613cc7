"""Quick jobs on tables that have weights, texts, rare classes or several labels."""

from onnx_caller import Exported
from samples import settings_for, write

import shardfit


def quick_job(frame, path, target="label", epochs=3, **task):
    """It has one round an epoch."""
    return settings_for(str(write(frame, path)), target, **task) | {
        "training": {"max_epochs": epochs, "batch_size": 32, "optimizer": {"lr": 0.01}},
        "parallel": {"replicas": 1, "shards_per_epoch": 1, "partitions": 1},
    }


def exported(model, folder):
    shardfit.export_onnx(model, folder / "model.onnx")
    return Exported(folder / "model.onnx")
