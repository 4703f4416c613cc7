"""A linear-chain conditional random field. Scores are (tokens, labels), with sentences end to end."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardfit.learning.batching.examples import pad_rows, positions_within, starts_of


class Crf(nn.Module):
    """The learned scores of a sentence's first label, of its last, and of each label after each other."""

    def __init__(self, labels: Sequence[str]) -> None:
        super().__init__()
        self._labels = labels
        # transitions[a, b] is the score of label b right after label a.
        self.transitions = nn.Parameter(torch.zeros(len(labels), len(labels)))
        self.first = nn.Parameter(torch.zeros(len(labels)))
        self.last = nn.Parameter(torch.zeros(len(labels)))

    def log_likelihood(self, scores: Tensor, labels: Tensor, lengths: Tensor) -> Tensor:
        """Sum the log-likelihood of the labels over the sentences. `labels` and `lengths` are on the host.

        It is the score of the true path of labels, less the log of the sum over all paths by the forward algorithm.
        """
        firsts = starts_of(lengths)
        follows = positions_within(lengths)[1:] > 0
        pairs = (labels[:-1] * len(self._labels) + labels[1:])[follows]
        device = scores.device
        path = (
            scores.gather(1, labels[:, None].to(device)).sum()
            + self.transitions.flatten().index_select(0, pairs.to(device)).sum()
            + self.first.index_select(0, labels[firsts].to(device)).sum()
            + self.last.index_select(0, labels[firsts + lengths - 1].to(device)).sum()
        )
        steps, going = self._steps(scores, lengths)
        totals = self.first + steps[0]
        for step in range(1, len(steps)):
            extended = (totals[:, :, None] + self.transitions).logsumexp(dim=1) + steps[step]
            totals = torch.where(going[step], extended, totals)
        return path - (totals + self.last).logsumexp(dim=1).sum()

    def viterbi(self, scores: Tensor, lengths: Tensor) -> Tensor:
        """Decode each token's label on its sentence's best path."""
        steps, going = self._steps(scores, lengths)
        best = self.first + steps[0]
        origins = []
        # Past a sentence's end each label comes from itself, which carries the last label back to there.
        staying = torch.arange(len(self._labels), device=scores.device)
        for step in range(1, len(steps)):
            extended, origin = (best[:, :, None] + self.transitions).max(dim=1)
            best = torch.where(going[step], extended + steps[step], best)
            origins.append(torch.where(going[step], origin, staying))
        path = [(best + self.last).argmax(dim=1)]
        for origin in reversed(origins):
            path.append(origin.gather(1, path[-1][:, None])[:, 0])
        return torch.stack(path[::-1], dim=1)[torch.arange(len(steps)) < lengths[:, None]]

    def row_keys(self) -> dict[str, tuple[Sequence[object], ...]]:
        """Name the label of each row and column of the weights, so that a warm start can match them."""
        return {"transitions": (self._labels, self._labels), "first": (self._labels,), "last": (self._labels,)}

    @staticmethod
    def _steps(scores: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Pad the scores to (steps, sentences, labels), and mark at each step the sentences that have not ended."""
        steps, _ = pad_rows(scores, lengths)
        is_going = torch.arange(len(steps))[:, None] < lengths
        return steps, is_going[:, :, None].to(scores.device)
