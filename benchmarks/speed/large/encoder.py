"""Fine-tuning MiniLM on lines of Shakespeare."""

import json
import tempfile
from pathlib import Path

from command import entries_in
from huggingface_hub import try_to_load_from_cache
from peers.encoder import BATCH_SIZE

from speed.options import NotMeasurable, Options
from speed.outcomes import Field, run_peer, run_shardfit
from speed.page import table

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_EPOCHS = 2
_STEPS_PER_EPOCH = 30


def minilm(options: Options) -> list[str]:
    weights = try_to_load_from_cache(MODEL, "model.safetensors")
    if options.data is None or not isinstance(weights, str):
        raise NotMeasurable(f"DATA must name the folder that has shakespeare/, and `hf download {MODEL}` come first")
    base = str(Path(weights).parent)
    text = (options.data / "shakespeare" / "input.txt").read_text()
    lines = [line for line in text.splitlines() if " " in line.strip()]
    count = 2 * BATCH_SIZE * options.scaled(_STEPS_PER_EPOCH)
    task = {"type": "torch", "module": "peers.encoder:Encoder", "options": {"base": base}}
    config = {
        "name": "minilm",
        "tasks": {"end": task | {"train": "train.json", "dev": "dev.json"}},
        "model": {"import_path": str(Path(__file__).parents[2])},
        "training": {"max_epochs": _EPOCHS, "batch_size": BATCH_SIZE, "monitor": "last"},
        "compute": {"workers": 2, "device": "cpu"},
        "tracking": {"report": False},
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, own in {"train.json": lines[:count], "dev.json": lines[-BATCH_SIZE:]}.items():
            (folder / name).write_text(json.dumps({"base": base, "lines": own}))
        contenders = {
            "upper bound": lambda seed: run_peer(folder / "train.json", seed=seed, epochs=_EPOCHS, mode="ceiling"),
            "shardfit": lambda seed: run_shardfit(folder, config, metric="loss"),
            "DDP": lambda seed: run_peer(folder / "train.json", seed=seed, epochs=_EPOCHS, mode="forked DDP"),
        }
        field = Field(contenders, 1)
        stints = [stint for each in entries_in(folder / "runs", "round") for stint in each["stints"]]
    (ours,) = field.runs["shardfit"]
    (ddp,) = field.runs["DDP"]
    workers = {int(stint["worker"].rpartition(":")[2]) for stint in stints}
    # Of a peer's processes, the first only starts the others.
    peaks = {name: list(run.watched.peaks.values())[1:] for name, (run,) in field.runs.items()}
    peaks["shardfit"] = [ours.watched.peaks[pid] for pid in workers]
    rows = [
        (
            name,
            f"{run.rate:.1f}",
            f"{run.rate / ddp.rate:.2f}",
            " and ".join(f"{peak / 1e9:.2f}" for peak in sorted(peaks[name])[-2:]),
            f"{max(peaks[name]) / max(peaks['DDP']):.2f}",
        )
        for name, (run,) in field.runs.items()
    ]
    return [table(["run", "lines/s", "against DDP", "the workers' peak memory, GB", "against DDP"], rows)]
