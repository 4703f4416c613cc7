"""Pictures on an S3 mock: streamed through a cache of a tenth of their size, and all cached."""

import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import s3fs

from speed.options import Options
from speed.outcomes import Field, run_shardfit
from speed.page import table
from speed.services import s3_environment, s3_server

_FILES = 120
_WINDOW = 2
_EPOCHS = 2
_DEV_PICTURES = 2000


def streaming(options: Options) -> list[str]:
    with s3_server() as port, tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        environment = s3_environment(port)
        bucket = s3fs.S3FileSystem(key="bench", secret="bench", endpoint_url=environment["AWS_ENDPOINT_URL"])
        pictures = _pictures(options.fashion / "train.parquet")
        size = 0
        for number, part in enumerate(np.split(pictures, _FILES)):
            content = io.BytesIO()
            np.save(content, part[: options.scaled(len(part))])
            bucket.pipe_file(f"bench/train/{number:03}.npy", content.getvalue())
            size += content.tell()
        np.save(folder / "dev.npy", _pictures(options.fashion / "test.parquet")[:_DEV_PICTURES])
        task = {"type": "torch", "module": "peers.pictures:Pictures", "train": "s3://bench/train/*", "dev": "dev.npy"}
        config = {
            "name": "pictures",
            "tasks": {"item": task},
            "model": {"import_path": str(Path(__file__).parents[2])},
            "training": {"max_epochs": _EPOCHS, "monitor": "last"},
            "compute": {"workers": 2, "device": "cpu", "cache_dir": str(folder / "cache")},
            "tracking": {"report": False},
        }
        streamed = [f"tasks.item.stream_files={_WINDOW}", f"compute.cache_gb={size / 10 / 1e9:.12f}"]
        contenders = {
            "streamed": lambda seed: run_shardfit(folder, config, *streamed, environment=environment),
            "cached": lambda seed: run_shardfit(folder, config, environment=environment),
        }
        field = Field(contenders, 1)
    # In its first epoch, the cached run also makes its dataset.
    cached = field.runs["cached"][0].epochs[-1].rows_per_second
    rows = [
        (name, f"{last.rows_per_second:,.0f}", f"{last.rows_per_second / cached:.2f}", f"{last.accuracy:.3f}")
        for name, (run,) in field.runs.items()
        for last in run.epochs[-1:]
    ]
    return [table(["run", "pictures/s in the last epoch", "against cached", "accuracy"], rows)]


def _pictures(path: Path) -> np.ndarray:
    frame = pd.read_parquet(path)
    return np.ascontiguousarray(np.column_stack([frame.pop("label"), frame]), np.uint8)
