"""A teacher's predictions, and their file format in the cache and in a run directory."""

import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from nlpexp.data.sentences import Sentences
from nlpexp.utils.files import encode_json

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Predictions:
    """Sentences with a teacher's output, in the teacher's own label set."""

    words: Sentences
    arrays: Arrays  # each has a row for every token, or for every example
    metadata: dict[str, Any]  # JSON data that interprets `arrays`, such as the teacher's labels

    def to_bytes(self) -> bytes:
        """Return the content of a safetensors file. Equal predictions give equal bytes."""
        header = encode_json([self.words.forms, self.metadata], indent=None)
        words: Arrays = {"words": self.words.ids.astype(np.int32), "edges": self.words.edges}
        arrays = self.arrays | words | {"header": np.frombuffer(header, np.uint8)}
        return bytes(safetensors.numpy.save(arrays))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Return the predictions in `content`, a result of `to_bytes`."""
        arrays = safetensors.numpy.load(content)
        forms, metadata = json.loads(arrays.pop("header").tobytes())
        words = Sentences(forms, arrays.pop("words").astype(np.int64), arrays.pop("edges"))
        return cls(words, arrays, metadata)

    def get_column(self, name: str, forms: list[str]) -> Sentences:
        """Return the array `name`, which has an index into `forms` for each token."""
        return Sentences(forms, self.arrays[name].astype(np.int64), self.words.edges)
