"""The settings of the text encoder."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from shardfit.configs.section import Location, Section, Widths, base_of
from shardfit.core.locations import anchored

_PRETRAINED_KEYS = ("freeze", "window", "lr_scale")
# For a key, the key that must be set for it to have an effect.
_SWITCHES = {
    "character_size": "character_state",
    "distance_window": "distance_size",
    "vector_words": "vectors",
    **dict.fromkeys(_PRETRAINED_KEYS, "pretrained"),
}


class EncoderConfig(Section):
    """The encoder that text, tagging and dual tasks share."""

    pretrained: str | None = Field(
        None, description="A Hugging Face encoder's name or folder. Unset, the built-in one."
    )
    freeze: Literal["embeddings", "none", "all"] = Field(
        "embeddings", description="The pretrained part that is not trained: embeddings, none or all."
    )
    window: int | None = Field(
        None,
        ge=2,
        description="The sub-words that a pretrained encoder sees at once; longer input takes overlapping windows. "
        "Unset, 256, or its limit if lower.",
    )
    lr_scale: PositiveFloat | None = Field(
        None,
        description="A pretrained encoder's share of the learning rate. Unset, 0.2 up to width 384, 0.1 up to 768, "
        "else 0.02.",
    )
    rnn: Literal["lstm", "gru"] = Field("lstm", description="The built-in encoder's cell: lstm or gru.")
    hidden: Widths = Field((128,), description="Each bidirectional block's state size, per direction.")
    layers: PositiveInt = Field(1, description="Layers per block.")
    highway: bool = Field(False, description="Append each block's input to its output.")
    word_size: PositiveInt = Field(128, description="The word embedding's size.")
    character_size: PositiveInt = Field(32, description="The character embedding's size.")
    character_state: NonNegativeInt = Field(32, description="The character LSTM's state size; 0 for none.")
    pos_size: NonNegativeInt = Field(0, description="The embedding size of a file's POS tags; 0 for none.")
    entity_size: NonNegativeInt = Field(0, description="The same for its NE tags.")
    position_size: NonNegativeInt = Field(0, description="The same for positions, up to 100.")
    distance_size: NonNegativeInt = Field(0, description="The same for the distance to the head, in dual tasks.")
    distance_window: PositiveInt = Field(10, description="Longer distances share an embedding.")
    predicate_flag: bool = Field(False, description="In dual tasks, flag tokens that head themselves.")
    vectors: Location | None = Field(None, description="A GloVe file of frozen word vectors.")
    vector_words: PositiveInt = Field(
        100_000, description="How many of its first words to keep, besides those in training."
    )
    ngram_size: NonNegativeInt = Field(128, description="The embedding size of a text's n-grams; 0 for none.")

    @field_validator("pretrained")
    @classmethod
    def _find_folder(cls, name: Any, info: ValidationInfo) -> Any:
        """Make the name absolute if it is a folder, and leave a name on the hub as it is."""
        if name is not None and (name.startswith((".", "~")) or (base_of(info) / name).is_dir()):
            return anchored(name, base_of(info))
        return name

    @model_validator(mode="after")
    def _refuse_keys_of_another_encoder(self) -> Self:
        """Refuse a key whose feature is off, and keys of the built-in encoder beside a pretrained one."""
        for key in self.changed_keys():
            switch = _SWITCHES.get(key)
            if switch and not getattr(self, switch):
                raise ValueError(f"{key} does nothing without {switch}. Remove it, or set {switch}")
            if self.pretrained and key not in ("pretrained", *_PRETRAINED_KEYS):
                raise ValueError(f"{key} is for the built-in encoder, and does nothing with pretrained. Remove it")
        return self
