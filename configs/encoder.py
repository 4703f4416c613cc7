"""The settings of the text encoder."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from shardfit.configs.section import Location, Section, Widths, base_of
from shardfit.core.locations import anchored

_PRETRAINED_KEYS = ("freeze", "window", "lr_scale")


class EncoderConfig(Section):
    """The encoder that text, tagging and dual tasks share."""

    pretrained: str | None = Field(
        None, description="An encoder from the Hugging Face hub, or its folder. Unset, the built-in encoder is used."
    )
    freeze: Literal["embeddings", "none", "all"] = Field(
        "embeddings", description="The part of a pretrained encoder that is not trained."
    )
    window: int | None = Field(
        None,
        ge=2,
        description="The most sub-words that a pretrained encoder sees at once; longer input is read in overlapping "
        "windows. Unset, it is 256. It never exceeds what the encoder allows.",
    )
    lr_scale: PositiveFloat | None = Field(
        None,
        description="A pretrained encoder's learning rate, as a share of the optimizer's. Unset, it is 0.2 for an "
        "encoder up to 384 wide, 0.1 up to 768, and else 0.02.",
    )
    rnn: Literal["lstm", "gru"] = Field("lstm", description="The cell of the built-in encoder.")
    hidden: Widths = Field((128,), description="The state size, per direction, of each bidirectional block.")
    layers: PositiveInt = Field(1, description="The layers that each direction of a block stacks.")
    highway: bool = Field(False, description="Append each block's input to its output.")
    word_size: PositiveInt = Field(128, description="The length of a word's learned vector.")
    character_size: PositiveInt = Field(32, description="The length of a character's learned vector.")
    character_state: NonNegativeInt = Field(
        32, description="The state size, per direction, of the LSTM that spells words. 0 turns it off."
    )
    pos_size: NonNegativeInt = Field(0, description="The length of the vector of a file's POS tag. 0 turns it off.")
    entity_size: NonNegativeInt = Field(0, description="The length of the vector of a file's NE tag. 0 turns it off.")
    position_size: NonNegativeInt = Field(
        0, description="The length of the vector of a token's position, up to 100. 0 turns it off."
    )
    distance_size: NonNegativeInt = Field(
        0, description="In dual tasks, the length of the vector of a token's distance to its head. 0 turns it off."
    )
    distance_window: PositiveInt = Field(10, description="Distances beyond this share a vector on each side.")
    predicate_flag: bool = Field(False, description="In dual tasks, flag each token that is its own head.")
    vectors: Location | None = Field(None, description="A GloVe text file of word vectors, which are kept frozen.")
    vector_words: PositiveInt = Field(
        100_000, description="How many of that file's first words are kept, beside those that training has."
    )
    ngram_size: NonNegativeInt = Field(
        128,
        description="The length of a text task's mean vector of words, word pairs and character 4-grams. "
        "0 turns it off.",
    )

    @field_validator("pretrained")
    @classmethod
    def _find_folder(cls, name: Any, info: ValidationInfo) -> Any:
        if name is not None and (name.startswith((".", "~")) or (base_of(info) / name).is_dir()):
            return anchored(name, base_of(info))
        return name

    @model_validator(mode="after")
    def _refuse_keys_of_another_encoder(self) -> Self:
        switches = {"character_size": "character_state", "distance_window": "distance_size", "vector_words": "vectors"}
        switches |= dict.fromkeys(_PRETRAINED_KEYS, "pretrained")
        for key in self.changed_keys():
            if key in switches and not getattr(self, switches[key]):
                raise ValueError(f"{key} does nothing without {switches[key]}. Remove it, or set {switches[key]}")
            if self.pretrained and key not in ("pretrained", *_PRETRAINED_KEYS):
                raise ValueError(f"{key} is for the built-in encoder, and does nothing with pretrained. Remove it")
        return self
