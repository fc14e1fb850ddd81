"""Soft alignment between the two texts of each pair, which are sentences 2i and 2i + 1."""

import torch
from torch import Tensor, nn

from nlpexp.errors import DataError
from nlpexp.nn import Dense, Layout
from nlpexp.tasks.labelled.embedding import Words
from nlpexp.tasks.labelled.lexicon import PREFIX_LENGTHS, Lexicon

MATCH_KINDS = 3  # the same characters, the same vocabulary entry, the same prefix
PREFIX_FEATURE = 1 + len(PREFIX_LENGTHS)  # the column of the longest prefix in `Words.spellings`
HASH_BASE = 1_000_003
MAX_WORD_PAIRS = 1 << 27  # in a batch, with padding; training takes about 30 bytes for each


class Alignment(nn.Module):
    """Compares each token's state h with a, its attention over the other text (Chen et al. 2017).

    a = Σ softmax(h · h' / √size + w · matches) h';  output = relu(W [h; a; |h - a|; h a])
    """

    def __init__(self, lexicon: Lexicon, size: int, output_size: int) -> None:
        super().__init__()
        self.unknown_word, self.unknown_prefix = lexicon.words.unk, lexicon.spellings.unk
        self.match_scores = nn.Parameter(torch.ones(MATCH_KINDS))
        self.compare = Dense(4 * size, output_size)

    def find_matches(self, words: Words) -> Tensor:
        """Return [texts, time, time in the other text, MATCH_KINDS]: 1 where two words match.

        Only spelling decides, so it applies to any language, and to words unseen in training.
        """
        if len(words.layout) * words.layout.max_length**2 > MAX_WORD_PAIRS:
            raise DataError(
                f"A pair has a text of about {words.layout.max_length:,} words, too many to align. "
                "Shorten it, or train with a higher trainer.micro_batches or with model.layers=0."
            )
        hashes = words.characters[:, 0]
        for column in words.characters.unbind(1)[1:]:
            hashes = column.add(hashes, alpha=HASH_BASE)
        # A negative key stands for an unknown entry, which matches only the same characters.
        fallback, prefixes = -1 - hashes.abs(), words.spellings[:, PREFIX_FEATURE]
        ids = words.ids.where(words.ids != self.unknown_word, fallback)
        prefixes = prefixes.where(prefixes != self.unknown_prefix, fallback)
        keys = torch.stack([hashes, ids, prefixes], 1).index_select(0, words.tokens)
        keys = words.layout.pad_by_repeating(keys).transpose(0, 1)
        return (keys[:, :, None] == swap_pairs(keys)[:, None]).to(self.match_scores.dtype)

    def forward(self, h: Tensor, matches: Tensor, layout: Layout) -> Tensor:
        """Map `h` [tokens, size] and the result of `find_matches` to [tokens, output_size]."""
        own = layout.pad_by_repeating(h).transpose(0, 1)  # [texts, time, size]
        other, is_token = swap_pairs(own), swap_pairs(layout.is_token.T)
        with torch.autocast(h.device.type, enabled=False):  # bf16 compiles a kernel for each shape
            scores = own @ other.mT / h.shape[1] ** 0.5 + matches @ self.match_scores
            aligned = scores.masked_fill(~is_token[:, None], -torch.inf).softmax(2) @ other
        a = layout.unpad(aligned.transpose(0, 1))
        return self.compare(torch.cat([h, a, (h - a).abs(), h * a], 1)).relu()


def summarize_matches(matches: Tensor, layout: Layout) -> Tensor:
    """Return [tokens, MATCH_KINDS]: whether each token has a match in the other text."""
    return layout.unpad(matches.amax(2).transpose(0, 1))


def swap_pairs(x: Tensor) -> Tensor:
    """Return `x` [texts, ...] with the two rows of each pair exchanged."""
    return x.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
