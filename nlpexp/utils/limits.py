"""Upper bounds on inputs and models. Larger values are rejected before memory is allocated."""

from collections.abc import Iterable

from nlpexp.errors import DataError

MAX_TOKEN_CHARACTERS = 100_000
MAX_LINE_CHARACTERS = 10_000_000  # also of a table's cell, and of a sentence in a column file
MAX_JSON_CHARACTERS = 500_000_000  # of one value, which is read whole
MAX_SENTENCE_WORDS = 100_000  # also of a classifier's text, and of a reader's passage
MAX_QUESTION_WORDS = 500
MAX_PARAMETERS = 2_000_000_000
MAX_WEIGHT_TENSORS = 1_000


def check_token_lengths(tokens: Iterable[str], source_name: object) -> None:
    """Raise a `DataError` that names `source_name` if one of `tokens` exceeds the limit."""
    if len(longest := max(tokens, key=len, default="")) > MAX_TOKEN_CHARACTERS:
        raise DataError(
            f"{source_name} holds a token of over {MAX_TOKEN_CHARACTERS:,} characters, which is "
            f"the limit. It starts with {longest[:30]!r}. Remove it, or use "
            "dataset.tokenizer=chars."
        )
