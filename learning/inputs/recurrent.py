"""The built-in text encoder: word and character features into a bidirectional RNN, and a bag of n-grams."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardfit.configs.encoder import EncoderConfig
from shardfit.learning.batching.examples import Examples, pad_rows, positions_within, starts_of
from shardfit.learning.inputs.text_features import NO_CHARACTER, WordFeatures
from shardfit.learning.inputs.vocabulary import UNKNOWN, SharedEmbedding
from shardfit.learning.runtime.devices import moved

_CELLS = {"lstm": nn.LSTM, "gru": nn.GRU}
_LAST_POSITION = 100
_EMBEDDING_DEVIATION = 0.3
_NGRAM_DEVIATION = 0.1
# How often training hides a word that was seen only once, so that the unknown word is learnt too.
_RARE_WORD_DROPOUT = 0.5


class BidirectionalRnn(nn.Module):
    """A forward and a backward stack, joined at the top.

    Each row is reversed within its own length, so padding always comes last and reaches no output.
    Packed sequences would do the same, but miss the CPU's fast kernels.
    """

    def __init__(self, cell: str, inputs: int, state: int, layers: int = 1) -> None:
        super().__init__()
        self.ahead = _CELLS[cell](inputs, state, layers)
        self.back = _CELLS[cell](inputs, state, layers)

    def forward(self, entries: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the forward and the backward state of each entry. The rows' entries lie end to end."""

        def run(stack: nn.Module, *, reverse: bool) -> Tensor:
            """Pad the rows, run one direction's stack over them, and return the states end to end again."""
            padded, places = pad_rows(entries, lengths, reverse=reverse)
            # Mixed precision would fail on a processor without bf16, and let rounding build up along the sentence.
            with torch.autocast(padded.device.type, enabled=False):
                states: Tensor = stack(padded.float())[0]
            return states.flatten(0, 1).index_select(0, places)

        return run(self.ahead, reverse=False), run(self.back, reverse=True)


class CharacterEncoder(nn.Module):
    """A word's vector from its characters: the last states of an LSTM in each direction."""

    def __init__(self, vocabularies: Mapping[str, tuple[str, ...]], config: EncoderConfig) -> None:
        super().__init__()
        self.characters = SharedEmbedding(vocabularies, config.character_size)
        self.rnn = BidirectionalRnn("lstm", config.character_size, config.character_state)

    def forward(self, task: str, spellings: Tensor) -> Tensor:
        """Return a vector for each token from its padded character ids. Each distinct spelling is run only once."""
        distinct, of_token = spellings.unique(dim=0, return_inverse=True)
        present = distinct != NO_CHARACTER
        device = self.characters.weight.device
        lengths = present.sum(dim=1)
        ahead, back = self.rnn(self.characters(task, distinct[present].long()), lengths)
        firsts = starts_of(lengths)[of_token]
        lasts = firsts + lengths[of_token] - 1
        return torch.cat(
            [ahead.index_select(0, moved(lasts, device)), back.index_select(0, moved(firsts, device))], dim=1
        )


class PositionFeatures(nn.Module):
    """Embeddings of a token's position in its sentence, and of its distance from its head.

    Where the rows have no heads, the inputs that depend on one are zero.
    """

    def __init__(self, config: EncoderConfig) -> None:
        """Build the enabled embeddings of a token's position, and of its signed distance from its head word.

        Distances beyond `distance_window` share one row on each side. The flag is one more input, set on the head
        itself.
        """
        super().__init__()
        self._reach = config.distance_window + 1
        self._has_flag = config.predicate_flag
        self.positions = nn.Embedding(_LAST_POSITION + 1, config.position_size) if config.position_size else None
        self.distances = nn.Embedding(2 * self._reach + 1, config.distance_size) if config.distance_size else None
        self.width = config.position_size + config.distance_size + int(self._has_flag)

    def forward(self, positions: Tensor, heads: Tensor | None, device: torch.device) -> list[Tensor]:
        """Return the enabled inputs of each token: whether it is the head, its position, and its distance from that.

        `heads` has the position of each token's head word, such as the predicate of its sentence.
        """
        has_heads = heads is not None
        distances = moved(positions - (positions if heads is None else heads), device)
        parts = []
        if self._has_flag:
            is_head = (distances == 0).float()[:, None]
            parts.append(is_head if has_heads else torch.zeros_like(is_head))
        if self.positions is not None:
            parts.append(self.positions(moved(positions.clamp(max=_LAST_POSITION), device)))
        if self.distances is not None:
            rows = distances.clamp(-self._reach, self._reach) + self._reach
            zeros = torch.zeros(rows.shape[0], self.distances.embedding_dim, device=device)
            parts.append(self.distances(rows) if has_heads else zeros)
        return parts


class RecurrentEncoder(nn.Module):
    """A stack of bidirectional RNNs over word, character and position features, with a state for each token."""

    def __init__(self, tasks: Mapping[str, WordFeatures], config: EncoderConfig, dropout: float) -> None:
        """Build the embeddings and the RNNs. Pretrained word vectors start as frozen zeros, to be loaded later."""
        super().__init__()
        self._repeated_words = {task: features.repeated_words for task, features in tasks.items()}
        self.highway = config.highway
        sizes = {"words": config.word_size, "pos": config.pos_size, "entities": config.entity_size}
        sizes["vectors"] = max(features.vector_size for features in tasks.values())
        self.tables = nn.ModuleDict(
            {
                name: SharedEmbedding(_vocabularies(tasks, name), size, _EMBEDDING_DEVIATION)
                for name, size in sizes.items()
                if size
            }
        )
        if sizes["vectors"]:
            self.word_vectors.weight.requires_grad_(False).zero_()
        self.spelling = CharacterEncoder(_vocabularies(tasks, "characters"), config) if config.character_state else None
        self.placement = PositionFeatures(config)
        self.dropout = nn.Dropout(dropout)
        self.width = sum(sizes.values()) + 2 * config.character_state + self.placement.width
        self.blocks = nn.ModuleList()
        for state in config.hidden:
            self.blocks.append(BidirectionalRnn(config.rnn, self.width, state, config.layers))
            passed_through = self.width if config.highway else 0
            self.width = 2 * state + passed_through

    @property
    def word_vectors(self) -> SharedEmbedding:
        """The frozen table of pretrained word vectors."""
        table = self.tables["vectors"]
        assert isinstance(table, SharedEmbedding)
        return table

    def forward(self, task: str, examples: Examples) -> Tensor:
        """Return a state for each token, from its embeddings run through the RNNs.

        Training hides some words that were seen only once, so that the unknown word is learnt too.
        """
        words = examples["tokens.words"]
        if self.training:
            is_rare = words > self._repeated_words[task]
            is_dropped = torch.rand(len(words)) < _RARE_WORD_DROPOUT
            words = words.masked_fill(is_rare & is_dropped, UNKNOWN)
        ids = examples | {"tokens.words": words}
        unknown = torch.full_like(words, UNKNOWN)
        parts = [table(task, ids.get(f"tokens.{name}", unknown)) for name, table in self.tables.items()]
        if self.spelling is not None:
            parts.append(self.spelling(task, examples["tokens.characters"]))
        parts += self.placement(positions_within(examples["tokens.lengths"]), ids.get("tokens.heads"), parts[0].device)
        states: Tensor = torch.cat(parts, dim=1)
        for block in self.blocks:
            both_ways = block(self.dropout(states), examples["tokens.lengths"])
            states = torch.cat([*both_ways, states] if self.highway else both_ways, dim=1)
        return states

    def summary(self, task: str, examples: Examples) -> Tensor:
        """Return the mean state of each row's tokens."""
        return mean_per_row(self(task, examples), examples["tokens.lengths"])


class NgramBag(nn.Module):
    """The mean vector of a text's known n-grams."""

    def __init__(self, tasks: Mapping[str, WordFeatures], size: int, dropout: float) -> None:
        super().__init__()
        self.ngrams = SharedEmbedding(_vocabularies(tasks, "ngrams"), size, _NGRAM_DEVIATION)
        self.width = size
        self._dropout = dropout

    def forward(self, task: str, examples: Examples) -> Tensor:
        """Average the vectors of each text's known n-grams. Training hides some at random, as dropout."""
        ids = examples["ngrams.ids"]
        device = self.ngrams.weight.device
        if self.training:
            ids = ids.masked_fill(torch.rand(len(ids)) < self._dropout, UNKNOWN)
        firsts = moved(starts_of(examples["ngrams.lengths"]), device)
        rows = self.ngrams.rows(task, ids)
        return functional.embedding_bag(rows, self.ngrams.weight, firsts, mode="mean", padding_idx=UNKNOWN)


def mean_per_row(entries: Tensor, lengths: Tensor) -> Tensor:
    """Average each row's entries, which lie end to end."""
    padded, _ = pad_rows(entries, lengths)
    return padded.sum(dim=0) / moved(lengths[:, None], entries.device)


def _vocabularies(tasks: Mapping[str, WordFeatures], name: str) -> dict[str, tuple[str, ...]]:
    """Map each task to its vocabulary of this name, such as words or characters, which may be empty."""
    return {task: features.vocabularies.get(name, ()) for task, features in tasks.items()}
