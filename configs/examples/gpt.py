"""A GPT that predicts the next byte of a text."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional


class Gpt(nn.Module):
    def __init__(self, layers: int = 4, width: int = 128, context: int = 64) -> None:
        super().__init__()
        self.context = context
        self.characters, self.places = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, ids: Tensor) -> Tensor:
        states = self.characters(ids) + self.places.weight[: ids.shape[1]]
        future = nn.Transformer.generate_square_subsequent_mask(ids.shape[1], device=ids.device)
        for block in self.blocks:
            states = block(states, future, is_causal=True)
        return self.head(states)

    def dataset(self, files: list[Path], train: bool) -> Tensor:
        texts = [torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8) for file in files]
        return torch.cat([text.unfold(0, self.context + 1, self.context) for text in texts])

    def step(self, batch: Tensor) -> dict[str, Tensor]:
        logits, targets = self(batch[:, :-1].long()).flatten(0, 1), batch[:, 1:].long().flatten()
        loss = functional.cross_entropy(logits, targets, reduction="none")
        return {"loss": loss, "accuracy": logits.argmax(dim=1) == targets}

    def predict(self, batch: Tensor) -> dict[str, Tensor]:
        return {"next_byte": self(batch[:, 1:].long())[:, -1].argmax(dim=1)}
