"""LoRA on a GPT-2: the base stays frozen, and each attention layer learns two small matrices."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

PADDING = -100


class LowRank(nn.Module):
    def __init__(self, layer: nn.Module, rank: int) -> None:
        super().__init__()
        inputs, outputs = layer.weight.shape
        self.layer, self.down, self.up = layer, nn.Linear(inputs, rank, False), nn.Linear(rank, outputs, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, states: Tensor) -> Tensor:
        return self.layer(states) + self.up(self.down(states))


class Lora(nn.Module):
    def __init__(self, base: str, rank: int = 8, most_tokens: int = 64) -> None:
        super().__init__()
        self.tokenizer, self.most_tokens = AutoTokenizer.from_pretrained(base), most_tokens
        self.gpt = AutoModelForCausalLM.from_pretrained(base).requires_grad_(False)
        for block in self.gpt.transformer.h:
            block.attn.c_attn = LowRank(block.attn.c_attn, rank)

    def dataset(self, files: list[Path], train: bool) -> list[list[int]]:
        lines = [line for file in files for line in file.read_text().splitlines() if line]
        return self.tokenizer(lines, truncation=True, max_length=self.most_tokens)["input_ids"]

    def item(self, row: dict[str, str]) -> list[int]:
        return self.tokenizer(row["text"], truncation=True, max_length=self.most_tokens)["input_ids"]

    def collate(self, items: list[list[int]]) -> Tensor:
        return nn.utils.rnn.pad_sequence(list(map(torch.tensor, items)), batch_first=True, padding_value=PADDING)

    def step(self, batch: Tensor) -> dict[str, Tensor]:
        # Padding comes last, so no real token attends to it.
        states = self.gpt.transformer(batch[:, :-1].clamp_min(0), use_cache=False).last_hidden_state
        is_real = batch[:, 1:] != PADDING
        logits = self.gpt.lm_head(states[is_real])
        return {"loss": functional.cross_entropy(logits, batch[:, 1:][is_real], reduction="none")}

    def rate(self, step: int, steps: int) -> float:
        return 1 - step / steps

    def predict(self, batch: Tensor) -> dict[str, Tensor]:
        return {"loss": torch.stack([self.step(row[None])["loss"].mean() for row in batch])}
