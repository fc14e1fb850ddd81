"""The base class of readers, and their input: question-passage pairs with match features.

The features come from spelling alone, so they apply to any language. A network would need far more
training questions to learn them.
"""

import unicodedata
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import nll_loss, normalize, pad

from nlpexp.data.sentences import Indices, factorize
from nlpexp.nn.layout import BatchShape, Layout
from nlpexp.nn.padding import Bucket, pad_inputs
from nlpexp.nn.utils import copy_to_device
from nlpexp.protocols import Loss
from nlpexp.tasks.labelled.embedding import FormTables, WordInputs, Words
from nlpexp.tasks.labelled.lexicon import Encoded, Lexicon
from nlpexp.tasks.labelled.model import WordModel
from nlpexp.tasks.reading.data import EncodedQuestions

PREFIX_LENGTHS = (None, 6, 4)  # a match is graded: the whole word, or a prefix
WINDOW_SIZES = (2, 5, 12)  # tokens on each side, over which matches are summed
PASSAGE_CLUES = 20
QUESTION_CLUES = 3


class Pairs(NamedTuple):
    """A reader's input. The `clues` are the match features of each token."""

    words: Words  # the passages, and then their questions
    passages: Layout
    questions: Layout
    matches: Tensor  # [pairs, passage time, question time], from 0 to 1
    passage_clues: Tensor  # [passage tokens, PASSAGE_CLUES]
    question_clues: Tensor  # [question tokens, QUESTION_CLUES]


class PairInputs(NamedTuple):
    """A batch of pairs, as arrays before the step and as tensors in it."""

    words: WordInputs
    passages: BatchShape
    questions: BatchShape
    sentence_numbers: Any  # [passage tokens], within the passage
    sentence_count: int  # of the passage that has the most


class MatchFeaturizer:
    """Builds `Pairs` from `examples`: `collate` on the host, then `featurize` on `device`."""

    def __init__(
        self, examples: EncodedQuestions, encoded: Encoded, lexicon: Lexicon, device: torch.device
    ) -> None:
        self.examples, self.encoded = examples, encoded
        forms = [unicodedata.normalize("NFC", form).casefold() for form in examples.words.forms]
        prefixes = np.stack([factorize(form[:n] for form in forms)[1] for n in PREFIX_LENGTHS], 1)
        counts = np.array(lexicon.words.counts)
        rarity = np.log(counts.sum() / (counts + 20)) / np.log(counts.sum() / 20 + 2)
        rarity = (rarity.clip(0.05) ** 2).astype(np.float32)[encoded.ids]
        self.prefixes, self.rarity = copy_to_device((prefixes, rarity), device)
        self.tables = FormTables.from_encoded(encoded, device)

    def collate(self, rows: Indices, bucket: Bucket | None = None) -> PairInputs:
        """Return the arrays of the questions at `rows`, padded to the sizes of `bucket`."""
        examples = self.examples
        in_passages, passage_offsets = examples.words.positions(examples.passage_indices[rows])
        in_questions, question_offsets = examples.words.positions(len(examples.passages) + rows)
        passages = BatchShape.from_offsets(passage_offsets, bucket, "passage_")
        questions = BatchShape.from_offsets(question_offsets, bucket, "question_")
        in_passages = pad_inputs(in_passages, passages.token_count)
        positions = np.concatenate([in_passages, pad_inputs(in_questions, questions.token_count)])
        both = BatchShape(
            np.concatenate([passages.offsets, passages.token_count + questions.offsets[1:]]),
            len(positions),
            max(passages.max_length, questions.max_length),
        )
        numbers = examples.sentence_numbers[in_passages]
        count = int(numbers.max()) + 1
        count = bucket.fit_size("sentences", count) if bucket else count
        indices = np.arange(len(rows))
        pairs = np.stack([len(passages.offsets) - 1 + indices, indices], 1)  # question first
        words = WordInputs.collate(self.encoded, positions, both, bucket, pairs)
        return PairInputs(words, passages, questions, numbers, count)

    def featurize(self, inputs: PairInputs) -> Pairs:
        """Compute the match features of `inputs`, which are on the device."""
        words = Words.gather(self.tables, inputs.words)
        passages, questions = Layout(inputs.passages), Layout(inputs.questions)

        def split_pairs(values: Tensor) -> tuple[Tensor, Tensor]:
            p, q = values.tensor_split([passages.token_count])
            return passages.pad(p).transpose(0, 1), questions.pad(q).transpose(0, 1)

        forms = inputs.words.forms[words.tokens]
        in_p, in_q = passages.is_token.T, questions.is_token.T
        p_prefixes, q_prefixes = split_pairs(self.prefixes[forms])
        p_rarity, q_rarity = split_pairs(self.rarity[forms])
        sentence, sentences = passages.pad(inputs.sentence_numbers).T, inputs.sentence_count
        is_pair = in_p[:, :, None] & in_q[:, None]
        same = torch.stack(
            [(p_prefixes[:, :, None, n] == q_prefixes[:, None, :, n]) & is_pair for n in range(3)]
        ).float()
        matches = same.mean(0).sqrt()  # [pairs, passage, question]
        p_vectors, q_vectors = split_pairs(normalize(words.vectors)[words.tokens])
        similarity = (p_vectors @ q_vectors.mT).float().clamp(min=0).square() * is_pair

        # A question word weighs more if it is rare, both in the corpus and in this passage.
        weight = q_rarity * in_q / matches.sum(1).clamp(min=1).sqrt()
        weight = (weight / weight.sum(1, keepdim=True))[:, None]
        weighted = (matches * weight).amax(2)
        bigrams = matches[:, 1:, 1:] * matches[:, :-1, :-1]  # bigram matches
        bigram = bigrams.amax(2) if bigrams.numel() else weighted[:, 1:] * 0
        by_sentence = [
            _max_by_sentence(m, sentence, sentences)
            for m in (matches, torch.maximum(matches, similarity))
        ]
        coverage, soft_coverage = (
            (each * weight).sum(2) for each in by_sentence
        )  # [pairs, sentences]
        best = coverage.amax(1, keepdim=True)
        sentence_features = [
            coverage,
            coverage - best,
            (coverage == best).float(),
            pad(coverage, (1, -1)),
            soft_coverage - soft_coverage.amax(1, keepdim=True),
        ]
        passage_features = [
            same[0].amax(2),
            matches.amax(2),
            matches.amax(2) * p_rarity,
            4 * weighted,
            (similarity * q_rarity[:, None]).amax(2),
            pad(bigram, (1, 0)),
            pad(bigram, (0, 1)),
            p_rarity,
            (sentence != pad(sentence, (1, -1), value=-1)).float(),
            *(2 * each.gather(1, sentence) for each in sentence_features),
            *(2 * _sum_window(weighted, side * size) for size in WINDOW_SIZES for side in (-1, 1)),
        ]
        question_features = [
            matches.amax(1),
            q_rarity,
            by_sentence[0][torch.arange(len(passages), device=passages.device), coverage.argmax(1)],
        ]
        return Pairs(
            words,
            passages,
            questions,
            matches,
            passages.unpad(torch.stack(passage_features, 2).transpose(0, 1)),
            questions.unpad(torch.stack(question_features, 2).transpose(0, 1)),
        )


def _max_by_sentence(matches: Tensor, sentence: Tensor, count: int) -> Tensor:
    """Return each question word's best match in each sentence, as [pairs, count, question time]."""
    best = matches.new_zeros(len(matches), count, matches.shape[2])
    return best.scatter_reduce(1, sentence[:, :, None].expand_as(matches), matches, "amax")


def _sum_window(values: Tensor, size: int) -> Tensor:
    """Sum `values` [pairs, time] over the next `size` tokens, or the previous ones if negative."""
    sums = pad(values, (abs(size), abs(size))).unfold(1, abs(size), 1).sum(2)
    return sums[:, : values.shape[1]] if size < 0 else sums[:, size + 1 :]


class ReaderModel(WordModel):
    """A subclass scores each token as the answer's start and end. This class adds the loss."""

    fine_tuning_epochs = 2

    def forward(self, pairs: Pairs) -> Tensor:
        """Return the start and end logits [passage tokens, 2]."""
        raise NotImplementedError

    def log_probabilities(self, pairs: Pairs) -> Tensor:
        """Return the log-softmax of `forward` over each passage, as [time, pairs, 2]."""
        scores = pairs.passages.pad(self(pairs))
        return scores.masked_fill(~pairs.passages.is_token[:, :, None], -torch.inf).log_softmax(0)

    def loss(self, pairs: Pairs, spans: Tensor) -> Loss:
        """Return the summed loss of `spans` [pairs, 2], each answer's first and last token."""
        log_probabilities = self.log_probabilities(pairs).permute(1, 0, 2)  # [pairs, time, 2]
        return Loss(nll_loss(log_probabilities, spans, reduction="sum"))
