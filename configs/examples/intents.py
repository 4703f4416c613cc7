"""A Hugging Face classifier whose labels come from the data, and may grow."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn, optim
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup

# The label of a message to predict, or of one whose intent came after this model.
UNKNOWN = -100


def read(files: list[Path]) -> pd.DataFrame:
    return pd.concat(pd.read_csv(file, dtype=str) for file in files)


class Intents(nn.Module):
    @staticmethod
    def prepare(files: list[Path], previous: dict[str, list[str]] | None) -> dict[str, list[str]]:
        known = previous["labels"] if previous else []
        return {"labels": known + sorted(set(read(files).intent) - set(known))}

    def __init__(self, prepared: dict[str, list[str]], base: str, lr: float = 5e-5) -> None:
        super().__init__()
        self.labels = prepared["labels"]
        self.lr = lr
        self.tokenizer = AutoTokenizer.from_pretrained(base)
        self.model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=len(self.labels))

    def item(self, row: dict[str, Any]) -> tuple[str, int]:
        intent = row.get("intent")
        return row["message"], self.labels.index(intent) if intent in self.labels else UNKNOWN

    def dataset(self, files: list[Path], train: bool) -> list[tuple[str, int]]:
        return [self.item(row) for row in read(files).to_dict("records")]

    def collate(self, items: list[tuple[str, int]]) -> Any:
        messages, labels = zip(*items, strict=True)
        batch = self.tokenizer(list(messages), padding=True, truncation=True, return_tensors="pt")
        batch["labels"] = torch.tensor(labels)
        return batch

    def step(self, batch: Any) -> dict[str, Tensor]:
        return {"loss": self.model(**batch).loss, "count": (batch.labels != UNKNOWN).sum()}

    def optimizer(self, steps: int) -> tuple[optim.Optimizer, optim.lr_scheduler.LRScheduler]:
        optimizer = optim.AdamW(self.parameters(), self.lr)
        return optimizer, get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    def outputs(self, batch: Any) -> dict[str, Tensor]:
        return {"predicted": self.model(batch.input_ids, batch.attention_mask).logits.argmax(1), "actual": batch.labels}

    def metrics(self, outputs: dict[str, Tensor]) -> dict[str, float]:
        labels = outputs["actual"].unique()[:, None]
        is_predicted = outputs["predicted"] == labels
        is_actual = outputs["actual"] == labels
        f1 = 2 * (is_predicted & is_actual).sum(1) / (is_predicted.sum(1) + is_actual.sum(1))
        return {"macro_f1": float(f1.mean())}

    def predict(self, batch: Any) -> dict[str, Any]:
        probability, best = self.model(batch.input_ids, batch.attention_mask).logits.softmax(1).max(1)
        return {"intent": [self.labels[each] for each in best], "probability": probability}
