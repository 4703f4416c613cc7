"""A pretrained encoder that learns whether a line of text ends a sentence, as a module of type torch."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

BATCH_SIZE = 32


class Encoder(nn.Module):
    def __init__(self, base: str) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(base)
        self.model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=2)

    def dataset(self, files: list[Path], train: bool) -> list[tuple[str, int]]:
        lines = [line for file in files for line in json.loads(file.read_text())["lines"]]
        return [(line[:-1], int(line[-1] in ".?!")) for line in lines]

    def collate(self, items: list[tuple[str, int]]) -> Any:
        lines, labels = zip(*items, strict=True)
        return {**self.tokenizer(list(lines), padding=True, return_tensors="pt"), "labels": torch.tensor(labels)}

    def step(self, batch: Any) -> Tensor:
        return self.model(**batch).loss

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 5e-5, fused=True)
