"""An attentive reader (Chen et al. 2016, 2017)."""

from typing import Any

import torch
from torch import Tensor

from nlpexp.nn import Bidirectional, CellName, Dense
from nlpexp.settings import Count, Natural
from nlpexp.tasks.labelled.model import Labels, Lexicon
from nlpexp.tasks.reading.model import PASSAGE_CLUES, QUESTION_CLUES, Pairs, ReaderModel

CONTEXT_DIM = 32  # of each projection of the question that is added to the passage's input


class LstmReader(ReaderModel):
    """h_q = BiLSTM([x_q; features]),  q = Σ softmax(w · h_q) h_q
    h_p = BiLSTM([x_p; features; aligned h_q; A q]),  start = h_p · W₁ q,  end = h_p · W₂ q

    With no layers, the logits are linear in [x_p; features], since a Transformer reads the pair.
    """

    epochs = 4
    max_threads = 8
    fewest_steps = 200
    tokens_at_a_time = 8192
    unused_with = (("layers", 0, ("cell", "hidden")),)

    def __init__(
        self,
        lexicon: Lexicon,
        labels: Labels,
        *,
        cell: CellName = "lstm",
        hidden: Count = 64,
        layers: Natural = 2,
        **shared: Any,
    ) -> None:
        super().__init__(lexicon, **shared)
        size, p = self.embedding.size, self.dropout.p
        if not layers:
            self.output = Dense(size + PASSAGE_CLUES, 2)
            return
        self.question = Bidirectional(cell, size + QUESTION_CLUES, hidden, 1, p)
        self.importance = Dense(2 * hidden, 1, bias=False)
        self.asks = Dense(2 * hidden, CONTEXT_DIM)
        self.role = Dense(2 * hidden, CONTEXT_DIM)
        self.passage = Bidirectional(
            cell, size + PASSAGE_CLUES + 2 * CONTEXT_DIM, hidden, layers, p
        )
        self.pointers = Dense(2 * hidden, 2 * 2 * hidden)

    def forward(self, pairs: Pairs) -> Tensor:
        passages, questions = pairs.passages, pairs.questions
        x_p, x_q = self.embed(pairs.words).tensor_split([len(pairs.passage_clues)])
        if hasattr(self, "output"):
            return self.output(torch.cat([x_p, pairs.passage_clues.to(x_p)], 1))

        h_q = self.question(torch.cat([x_q, pairs.question_clues.to(x_q)], 1), questions)
        importance = questions.pad(self.importance(h_q))  # [time, pairs, 1]
        weights = importance.masked_fill(~questions.is_token[:, :, None], -torch.inf).softmax(0)
        q = (weights * questions.pad(h_q)).sum(0)  # [pairs, 2 hidden]

        # Align each passage word with the states of the question words that it matches.
        alignment = pairs.matches / pairs.matches.sum(2, keepdim=True).clamp(min=1)
        with torch.autocast(x_p.device.type, enabled=False):
            aligned = alignment.to(q) @ questions.pad(self.role(h_q)).transpose(0, 1)
        context = passages.unpad(aligned.transpose(0, 1)), passages.spread(self.asks(q))
        h_p = self.passage(torch.cat([x_p, pairs.passage_clues.to(x_p), *context], 1), passages)

        pointers = passages.spread(self.pointers(q)).unflatten(1, (2, -1))  # [tokens, 2, 2 hidden]
        return (pointers * self.dropout(h_p)[:, None]).sum(2)  # [passage tokens, 2]
