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
        """List the labels. New ones go to the end, so that those of the `previous` version keep their numbers."""
        known = previous["labels"] if previous else []
        new = set(read(files).intent) - set(known)
        return {"labels": known + sorted(new)}

    def __init__(self, prepared: dict[str, list[str]], base: str, lr: float = 5e-5) -> None:
        super().__init__()
        self.labels = prepared["labels"]
        self.lr = lr
        self.tokenizer = AutoTokenizer.from_pretrained(base)
        self.model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=len(self.labels))

    def item(self, row: dict[str, Any]) -> tuple[str, int]:
        """Make a message and its label's number of a row."""
        intent = row.get("intent")
        label = self.labels.index(intent) if intent in self.labels else UNKNOWN
        return row["message"], label

    def dataset(self, files: list[Path], train: bool) -> list[tuple[str, int]]:
        return [self.item(row) for row in read(files).to_dict("records")]

    def collate(self, items: list[tuple[str, int]]) -> Any:
        """Tokenize and pad a batch."""
        messages, labels = zip(*items, strict=True)
        batch = self.tokenizer(list(messages), padding=True, truncation=True, return_tensors="pt")
        batch["labels"] = torch.tensor(labels)
        return batch

    def step(self, batch: Any) -> dict[str, Tensor]:
        """Return the batch's mean loss, and the count of labelled messages that it is the mean of."""
        return {"loss": self.model(**batch).loss, "count": (batch.labels != UNKNOWN).sum()}

    def optimizer(self, steps: int) -> tuple[optim.Optimizer, optim.lr_scheduler.LRScheduler]:
        """Use AdamW, with a rate that rises for a tenth of all steps and then falls to 0."""
        optimizer = optim.AdamW(self.parameters(), self.lr)
        return optimizer, get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    def outputs(self, batch: Any) -> dict[str, Tensor]:
        """Return what `metrics` needs of a dev batch."""
        logits = self.model(batch.input_ids, batch.attention_mask).logits
        return {"predicted": logits.argmax(dim=1), "actual": batch.labels}

    def metrics(self, outputs: dict[str, Tensor]) -> dict[str, float]:
        """Compute the macro F1, from the outputs of all dev batches."""
        labels = outputs["actual"].unique()[:, None]
        # Both have a row for each label, and a column for each message.
        is_predicted = outputs["predicted"] == labels
        is_actual = outputs["actual"] == labels
        hits = (is_predicted & is_actual).sum(dim=1)
        f1 = 2 * hits / (is_predicted.sum(dim=1) + is_actual.sum(dim=1))
        return {"macro_f1": float(f1.mean())}

    def predict(self, batch: Any) -> dict[str, Any]:
        logits = self.model(batch.input_ids, batch.attention_mask).logits
        probability, best = logits.softmax(dim=1).max(dim=1)
        return {"intent": [self.labels[each] for each in best], "probability": probability}
