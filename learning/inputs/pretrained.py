"""Encoders from `transformers`. Only preparation and a run's first weights need the hub.

The tokenizer and the architecture are kept in the task's schema, so workers and saved models work offline.
"""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from shardfit.configs.encoder import EncoderConfig
from shardfit.core.errors import InputError, listed
from shardfit.core.extras import import_extra
from shardfit.core.records import Record
from shardfit.learning.batching.examples import Examples, starts_of
from shardfit.learning.inputs.recurrent import mean_per_row
from shardfit.learning.inputs.text_features import sentence_structure
from shardfit.learning.runtime.devices import moved

_DEFAULT_WINDOW = 256
_NO_POSITION_LIMIT = 1 << 20
# RoBERTa and its kin keep two positions for padding.
_RESERVED_POSITIONS = 2


def _transformers() -> Any:
    """Import the optional package transformers, or say how to install it."""
    return import_extra("transformers", extra="pretrained", needed_by="model.encoder.pretrained")


@contextmanager
def _quietly(transformers: Any) -> Iterator[None]:
    """Silence the log and progress bars of transformers. `fetch_weights` checks what its warnings would report."""
    log = transformers.logging
    library = logging.getLogger("transformers")
    with ExitStack() as undo:
        undo.callback(library.setLevel, library.level)
        library.setLevel(logging.ERROR)
        if log.is_progress_bar_enabled():
            undo.callback(log.enable_progress_bar)
            log.disable_progress_bar()
        yield


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    """Yield the transformers module, and turn a failure to load the encoder `name` into an `InputError`."""
    transformers = _transformers()
    try:
        yield transformers
    # Older releases meet a missing vocabulary with a TypeError.
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise InputError(
            f"model.encoder.pretrained is {name!r}, which cannot be loaded: {str(error).splitlines()[0].rstrip('.')}. "
            "Give the name of an encoder on the Hugging Face hub, or a folder, with safetensors weights."
        ) from error


def revision_of(name: str) -> str:
    """Identify the encoder's content, by its commit on the hub or a hash of its folder."""
    with _loading(name) as transformers:
        folder = Path(transformers.utils.cached_file(name, "config.json")).parent
    if not Path(name).is_dir():
        return folder.name
    sha256 = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.iterdir())):
        with path.open("rb") as file:
            sha256.update(hashlib.file_digest(file, "sha256").digest())
    return sha256.hexdigest()


class SubwordFeatures(Record):
    """A pretrained encoder's tokenizer and architecture."""

    kind: Literal["subwords"] = "subwords"
    architecture: dict[str, Any]
    tokenizer: str
    # The special pieces round each window, and the piece that stands for a text with none.
    opening: tuple[int, ...]
    closing: tuple[int, ...]
    filler: int
    most_pieces: int

    @classmethod
    def of(cls, name: str) -> "SubwordFeatures":
        """Load the tokenizer and the architecture of the encoder `name`."""
        with _loading(name) as transformers:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            wrapped = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            if config.is_encoder_decoder or not hasattr(wrapped, "backend_tokenizer"):
                raise ValueError("it is not a plain encoder with a fast tokenizer")
            # For a folder without a tokenizer's files, transformers makes one that knows no word.
            if len(wrapped) <= len(wrapped.all_special_ids) + 1:
                raise ValueError("its tokenizer has no vocabulary")
            pieces = wrapped.vocab_size
            if pieces > getattr(config, "vocab_size", pieces):
                raise ValueError(f"its tokenizer has {pieces:,} pieces, but its model {config.vocab_size:,}")
        tokenizer = wrapped.backend_tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        sample = tokenizer.encode("a")
        first = sample.special_tokens_mask.index(0)
        count = sample.special_tokens_mask.count(0)
        # XLNet has no limit, which it gives as -1.
        limit = getattr(config, "max_position_embeddings", -1)
        if limit <= 0:
            limit = _NO_POSITION_LIMIT
        positions = min(wrapped.model_max_length, limit - _RESERVED_POSITIONS)
        return cls(
            architecture=json.loads(config.to_json_string(use_diff=False)) | {"_name_or_path": ""},
            tokenizer=tokenizer.to_str(),
            opening=sample.ids[:first],
            closing=sample.ids[first + count :],
            filler=wrapped.unk_token_id or 0,
            most_pieces=positions - (len(sample.ids) - count),
        )

    @cached_property
    def _tokenizer(self) -> Any:
        """The tokenizer, rebuilt from its stored JSON."""
        tokenizers = import_extra("tokenizers", extra="pretrained", needed_by="model.encoder.pretrained")
        return tokenizers.Tokenizer.from_str(self.tokenizer)

    def encode(self, table: pa.Table) -> Examples:
        """Tokenize texts or sentences into subword pieces. For sentences, also find each token's first piece."""
        is_text = "text" in table.column_names
        if is_text:
            texts = table["text"].to_pylist()
        else:
            sentences = table["tokens"].to_pylist()
            texts = [" ".join(tokens) for tokens in sentences]
        encodings = [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]
        pieces = [encoding.ids or [self.filler] for encoding in encodings]
        examples = {
            "pieces.ids": torch.tensor([piece for row in pieces for piece in row], dtype=torch.int32),
            "pieces.lengths": torch.tensor(list(map(len, pieces)), dtype=torch.int64),
        }
        if is_text:
            return examples
        firsts: list[int] = []
        for tokens, encoding in zip(sentences, encodings, strict=True):
            firsts += _first_pieces(tokens, encoding)
        return examples | sentence_structure(table) | {"tokens.pieces": torch.tensor(firsts, dtype=torch.int64)}

    def count_unknown(self, examples: Examples) -> dict[str, int]:
        """Count nothing, since subword pieces can spell any word."""
        return {}


def _first_pieces(tokens: list[str], encoding: Any) -> Iterator[int]:
    """Yield each token's first piece. A token that the tokenizer drops whole borrows the piece before it."""
    piece = 0
    # The tokens were joined by single spaces.
    starts = accumulate((len(token) + 1 for token in tokens), initial=0)
    for token, start in zip(tokens, starts, strict=False):
        found = (encoding.char_to_token(position) for position in range(start, start + len(token)))
        piece = next((each for each in found if each is not None), piece)
        yield piece


def windows_over(length: int, window: int) -> Iterator[tuple[range, range]]:
    """Cut a text of `length` pieces into windows that overlap by half, and yield two ranges for each.

    The first is what the encoder sees. The second is the part whose states are kept, where it has the most context.
    """
    firsts = [*range(0, length - window, max(window // 2, 1)), max(length - window, 0)]
    cuts = [0, *((first + window + later) // 2 for first, later in pairwise(firsts)), length]
    for number, first in enumerate(firsts):
        yield range(first, min(first + window, length)), range(cuts[number], cuts[number + 1])


class PretrainedEncoder(nn.Module):
    """A transformer that gives each token the state of its first piece."""

    def __init__(self, features: SubwordFeatures, config: EncoderConfig) -> None:
        """Build the transformer from its stored architecture, without its weights, and freeze what `config` says."""
        super().__init__()
        transformers = _transformers()
        architecture = transformers.AutoConfig.for_model(**features.architecture)
        self.transformer = transformers.AutoModel.from_config(architecture, trust_remote_code=False).float()
        self.transformer.requires_grad_(config.freeze != "all")
        self.transformer.get_input_embeddings().requires_grad_(config.freeze == "none")
        self.width: int = architecture.hidden_size
        self._features = features
        self._padding = getattr(architecture, "pad_token_id", None) or 0
        self.window = min(config.window or _DEFAULT_WINDOW, features.most_pieces)

    def fetch_weights(self, name: str) -> None:
        """Load the checkpoint's weights, and refuse one that lacks any but those of the unused pooler."""
        with _loading(name) as transformers, _quietly(transformers):
            source, report = transformers.AutoModel.from_pretrained(
                name,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        # Most releases list each key with its shapes.
        misshapen = (each if isinstance(each, str) else each[0] for each in report["mismatched_keys"])
        drawn = sorted(key for key in {*report["missing_keys"], *misshapen} if "pooler" not in key.split("."))
        if drawn:
            raise InputError(
                f"model.encoder.pretrained is {name!r}, whose weights do not fit its config.json. These are missing or "
                f"of another shape, and would start at random: {listed(drawn, 3)}. Save the encoder again with "
                "save_pretrained, or name another."
            )
        self.transformer.load_state_dict(source.state_dict())

    def forward(self, task: str, examples: Examples) -> Tensor:
        """Return a state for each token, which is that of its first subword piece."""
        states = self._piece_states(examples)
        firsts = starts_of(examples["pieces.lengths"]).repeat_interleave(examples["tokens.lengths"])
        return states.index_select(0, moved(firsts + examples["tokens.pieces"], states.device))

    def summary(self, task: str, examples: Examples) -> Tensor:
        """Return the mean state of each row's pieces."""
        return mean_per_row(self._piece_states(examples), examples["pieces.lengths"])

    def windows(self, examples: Examples) -> tuple[list[Tensor], list[tuple[int, int]]]:
        """Return the ids of each window, and for each piece the window and position that its state is read from."""
        opening = self._features.opening
        closing = self._features.closing
        inputs: list[Tensor] = []
        kept: list[tuple[int, int]] = []
        for row in examples["pieces.ids"].split(examples["pieces.lengths"].tolist()):
            pieces = row.tolist()
            for seen, used in windows_over(len(pieces), self.window):
                kept += [(len(inputs), len(opening) + piece - seen.start) for piece in used]
                inputs.append(torch.tensor([*opening, *pieces[seen.start : seen.stop], *closing]))
        return inputs, kept

    def _piece_states(self, examples: Examples) -> Tensor:
        """Run the transformer over all windows, and return one state for each piece."""
        inputs, kept = self.windows(examples)
        ids = nn.utils.rnn.pad_sequence(inputs, batch_first=True, padding_value=self._padding)
        mask = torch.arange(ids.shape[1]) < torch.tensor(list(map(len, inputs)))[:, None]
        device = self.transformer.device
        states: Tensor = self.transformer(
            input_ids=moved(ids, device), attention_mask=moved(mask.long(), device)
        ).last_hidden_state
        places = torch.tensor([window * ids.shape[1] + position for window, position in kept])
        return states.flatten(0, 1).index_select(0, moved(places, device))
