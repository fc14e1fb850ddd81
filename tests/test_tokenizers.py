import random
import textwrap
import unicodedata

import numpy as np
import pytest

from nlpexp.data.tokenizers import Tokenizer, choose_tokenizer, unwrap_lines


@pytest.mark.parametrize(
    ("name", "text", "tokens"),
    [
        ("words", 'He said, "Don\'t!"', 'He|said|,|"|Don\'t|!|"'),
        (
            "words",
            "The U.S. paid $1,000.50 (well-known)...",
            "The|U.S.|paid|$|1,000.50|(|well-known|)|...",
        ),
        ("words", "an <unk>, here\n", "an|<unk>|,|here|<eos>"),
        ("words", "नमस्ते दुनिया। Привет, мир", "नमस्ते|दुनिया|।|Привет|,|мир"),
        ("words", "用GPU训练", "用|GPU|训|练"),
        ("words", "ok 👩‍🔬", "ok|👩‍🔬"),
        ("whitespace", " n't  <unk>\tmr. N \n\n", "n't|<unk>|mr.|N|<eos>|<eos>"),
        ("whitespace", "10\u00a0km a\u2028b", "10|km|a|b"),
        ("words", "New\u00a0York\u202f! a\u3000b", "New|York|!|a|b"),
        ("whitespace", "a\r\nb\rc\n", "a|<eos>|b|<eos>|c|<eos>"),
        ("chars", "a <unk>你\n", "a| |<unk>|你|<eos>"),
        ("chinese", "我们喜欢<unk>自然语言。\n", "我们|喜欢|<unk>|自然语言|。|<eos>"),
    ],
)
def test_split(name, text, tokens):
    assert Tokenizer(name).split(text) == tokens.split("|")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("words", 'She said, "come here" (twice). It cost $5!\nNo.'),
        ("words", "今天，天气很好。"),
        ("chars", "今天 天气\n很好 ok"),
        ("chinese", "我们喜欢 New York。\n你呢？"),
        ("whitespace", "mr. x , N\ny"),
    ],
)
def test_join_restores_the_text(name, text):
    tokenizer = Tokenizer(name)
    assert tokenizer.join(tokenizer.split(text)) == text


@pytest.mark.parametrize("name", ["words", "whitespace", "chars"])
def test_composed_and_decomposed_accents_are_one_token(name):
    tokenizer = Tokenizer(name, lowercase=True)
    assert tokenizer.split(unicodedata.normalize("NFD", "CAFÉ")) == tokenizer.split("café")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("It was late, and cold. We went home.\n", "words"),
        ("mr. <unk> is chairman of <unk> n.v. the dutch group \n", "whitespace"),
        ("It was late , and cold . We went home .\n", "whitespace"),
        ("今天天气很好，我们去公园散步。\n", "chars"),
        ("今天 天气 很 好 ， 我们 去 公园 。\n", "whitespace"),
    ],
)
def test_automatic_tokenizer_choice(text, name):
    assert choose_tokenizer(text * 5) == name


@pytest.mark.parametrize("ascii_spaces_only", [False, True])
@pytest.mark.parametrize("length", [0, 1, 2, 3, 50, 20_000])
def test_bulk_encoding_gives_the_same_tokens(length, ascii_spaces_only):
    pieces = [*"aAb  \t\v\f\n\r\xa0\u2028\u2000\u0301Σ\x1c中\ud800", "e\u0301", "é", "<unk>"]
    text = "".join(random.Random(length).choices(pieces, k=length))
    tokenizer = Tokenizer("whitespace", lowercase=True, ascii_spaces_only=ascii_spaces_only)
    tokens = tokenizer.encode(text, lambda words: np.array(words, object), in_bulk=True)
    assert tokens.tolist() == tokenizer.split(text)


def test_unwrapping_ends_a_paragraph_where_the_next_word_would_have_fitted():
    paragraphs = [
        "We saw cats with long tails in the old garden behind the house by the lake.",
        "A farmer who owns the field walked to it. Nobody had followed him there today.",
    ] * 3
    lines = [line for text in paragraphs for line in textwrap.wrap(text, 41)]
    assert [text for group in unwrap_lines([lines]) for text in group] == paragraphs
