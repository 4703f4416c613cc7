"""What was learnt about a task's text, and how that turns texts and sentences into tensors.

The rows come as a table with either the string column `text`, or the list columns `tokens`, `pos`,
`entities` and `heads`.
"""

import re
import unicodedata
from collections.abc import Sequence, Set
from functools import cached_property
from itertools import pairwise
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from shardfit.configs.encoder import EncoderConfig
from shardfit.core.records import Record
from shardfit.learning.batching.examples import Examples
from shardfit.learning.inputs.levels import LevelCounts
from shardfit.learning.inputs.vocabulary import UNKNOWN, Vocabulary

# A longer word is spelt by its first and last characters.
SPELLING_LENGTH = 16
NO_CHARACTER = -1
# Thai, Lao, Myanmar, Khmer, kana and Chinese characters. They have no spaces between words, so each is a token.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
UNSPACED += "\U00020000-\U0003ffff"
WORD = re.compile(rf"[^\W{UNSPACED}]+|\S")
_SPACED_WORD = re.compile(r"\w+|[^\w\s]")
CHARACTERS_PER_NGRAM = 4

_MOST_ENTRIES = {"words": 100_000, "characters": 2_000, "ngrams": 200_000, "pos": 1_000, "entities": 1_000}


def ragged(column: pa.ChunkedArray | pa.Array) -> tuple[pa.Array, Tensor]:
    """Return the members of a list column end to end, and how many each row has."""
    lists = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return lists.flatten(), torch.from_numpy(np.array(pc.list_value_length(lists), dtype=np.int64))


def sentence_structure(table: pa.Table) -> Examples:
    """Encode the lengths of the sentences, and each token's head where the rows give one."""
    examples = {"tokens.lengths": ragged(table["tokens"])[1]}
    if "heads" in table.column_names:
        examples["tokens.heads"] = torch.tensor(ragged(table["heads"])[0].to_numpy())
    return examples


def _with_tokens(table: pa.Table, word: re.Pattern[str]) -> pa.Table:
    """Add the column `tokens` by splitting `text` into words, unless the table has it."""
    if "tokens" in table.column_names:
        return table
    tokens = [word.findall(text) or [""] for text in table["text"].to_pylist()]
    return table.append_column("tokens", pa.array(tokens, pa.list_(pa.string())))


def _ngrams(table: pa.Table) -> pa.Array:
    """List each row's words, word pairs, and runs of characters within words."""

    def of_words(words: list[str]) -> list[str]:
        """List one text's words, each marked as <word>, then their pairs, and then their runs of characters."""
        marked = [f"<{word.lower()}>" for word in words]
        ngrams = [*marked, *map("".join, pairwise(marked))]
        for word in marked:
            if len(word) > CHARACTERS_PER_NGRAM:
                starts = range(len(word) - CHARACTERS_PER_NGRAM + 1)
                ngrams += [word[start : start + CHARACTERS_PER_NGRAM] for start in starts]
        return ngrams

    return pa.array(map(of_words, table["tokens"].to_pylist()), pa.list_(pa.string()))


def ngrams_of(texts: pa.ChunkedArray) -> pa.Array:
    """Split each text into words, and list its n-grams."""
    return _ngrams(_with_tokens(pa.table({"text": texts}), WORD))


def _spellings(words: Sequence[str]) -> pa.Array:
    """List each word's characters, without the middle of a long word."""
    half = SPELLING_LENGTH // 2
    clipped = (word if len(word) <= SPELLING_LENGTH else word[:half] + word[-half:] for word in words)
    return pa.array([list(word or " ") for word in clipped], pa.list_(pa.string()))


class WordFeatures(Record):
    """The vocabularies of the built-in encoder, by name. Words are in lower case, and characters are not."""

    kind: Literal["words"] = "words"
    vocabularies: dict[str, tuple[str, ...]]
    # Words are in order of frequency, and those past this count were seen only once.
    repeated_words: int
    vector_size: int
    # Whether its training split scripts that have no spaces, and joined accents to their letters.
    unicode_aware: bool = False

    @property
    def word(self) -> re.Pattern[str]:
        """The pattern that splits a text into words, as it was split in training.

        A model that is `unicode_aware` splits scripts without spaces, such as Chinese, into single characters.
        """
        return WORD if self.unicode_aware else _SPACED_WORD

    @cached_property
    def has_composed_words(self) -> bool:
        """Whether the vocabulary has its accents joined to their letters, so that new text must have too."""
        return self.unicode_aware or unicodedata.is_normalized("NFC", "\n".join(self.vocabularies["words"]))

    @cached_property
    def _lookups(self) -> dict[str, Vocabulary]:
        return {name: Vocabulary(entries) for name, entries in self.vocabularies.items()}

    def _ids(self, values: pa.Array, vocabulary: str) -> Tensor:
        """Look up each value's id in the vocabulary of this name."""
        return torch.from_numpy(self._lookups[vocabulary].ids(values))

    def encode(self, table: pa.Table) -> Examples:
        """Look up the rows' tokens in each of the vocabularies."""
        table = _with_tokens(table, self.word)
        lookups = self._lookups
        examples = sentence_structure(table)
        tokens = ragged(table["tokens"])[0]
        examples["tokens.words"] = self._ids(pc.utf8_lower(tokens), "words")
        if "characters" in lookups:
            examples["tokens.characters"] = self._spell(tokens)
        if "vectors" in lookups:
            exact = self._ids(tokens, "vectors")
            lowered = self._ids(pc.utf8_lower(tokens), "vectors")
            examples["tokens.vectors"] = torch.where(exact == UNKNOWN, lowered, exact)
        for name in lookups.keys() & {"pos", "entities"}:
            examples[f"tokens.{name}"] = self._ids(ragged(table[name])[0], name)
        if "ngrams" in lookups:
            ngrams, lengths = ragged(_ngrams(table))
            examples["ngrams.lengths"] = lengths
            examples["ngrams.ids"] = self._ids(ngrams, "ngrams")
        return examples

    def count_unknown(self, examples: Examples) -> dict[str, int]:
        """Count nothing, since new words are the rule in text."""
        return {}

    def _spell(self, tokens: pa.Array) -> Tensor:
        """Encode each token as `SPELLING_LENGTH` character ids, padded with `NO_CHARACTER`."""
        distinct = pc.dictionary_encode(tokens)
        characters, lengths = ragged(_spellings(distinct.dictionary.to_pylist()))
        spelt = torch.full((len(lengths), SPELLING_LENGTH), NO_CHARACTER, dtype=torch.int16)
        spelt[torch.arange(SPELLING_LENGTH) < lengths[:, None]] = self._ids(characters, "characters").short()
        return spelt[torch.tensor(distinct.indices.to_numpy())]


class WordFitter:
    """Counts what the encoder's settings ask for. The vocabularies of `inherited` are kept whole."""

    def __init__(self, config: EncoderConfig, inherited: WordFeatures | None) -> None:
        """Start a count for each vocabulary, and keep those of an `inherited` model, whose entries keep their ids."""
        self._config = config
        self._inherited = inherited.vocabularies if inherited else {}
        self._counts = {name: LevelCounts(most) for name, most in _MOST_ENTRIES.items()}

    def add(self, table: pa.Table) -> None:
        """Count a block's words, and the characters, n-grams and tags that the encoder's settings use."""
        config = self._config
        is_text = "text" in table.column_names
        table = _with_tokens(table, WORD)
        tokens = ragged(table["tokens"])[0]
        self._counts["words"].add(pc.utf8_lower(tokens))
        if config.character_state:
            self._counts["characters"].add(_spellings(pc.unique(tokens).to_pylist()).flatten())
        if is_text and config.ngram_size:
            self._counts["ngrams"].add(_ngrams(table).flatten())
        for name, size in {"pos": config.pos_size, "entities": config.entity_size}.items():
            if size and name in table.column_names:
                self._counts[name].add(ragged(table[name])[0])

    @property
    def words(self) -> Set[str]:
        """The distinct words that have been counted, in lower case."""
        return self._counts["words"].counts.keys()

    def features(self, vector_words: Sequence[str], vector_size: int) -> WordFeatures:
        """Build the vocabularies. `vector_words` are the words that have pretrained vectors.

        An earlier model's entries come first, and so keep their ids. `repeated_words` counts its words and those seen
        more than once, which come before the rare ones.
        """
        fresh = {
            name: counts.commonest()
            for name, counts in self._counts.items()
            if counts.counts.keys() - {""} or name == "words"
        }
        if vector_words:
            fresh["vectors"] = list(vector_words)
        words = self._counts["words"].counts
        known = set(self._inherited.get("words", ()))
        return WordFeatures(
            vocabularies={
                name: tuple(dict.fromkeys([*self._inherited.get(name, ()), *entries]))
                for name, entries in fresh.items()
            },
            repeated_words=len(known | {word for word in fresh["words"] if words[word] > 1}),
            vector_size=vector_size,
            unicode_aware=True,
        )
