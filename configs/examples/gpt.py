"""A GPT that predicts the next byte of a text."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

BYTE_VALUES = 256


class Gpt(nn.Module):
    def __init__(self, layers: int = 4, width: int = 128, context: int = 64) -> None:
        super().__init__()
        self.context = context
        self.characters = nn.Embedding(BYTE_VALUES, width)
        self.places = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width,
                nhead=4,
                dim_feedforward=4 * width,
                dropout=0.0,
                activation="gelu",
                batch_first=True,
                norm_first=True,
            )
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTE_VALUES))

    def forward(self, ids: Tensor) -> Tensor:
        """Return the logits of the next byte, at each position."""
        states = self.characters(ids) + self.places.weight[: ids.shape[1]]
        causal_mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1], device=ids.device)
        for block in self.blocks:
            states = block(states, causal_mask, is_causal=True)
        return self.head(states)

    def dataset(self, files: list[Path], train: bool) -> Tensor:
        """Cut each file into items of `context` bytes and the byte that follows them."""
        texts = [torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8) for file in files]
        return torch.cat([text.unfold(0, self.context + 1, self.context) for text in texts])

    def step(self, batch: Tensor) -> dict[str, Tensor]:
        """Return the loss and the accuracy for each predicted byte."""
        logits = self(batch[:, :-1].long()).flatten(0, 1)
        targets = batch[:, 1:].long().flatten()
        loss = functional.cross_entropy(logits, targets, reduction="none")
        return {"loss": loss, "accuracy": logits.argmax(dim=1) == targets}

    def predict(self, batch: Tensor) -> dict[str, Tensor]:
        """Predict the byte that follows each item, from its last `context` bytes."""
        logits = self(batch[:, 1:].long())
        return {"next_byte": logits[:, -1].argmax(dim=1)}
