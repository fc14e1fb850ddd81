import gzip
import unicodedata
from collections import Counter
from itertools import pairwise

import pytest

from nlpexp.data.formats.conll import read_conll
from nlpexp.data.tokenizers import Segmenter, find_sentence_edges, normalize_word

PENN = "n't n't 's 's mr. corp. said said said said. well-known x-ray - ."


def make_segmenter(training=""):
    return Segmenter("words", Counter(map(normalize_word, training.split())))


@pytest.mark.parametrize(
    ("training", "text", "expected"),
    [
        ("", "John's l'eau, Baden-Baden", "John 's l' eau , Baden - Baden"),
        (
            "",
            "see https://a.org/x?y=1, @me or a.b@c.de.",
            "see https://a.org/x?y=1 , @me or a.b@c.de .",
        ),
        ("", "São\xa0Paulo\xa0!", "São Paulo !"),
        ("", "他在北京。", "他 在 北 京 。"),
        (PENN, "Mr. O'Neil isn’t John's, he said.", "Mr. O'Neil is n’t John 's , he said ."),
        (PENN, "John F. Kennedy, Paris-based", "John F. Kennedy , Paris-based"),
        ("- - e-mail", "e-mail Paris-based", "e-mail Paris - based"),
        ("Ankara'da ve", "İzmir'de", "İzmir'de"),
        ("北京 北京大学 大学", "他在北京大学。", "他 在 北京大学 。"),
    ],
)
def test_tokens_follow_the_training_data(training, text, expected):
    assert make_segmenter(training).words(text) == expected.split()


@pytest.mark.parametrize("name", ["words", "whitespace", "chars", "chinese"])
def test_offsets_refer_to_the_original_text(name):
    text = unicodedata.normalize("NFD", " İé 👩‍👩‍👧\r\n\tcafé's\u3000北京,\xa0x ")
    words, starts, ends = Segmenter(name, {}).tokens(text)
    assert words == [text[start:end] for start, end in zip(starts, ends, strict=True)]
    assert "".join("".join(words).split()) == "".join(text.split())


@pytest.mark.parametrize(
    "sentences",
    [
        [
            "Dr. J. Smith left at 5.30 p.m. on foot. ",
            '"Why?" ',
            "Ask Li. ",
            "Nobody knows... ",
            "(Really.)",
        ],
        ["他来了。", "“好！”", "她说"],
        ["A title\n\n", "and a line that\nwraps"],
        [],
    ],
)
def test_sentence_boundaries(sentences):
    tokens = make_segmenter().tokens(text := "".join(sentences))
    spans = [
        (tokens.starts[i], tokens.ends[j - 1])
        for i, j in pairwise(find_sentence_edges(text, tokens))
    ]
    assert [text[start:end] for start, end in spans] == [each.strip() for each in sentences]


def test_treebank_tokens_are_recovered(real_data):
    train, dev = (real_data / f"ud_ewt/en_ewt-ud-{split}.conllu.gz" for split in ("train", "dev"))
    known = Counter(
        normalize_word(w) for s in read_conll(train, "utf-8") for w in s.words().tokens()
    )
    with gzip.open(dev, "rt", encoding="utf-8") as file:
        texts = [line.removeprefix("# text = ") for line in file if line.startswith("# text = ")]
    expected = [Counter(words) for sheet in read_conll(dev, "utf-8") for words in sheet.words()]

    def compute_recall(known):
        found = map(Counter, map(Segmenter("words", known).words, texts))
        match_count = sum((a & b).total() for a, b in zip(found, expected, strict=True))
        return match_count / sum(map(Counter.total, expected))

    assert compute_recall(known) > 0.975 > compute_recall({})
