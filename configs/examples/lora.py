"""LoRA on a GPT-2: the base stays frozen, and each attention layer learns two small matrices."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

PADDING = -100


class LowRank(nn.Module):
    """A frozen layer, plus a trained correction of low rank that starts at zero."""

    def __init__(self, layer: nn.Module, rank: int) -> None:
        super().__init__()
        inputs, outputs = layer.weight.shape
        self.layer = layer
        self.down = nn.Linear(inputs, rank, bias=False)
        self.up = nn.Linear(rank, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, states: Tensor) -> Tensor:
        return self.layer(states) + self.up(self.down(states))


class Lora(nn.Module):
    def __init__(self, base: str, rank: int = 8, most_tokens: int = 64) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(base)
        self.most_tokens = most_tokens
        self.gpt = AutoModelForCausalLM.from_pretrained(base).requires_grad_(False)
        for block in self.gpt.transformer.h:
            block.attn.c_attn = LowRank(block.attn.c_attn, rank)

    def dataset(self, files: list[Path], train: bool) -> list[list[int]]:
        """Make an item of token ids of each line that is not empty."""
        lines = [line for file in files for line in file.read_text().splitlines() if line]
        return self.tokenizer(lines, truncation=True, max_length=self.most_tokens)["input_ids"]

    def item(self, row: dict[str, str]) -> list[int]:
        """Make an item of a row to predict, such as {"text": "Once upon a time"}."""
        return self.tokenizer(row["text"], truncation=True, max_length=self.most_tokens)["input_ids"]

    def collate(self, items: list[list[int]]) -> Tensor:
        sequences = [torch.tensor(item) for item in items]
        return nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=PADDING)

    def step(self, batch: Tensor) -> dict[str, Tensor]:
        """Return the loss for each token that is not padding."""
        # Padding comes last, so no real token attends to it, and any valid id can stand in for it.
        inputs = batch[:, :-1].clamp_min(0)
        targets = batch[:, 1:]
        states = self.gpt.transformer(inputs, use_cache=False).last_hidden_state
        is_real = targets != PADDING
        logits = self.gpt.lm_head(states[is_real])
        return {"loss": functional.cross_entropy(logits, targets[is_real], reduction="none")}

    def rate(self, step: int, steps: int) -> float:
        """Return the factor on the learning rate, which falls from 1 to 0."""
        return 1 - step / steps

    def predict(self, batch: Tensor) -> dict[str, Tensor]:
        """Score each text by its mean loss per token."""
        losses = [self.step(row[None])["loss"].mean() for row in batch]
        return {"loss": torch.stack(losses)}
