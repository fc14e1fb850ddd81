"""The training task of dependency parsers."""

import io
from typing import Any

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nlpexp.data.sentences import Indices
from nlpexp.data.treebank import Relations, Treebank
from nlpexp.nn.padding import Buckets
from nlpexp.protocols import MediaLogger, MonitoredMetric
from nlpexp.tasks.labelled.batches import IndexBatch
from nlpexp.tasks.labelled.embedding import WordInputs
from nlpexp.tasks.labelled.task import SAMPLE_COUNT, LabelledTask
from nlpexp.tasks.parsing.decoding import Arcs
from nlpexp.tasks.parsing.model import ParserModel
from nlpexp.tasks.parsing.predictor import Parser
from nlpexp.tasks.parsing.tree import LINE_COLOR, Tree, build_trees
from nlpexp.utils.formatting import escape_control_characters

SAMPLE_LENGTH = 10  # the sentences nearest to this length are logged


class Parsing(LabelledTask[ParserModel, Relations, Treebank]):
    """Trains a `ParserModel` on a treebank."""

    monitor = MonitoredMetric("las", higher_is_better=True)
    predictor_class = Parser
    commands = ("predict {run} FILE.conllu", "evaluate {run} FILE.conllu --out errors.html")

    predictor: Parser

    def prepare(self) -> tuple[Indices, Indices]:
        tags = {name: self.predictor.encode_input_tags(each) for name, each in self.splits.items()}
        for examples in self.splits.values():
            self.predictor.warn_of_unknown_tags(examples)
        self.tags = tags["train"]
        self.gold = Arcs(self.train.heads, self.predictor.labels.encode_labels(self.train.labels))
        self.conditions = {"tags": self.predictor.tag_source}
        return self.train.words.lengths, self.train.words.lengths

    def collate(self, batch: IndexBatch, buckets: Buckets | None) -> tuple[WordInputs, Any]:
        positions, offsets = self.train.words.positions(batch.rows)
        words = self.collate_words(positions, offsets, bucket := self.select_bucket(batch, buckets))
        tags, gold = self.tags[positions], Arcs(*(column[positions] for column in self.gold))
        return words, self.model.collate_targets(words.tokens, offsets, tags, gold, bucket)

    def select_sample_rows(self) -> Indices:
        lengths = self.splits["valid"].words.lengths
        return np.argsort(abs(lengths - SAMPLE_LENGTH), kind="stable")[:SAMPLE_COUNT]

    def format_predictions(self, examples: Treebank) -> list[str]:
        return ["\n\n".join(map(str, self._predict_trees(examples)))]

    def report(self, board: MediaLogger) -> None:
        self.model.eval()
        trees = self._predict_trees(self.splits["valid"].take(self.select_sample_rows()))
        board.log_text("sample", "\n\n".join(map(str, trees)))
        for number, tree in enumerate(trees, start=1):
            board.log_image(f"trees/{number}", _render_png(tree))

    def _predict_trees(self, examples: Treebank) -> list[Tree]:
        return build_trees(self.predictor.parse(examples, constrained=False))


def _render_png(tree: Tree) -> bytes:
    """TensorBoard shows no SVG. The font, from matplotlib, covers Latin, Greek and Cyrillic."""
    width, height, lines, texts = tree.build_diagram()
    font_path = f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSansMono.ttf"
    fonts = {size: ImageFont.truetype(font_path, size) for size in {text[3] for text in texts}}
    draw = ImageDraw.Draw(image := Image.new("RGB", (width, height), "#fff"))
    for line in lines:
        draw.line(line, LINE_COLOR, width=2)  # thinner lines vanish when TensorBoard downscales
    for x, y, text, size, color in texts:
        draw.text((x, y), escape_control_characters(text), color, fonts[size], anchor="ms")
    image.save(png := io.BytesIO(), "PNG", compress_level=1)
    return png.getvalue()
