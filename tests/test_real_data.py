"""Published figures. These tests skip unless NLPEXP_DATA holds the named sets."""

import pytest

import nlpexp
from nlpexp.data.corpus import prepare_corpus
from nlpexp.data.sources import Files
from nlpexp.experiment.composition import Composer, resolve_config
from nlpexp.experiment.schema import check_config


@pytest.mark.parametrize(
    ("name", "tokens", "words"),
    [
        ("ptb", [929_589, 73_760, 82_430], 10_000),
        ("wikitext2", [2_088_628, 217_646, 245_569], 33_278),
    ],
)
def test_benchmarks_keep_their_tokens_by_name_and_as_files(real_data, name, tokens, words):
    named = check_config(resolve_config(Composer().compose([f"dataset={name}"]))).dataset
    paths = {split: str(text.paths[0]) for split, text in named.texts(real_data).items()}
    for dataset in (named, Files(**paths)):
        corpus = prepare_corpus(dataset, real_data)
        assert [len(ids) for ids in corpus.splits.values()] == tokens
        assert len(corpus.vocabulary) == words


def test_the_ptb_test_set_is_scored_whole(real_data):
    settings = ["dataset=ptb", f"data_dir={real_data}", "model.dim=32", "trainer.max_steps=300"]
    test = nlpexp.train(*settings, quiet=True).metrics["test"]
    assert test["tokens"] == 82_430
    assert test["perplexity"] < 400  # word frequencies alone give 639


def test_kneser_ney_gives_kenlms_perplexity_on_ptb(real_data):
    run = nlpexp.train("model=ngram_lm", "dataset=ptb", f"data_dir={real_data}", quiet=True)
    assert run.metrics["test"]["perplexity"] == pytest.approx(141.19, abs=0.005)


def test_a_wide_irnn_keeps_its_state_finite(real_data):
    settings = ["experiment=irnn", "model.dim=192", "model.hidden=472", "schedule=constant"]
    data = ["dataset=ptb", f"data_dir={real_data}", "trainer.max_steps=80"]
    assert nlpexp.train(*settings, *data, quiet=True).metrics["valid"]["perplexity"] < 10_000
