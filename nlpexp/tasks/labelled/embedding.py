"""A batch of words, and the embedders that map it to vectors."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from nlpexp.data.sentences import Indices
from nlpexp.data.vocabulary import Vocabulary
from nlpexp.errors import SettingsError
from nlpexp.nn.layers import Dense, SparseEmbedding
from nlpexp.nn.layout import BatchShape, Layout
from nlpexp.nn.padding import Bucket, pad_inputs
from nlpexp.nn.utils import copy_to_device
from nlpexp.settings import check_arguments, locate
from nlpexp.tasks.labelled.lexicon import Encoded, Lexicon, TextBatch


class FormTables(NamedTuple):
    """The features of every form of a text. Training keeps them on the device."""

    ids: Tensor
    spellings: Tensor
    characters: Tensor
    vectors: Tensor

    @classmethod
    def from_encoded(
        cls, encoded: Encoded, device: torch.device, forms: Indices | slice = slice(None)
    ) -> Self:
        """Return the features of `forms` in `encoded`, as tensors on `device`."""
        indices = encoded.ids, encoded.spellings, encoded.characters
        tables = *(table[forms].astype(np.int64) for table in indices), encoded.vectors[forms]
        return cls(*copy_to_device(tables, device))


class WordInputs(NamedTuple):
    """A batch's sentences, as arrays before the step and as tensors in it."""

    forms: Any  # [forms]: the distinct ones, as rows of the `FormTables`
    tokens: Any  # [tokens]: each one's index in `forms`
    shape: BatchShape
    features: Any = ()  # from `Embedder.collate`

    @classmethod
    def collate(
        cls,
        encoded: Encoded,
        positions: Indices,
        shape: BatchShape,
        bucket: Bucket | None = None,
        pairs: Indices | None = None,
    ) -> Self:
        """Return the arrays of the tokens at `positions` in `encoded`, padded to `shape`.

        `pairs` [examples, 2] has the rows of `shape` that an embedder may read together.
        """
        ids = encoded.sentences.ids[positions]
        if encoded.collate_text:  # each token has its own vector, and so its own form
            rows = np.arange(np.searchsorted(shape.offsets, len(positions)))  # without fillers
            examples = rows[:, None] if pairs is None else pairs
            positions = pad_inputs(positions, shape.token_count)
            batch = TextBatch(encoded.sentences, positions, shape.offsets, examples, bucket)
            ids = pad_inputs(ids, shape.token_count).astype(np.int64)
            return cls(ids, np.arange(len(ids)), shape, encoded.collate_text(batch))
        is_used = np.zeros(len(encoded.ids), bool)
        is_used[ids] = True
        forms, tokens = np.flatnonzero(is_used), np.empty(len(is_used), np.int64)
        tokens[forms] = np.arange(len(forms))
        if bucket:
            forms = pad_inputs(forms, bucket.fit_size("forms", len(forms)))
        return cls(forms, pad_inputs(tokens[ids], shape.token_count), shape)


class Words(NamedTuple):
    """A model's input: a batch's forms (distinct words), and the sentences that they make up."""

    ids: Tensor  # [forms]
    spellings: Tensor  # [forms, features]
    characters: Tensor  # [forms, characters]
    vectors: Tensor  # [forms, size of the pretrained vectors, or 0]
    tokens: Tensor  # [tokens], each one's form
    layout: Layout
    features: Any = ()  # the result of `Embedder.collate`, as tensors

    @classmethod
    def gather(cls, tables: FormTables, inputs: WordInputs) -> Self:
        """Return a training batch, from `tables` and `inputs` on the device."""
        ids, spellings, characters, vectors = (t.index_select(0, inputs.forms) for t in tables)
        layout = Layout(inputs.shape)
        return cls(ids, spellings, characters, vectors, inputs.tokens, layout, inputs.features)

    @classmethod
    def from_rows(cls, encoded: Encoded, rows: Indices, device: torch.device) -> Self:
        """Return the sentences at `rows` of `encoded`, on `device`."""
        return cls.from_positions(encoded, *encoded.sentences.positions(rows), device)

    @classmethod
    def from_positions(
        cls,
        encoded: Encoded,
        positions: Indices,
        edges: Indices,
        device: torch.device,
        pairs: Indices | None = None,
    ) -> Self:
        """Return the tokens at `positions`, split at `edges`. Only their forms go to `device`."""
        shape = BatchShape.from_offsets(edges)
        forms, *rest = WordInputs.collate(encoded, positions, shape, pairs=pairs)
        tokens, shape, features = copy_to_device(tuple(rest), device)
        tables = FormTables.from_encoded(encoded, device, forms)
        return cls(*tables, tokens, Layout(shape), features)


PRETRAINED_STD = 0.3
CHARACTER_DIM = 24
FILTER_WIDTH = 3  # in characters


class Embedder(nn.Module):
    """Maps a batch of words to vectors. It is constructed as `Embedder(lexicon, **settings)`."""

    size: int  # of each vector
    is_contextual = True  # False: `collate` is skipped, and equal words share one row of `Words`

    def __init__(self, lexicon: Lexicon) -> None:
        super().__init__()

    def collate(self, sentences: list[list[str]]) -> Any:
        """Return NumPy arrays, in nested tuples, that `forward` receives as `words.features`."""
        return ()

    def collate_batch(self, batch: TextBatch) -> Any:
        """Like `collate`, for an embedder that needs a batch's pairs or its padding bucket."""
        return self.collate(batch.list_sentences())

    def forward(self, words: Words) -> Tensor:
        """Return [len(words.ids), size]: if contextual, a row for each token of `sentences`."""
        raise NotImplementedError


def create_embedder(lexicon: Lexicon, settings: dict[str, Any]) -> Embedder:
    """Return the embedder that `settings`, the value of `model.embedder`, describe."""
    arguments = dict(settings)
    embedder_class = locate(arguments.pop("_target_"))
    if not (isinstance(embedder_class, type) and issubclass(embedder_class, Embedder)):
        raise SettingsError("model.embedder._target_ must name a subclass of nlpexp.Embedder.")
    return embedder_class(lexicon, **check_arguments(embedder_class, arguments, "model.embedder"))


class WordDropoutEmbedding(SparseEmbedding):
    """An embedding table with word dropout (Kiperwasser and Goldberg 2016).

    In training, an entry becomes `<unk>` with probability `dropout`, and otherwise with probability
    `rare / (rare + count)`.
    """

    keep_probabilities: Tensor

    def __init__(self, vocabulary: Vocabulary, dim: int, dropout: float, rare: float) -> None:
        super().__init__(len(vocabulary), dim)
        self.unknown = vocabulary.unk
        counts = torch.tensor(vocabulary.counts).clamp(min=1)
        self.register_buffer(
            "keep_probabilities", (1 - dropout) * counts / (rare + counts), persistent=False
        )

    def forward(self, input: Tensor) -> Tensor:
        """Return the sum of each form's rows, [forms, dim], for `input` [forms, entries]."""
        if self.training:
            is_kept = torch.rand(input.shape, device=input.device) < self.keep_probabilities[input]
            input = input.where(is_kept, self.unknown)
        return embedding_bag(input, self.weight, mode="sum", sparse=input.is_cpu)


class WordEmbedding(Embedder):
    """The built-in embedder. Pretrained vectors stay fixed, and fine-tuning learns an offset for
    each, so that words unseen in training stay in the same space.
    """

    is_contextual = False

    def __init__(
        self,
        lexicon: Lexicon,
        dim: int,
        spelling_dim: int,
        character_dim: int,
        dropout: float,
        rare: float,
    ) -> None:
        super().__init__(lexicon)
        self.size = dim + spelling_dim + character_dim
        self.words = WordDropoutEmbedding(lexicon.words, dim, dropout, rare)
        nn.init.normal_(self.words.weight, std=0 if lexicon.vectors else 0.1)
        self.spellings = self.letters = self.filters = None
        if spelling_dim:
            self.spellings = WordDropoutEmbedding(lexicon.spellings, spelling_dim, dropout, rare)
        if character_dim:
            self.letters = nn.Embedding(len(lexicon.characters), CHARACTER_DIM)
            nn.init.normal_(self.letters.weight, std=0.5)
            self.letters.weight.data[lexicon.characters.unk] = 0  # it never occurs in training
            self.filters = Dense(FILTER_WIDTH * CHARACTER_DIM, character_dim)

    def embed_word_ids(self, words: Words) -> Tensor:
        """Return the learnt plus pretrained vector of each form, [forms, dim]."""
        learnt, size = self.words(words.ids[:, None]), words.vectors.shape[1]
        return learnt.add(words.vectors, alpha=PRETRAINED_STD * size**0.5) if size else learnt

    def forward(self, words: Words) -> Tensor:
        """Return a vector for each distinct word, [forms, size]."""
        parts = [self.embed_word_ids(words)]
        if self.spellings:
            parts.append(self.spellings(words.spellings))
        if self.letters and self.filters:
            windows = words.characters.unfold(
                1, FILTER_WIDTH, 1
            )  # [forms, positions, FILTER_WIDTH]
            responses = self.filters(self.letters(windows).view(-1, self.filters.in_features))
            parts.append(responses.unflatten(0, windows.shape[:2]).max(1).values.tanh())
        return torch.cat(parts, 1)
