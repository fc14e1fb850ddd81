"""What a saved model and a checkpoint record of a pretrained encoder, besides its weights."""

from typing import Any

from nlpexp.settings import Count, Natural, Settings


class EncoderSpec(Settings):
    """Everything that builds an encoder and its tokenizer without the network."""

    name: str  # the hub id, or the directory's name
    commit: str | None  # on the hub
    config: dict[str, Any]  # of the `transformers` model
    tokenizer: str  # the JSON of the `tokenizers` tokenizer
    unknown_id: Natural  # stands for a word that has no subwords
    uses_type_ids: bool
    max_length: Count  # subwords in a window, with the special tokens
    is_frozen: bool = False  # then the two texts of a pair are encoded separately
    uses_bf16: bool = False  # in training, and so in prediction where the hardware has it
