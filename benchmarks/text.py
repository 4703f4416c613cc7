"""Test scores with default settings on Atis, banking77 and WNUT 17, and the wall time of each run."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from command import train
from seqeval.metrics import f1_score


def tasks_in(data: Path) -> dict[str, dict[str, Any]]:
    atis = {split: f"{data}/ud_english_atis/en_atis-ud-{split}.conllu" for split in ("train", "dev", "test")}
    banking = {split: f"{data}/banking77/{split}.csv" for split in ("train", "test")}
    wnut = {"train": "wnut17train.conll", "dev": "emerging.dev.conll", "test": "emerging.test.annotated"}
    return {
        "upos": {"type": "tagging", "target": "upos", **atis},
        "deprel": {"type": "dual", "target": "deprel", **atis},
        "intent": {"type": "text", "text": "text", "target": "category", **banking},
        "entities": {"type": "tagging", **{split: f"{data}/wnut17/{name}" for split, name in wnut.items()}},
    }


# Each run's tasks, and its pretrained encoder.
RUNS = {
    "atis": (["upos", "deprel"], None),
    "banking": (["intent"], None),
    "together": (["upos", "deprel", "intent"], None),
    "banking-minilm": (["intent"], "sentence-transformers/all-MiniLM-L6-v2"),
    "wnut": (["entities"], "distilbert/distilbert-base-uncased"),
}


def seqeval_f1(model: str, test: str) -> float:
    def labels(text: str) -> list[list[str]]:
        return [[line.split("\t")[-1] for line in block.split("\n")] for block in text.strip().split("\n\n")]

    tagged = subprocess.run([sys.executable, "-m", "shardfit", "predict", model, test], check=True, capture_output=True)
    return float(f1_score(labels(Path(test).read_text(encoding="utf-8")), labels(tagged.stdout.decode())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with ud_english_atis/, banking77/ and wnut17/")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    arguments = parser.parse_args()
    tasks = tasks_in(arguments.data.absolute())
    print("| run | task | test score | best epoch | minutes |\n|---|---|---|---|---|")
    for name in arguments.runs:
        names, pretrained = RUNS[name]
        config = {"name": name, "tasks": {task: tasks[task] for task in names}}
        with tempfile.TemporaryDirectory() as scratch:
            started = time.perf_counter()
            result = train(
                Path(scratch), config | ({"model": {"encoder": {"pretrained": pretrained}}} if pretrained else {})
            )
            minutes = (time.perf_counter() - started) / 60
            for task in names:
                metrics = result["metrics"][task]["test"]
                score = f"accuracy {metrics['accuracy']:.4f}"
                if "span_f1" in metrics:
                    checked = seqeval_f1(result["model"], tasks[task]["test"])
                    score = f"span F1 {metrics['span_f1']:.4f} (seqeval {checked:.4f})"
                print(
                    f"| {name} | {task} | {score} | {result['best_epoch']} of {result['epochs']} | {minutes:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
