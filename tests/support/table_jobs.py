"""Quick jobs on tables that have weights, texts, rare classes or several labels."""

import numpy as np
import pandas as pd
from onnx_caller import Exported
from samples import settings_for, write

import shardfit


def quick_job(frame, path, target="label", epochs=3, **task):
    """It has one round an epoch."""
    return settings_for(str(write(frame, path)), target, **task) | {
        "training": {"max_epochs": epochs, "batch_size": 32, "optimizer": {"lr": 0.01}},
        "parallel": {"replicas": 1, "shards_per_epoch": 1, "partitions": 1},
    }


def reviews(rows, seed=0):
    """`label` follows from `width` and, more, from one word of `review`, which may be missing."""
    random = np.random.default_rng(seed)
    width, mood = random.normal(size=rows).round(3), random.integers(2, size=rows)
    filler = random.choice(["the", "dress", "was", "in", "my", "size", "and", "it", "came", "today", "blue"], (rows, 6))
    praise = np.where(mood, random.choice(["lovely", "great"], rows), random.choice(["itchy", "awful"], rows))
    texts = [" ".join([*words[:3], word, *words[3:]]) for words, word in zip(filler, praise, strict=True)]
    label = np.where(width + 3 * (mood - 0.5) + random.normal(0, 0.3, rows) > 0, "yes", "no")
    return pd.DataFrame({"width": width, "review": pd.Series(texts).where(random.random(rows) > 0.03), "label": label})


def exported(model, folder):
    shardfit.export_onnx(model, folder / "model.onnx")
    return Exported(folder / "model.onnx")
