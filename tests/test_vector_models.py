"""The contract of all word vector models, and the behaviour of each."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    SAVED_RUNS,
    assert_identical,
    generate_sentences,
    generate_topic_text,
    list_models,
    load_saved_weights,
)
from gensim.models import KeyedVectors
from scipy import sparse

import nlpexp
from nlpexp.errors import DivergenceError, Interrupted, SettingsError
from nlpexp.models.svd import apply_weighting

MODELS = [f"model={name}" for name in list_models("word_vectors")]
CBOW = "model=word2vec model.architecture=cbow"
THREE_SENTENCES = "I like deep learning.\nI like NLP.\nI enjoy flying.\n"


def measure_topic_accuracy(run):
    vectors = nlpexp.load(run)
    found = vectors.predict(vectors.words, k=7)
    return np.mean([near.word[0] == word[0] for word, neighbours in found for near in neighbours])


@pytest.mark.parametrize(
    "settings",
    [
        *MODELS,
        CBOW,
        f"{CBOW} threads=3",
        f"{CBOW} model.objective=softmax",
        "model=word2vec threads=2 trainer.batch_size=100000 model.export=mean",
        "model=word2vec model.objective=softmax trainer.max_epochs=2",
        "model=word2vec model.use_kernel=false trainer.max_epochs=2",
        "model=word2vec model.use_kernel=false optimizer=sgd trainer.max_epochs=2",
        "model=word2vec optimizer=sgd threads=2",
        f"{CBOW} optimizer=sgd",
        *(
            f"model=word2vec optimizer={name} trainer.max_epochs=2"
            for name in ("adam", "adagrad", "rmsprop")
        ),
        *(f"model=glove optimizer={name} trainer.max_epochs=20" for name in ("adamw", "sgd")),
        "model=glove model.use_kernel=false",
        *(
            f"model=svd model.dim=5 model.weighting={name}"
            for name in ("raw", "log", "capped", "pearson")
        ),
        "model=svd model.context=document model.dim=5",
    ],
)
def test_learns_the_topics(train_vectors, settings):
    assert measure_topic_accuracy(train_vectors(*settings.split())) > 0.95  # 0.18 by chance


@pytest.mark.parametrize(
    "settings",
    [
        "model=word2vec",
        f"{CBOW} threads=2",
        "model=word2vec optimizer=sgd",
        "model=word2vec optimizer=adam trainer.max_epochs=1",
        "model=glove threads=2",
        "model=glove optimizer=adam",
    ],
)
def test_resumes_mid_epoch_on_other_threads_to_the_same_weights(
    train_vectors, interrupt_at, settings
):
    overrides = ["trainer.max_epochs=2", *settings.split()]
    whole = train_vectors(*overrides)
    with interrupt_at(20), pytest.raises(Interrupted):
        train_vectors(*overrides, "hydra.run.dir=cut")
    assert nlpexp.load_vectors("cut/vectors.bin").words == nlpexp.load(whole).words
    assert_identical(
        load_saved_weights(nlpexp.train("resume=cut", "threads=3")), load_saved_weights(whole)
    )


@pytest.mark.parametrize("model", MODELS)
def test_saved_model_and_binary_file_have_the_same_vectors(train_vectors, topic_corpus, model):
    run = train_vectors(model, "trainer.max_epochs=1")
    repeated = train_vectors(model, "trainer.max_epochs=1")
    assert_identical(load_saved_weights(run), load_saved_weights(repeated))
    from_binary = KeyedVectors.load_word2vec_format(run.path / "vectors.bin", binary=True)
    shutil.move(run.path / "model", "elsewhere")
    from_model = nlpexp.load("elsewhere").keyed_vectors
    words = topic_corpus.read_text().split()
    assert (
        from_model.index_to_key
        == from_binary.index_to_key
        == sorted(set(words), key=lambda w: (-words.count(w), w))
    )
    assert (from_model.vectors == from_binary.vectors).all()
    assert list(run.metrics["data"]["splits"]) == ["train"]


def test_glove_gives_the_same_weights_on_any_threads_and_from_disk(train_vectors):
    one, many = (
        train_vectors("model=glove"),
        train_vectors("model=glove", "threads=3", "model.memory_gb=0"),
    )
    assert_identical(load_saved_weights(one), load_saved_weights(many))


@pytest.mark.parametrize(
    "settings", ["model=word2vec", CBOW, f"{CBOW} optimizer=sgd", "model=word2vec optimizer=adam"]
)
def test_word2vec_gives_the_same_weights_on_any_threads(train_vectors, settings):
    """The built-in sample is large enough for steps of many passages."""
    common = ["dataset=wikipedia_sample", "model.dim=24", "trainer.max_steps=12", *settings.split()]
    one, many = (nlpexp.train(*common, f"threads={count}", quiet=True) for count in (1, 8))
    assert_identical(load_saved_weights(one), load_saved_weights(many))


@pytest.mark.parametrize("optimizer", ["row_adagrad", "sgd"])
@pytest.mark.parametrize("architecture", ["skipgram", "cbow"])
def test_word2vec_is_stable_with_many_copies_of_each_word_per_update(
    train_vectors, architecture, optimizer
):
    Path("long.txt").write_text(generate_topic_text(1000) * 100)
    settings = [f"model.architecture={architecture}", f"optimizer={optimizer}", "model.subsample=0"]
    run = train_vectors(
        "model=word2vec", "dataset.train=long.txt", *settings, "trainer.max_epochs=2"
    )
    assert measure_topic_accuracy(run) > 0.95 and np.abs(nlpexp.load(run).table).max() < 10


@pytest.mark.parametrize(
    ("settings", "default_side"),
    [("model=word2vec", "centre"), (CBOW, "context"), ("model=glove", "mean")],
)
def test_either_side_or_the_mean_is_exported(train_vectors, settings, default_side):
    overrides = [*settings.split(), "trainer.max_steps=5"]
    tables = {
        side: nlpexp.load(train_vectors(*overrides, f"model.export={side}")).table
        for side in ("centre", "context", "mean")
    }
    assert not np.allclose(tables["centre"], tables["context"])
    np.testing.assert_allclose(tables["mean"], (tables["centre"] + tables["context"]) / 2)
    assert (nlpexp.load(train_vectors(*overrides)).table == tables[default_side]).all()


@pytest.mark.parametrize(
    "settings", ["model.window=100", "model.use_kernel=false model.negatives=15 model.subsample=0"]
)
def test_large_window_and_many_negatives_stay_stable(train_vectors, settings):
    Path("line.txt").write_text(generate_topic_text(400).replace("\n", " the the "))
    run = train_vectors(
        "model=word2vec", "dataset.train=line.txt", "trainer.max_epochs=2", *settings.split()
    )
    assert np.abs(nlpexp.load(run).table).max() < 5


def test_adamw_decay_can_be_computed_from_the_data(train_vectors):
    settings = ["optimizer=adamw", "optimizer.weight_decay=null", "trainer.max_steps=2"]
    run = train_vectors("model=word2vec", *settings)
    assert "weight_decay: 0.4\n" in (run.path / "config.yaml").read_text()


def test_diverged_run_saves_no_vectors(train_vectors):
    with pytest.raises(DivergenceError):
        train_vectors("model=word2vec", "optimizer.lr=1000", "hydra.run.dir=run")
    assert not Path("run/vectors.bin").exists()


@pytest.mark.parametrize("model", ["model=word2vec", "model=glove"])
def test_init_from_keeps_old_words_and_adds_new_ones(train_vectors, model):
    parent = train_vectors(model)
    Path("more.txt").write_text(generate_topic_text(300).replace("a0", "a8").replace("b", "c"))
    child = train_vectors(f"init_from={parent.path}", "dataset.train=more.txt")
    old, new = nlpexp.load(parent), nlpexp.load(child)
    assert new.words == [*old.words, "a8"]
    assert (new["b3"] == old["b3"]).all()
    assert new.neighbours("a8")[0].word[0] == "a"
    with pytest.raises(SettingsError, match=r"embeddings\.source"):
        train_vectors(f"init_from={parent.path}", "model=lstm_lm")


@pytest.mark.parametrize("model", MODELS)
def test_three_sentences_train_and_plot(cli, model):
    Path("three.txt").write_text(THREE_SENTENCES)
    status, out, _ = cli(
        "train", model, "dataset=files", "dataset.train=three.txt", "hydra.run.dir=run"
    )
    assert status == 0
    assert "No analogy score: the vocabulary covers only 0 of its 19,544 items" in out
    assert "analogy" not in json.loads(Path("run/metrics.json").read_text())["valid"]
    assert cli("vectors", "plot", "run").status == 0
    assert Path("vectors.svg").read_text().count("<circle") == 8


def test_counts_and_ratios_of_three_sentences(cli):
    Path("three.txt").write_text(THREE_SENTENCES)
    out = cli("vectors", "counts", "three.txt", "I", "like", "enjoy", ".", "--window=1").out
    rows = ["I like enjoy .", "I 0 2 1 0", "like 2 0 0 0", "enjoy 1 0 0 0", ". 0 0 0 0"]
    assert [" ".join(line.split()) for line in out.splitlines()] == rows
    out = cli(
        "vectors", "ratios", "three.txt", "like", "enjoy", "I", "deep", "flying", ".", "--window=1"
    ).out
    assert [line.split()[-1] for line in out.splitlines()] == ["ratio", "1", "inf", "0", "-"]


@pytest.mark.parametrize("dim", [3, 40, 64])  # there are 40 words
def test_svd_matches_numpy(train_vectors, topic_corpus, dim):
    settings = [
        "model.weighting=raw",
        "model.ramp=flat",
        "model.singular_power=1",
        f"model.dim={dim}",
    ]
    vectors = nlpexp.load(train_vectors("model=svd", *settings))
    counts = np.array(
        nlpexp.Cooccurrences(nlpexp.read_corpus(topic_corpus), 4).among(vectors.words)
    )
    u, s, _ = np.linalg.svd(counts)
    assert vectors.dim == dim  # which a model that starts from them relies on
    expected = (u * s)[:, :dim]
    products = vectors.table @ vectors.table.T
    np.testing.assert_allclose(products, expected @ expected.T, atol=2e-3 * products.max())


def test_weightings_match_their_definitions():
    counts = np.array([[0, 300, 4], [9, 2, 50], [1, 0, 7]], np.float32)
    rows, columns = np.repeat(np.indices((3, 3)).reshape(2, 9), counts.ravel().astype(int), 1)
    correlations = [
        [np.corrcoef(rows == i, columns == j)[0, 1] for j in range(3)] for i in range(3)
    ]
    lifts = [
        [(columns[rows == i] == j).mean() / (columns == j).mean() for j in range(3)]
        for i in range(3)
    ]
    expected = {
        "raw": counts,
        "log": np.log(1 + counts),
        "capped": np.where(counts == 300, 100, counts),
        "ppmi": np.log(np.maximum(lifts, 1)),
        "pearson": np.sqrt(np.maximum(correlations, 0)),
    }
    for name, matrix in expected.items():
        np.testing.assert_allclose(
            apply_weighting(sparse.csr_array(counts), name).toarray(), matrix, rtol=1e-5
        )


def test_stop_words_are_removed_before_counting(train_vectors):
    Path("with.txt").write_text(
        generate_topic_text().replace(" a1", " The a1").replace(" b1", " of b1")
    )
    Path("stop.txt").write_text("the\nOf\n")
    plain = nlpexp.load(train_vectors("model=svd", "model.dim=40"))
    for stop_words in ("english", "stop.txt", "[the,of]"):
        run = train_vectors(
            "model=svd", "model.dim=40", "dataset.train=with.txt", f"model.stop_words={stop_words}"
        )
        stopped = nlpexp.load(run)
        assert stopped.words == plain.words
        np.testing.assert_allclose(
            stopped.table @ stopped.table.T, plain.table @ plain.table.T, atol=1e-3
        )


def test_custom_word_pairs_rank_a_sweep(cli, topic_corpus):
    pairs = [f"{a}1\t{b}2\t{9 if a == b else 1}\n" for a in "abcde" for b in "abcde"]
    Path("mine.tsv").write_text("".join(pairs))
    data = [
        "dataset=files",
        f"dataset.train={topic_corpus}",
        "evaluation.files=mine.tsv",
        "threads=1",
    ]
    sweep = ["model=word2vec,svd", "optimizer=sgd", "optimizer.lr=1e-9,0.05", "model.dim=10"]
    status, out, _ = cli("train", "-m", *data, *sweep, "trainer.max_epochs=3")
    ranked = out.partition("\nrank ")[2].partition("\n\n")[0].splitlines()
    assert (status, len(ranked)) == (0, 4)
    assert "valid mine" in ranked[0] and " 1e-09 " in ranked[-1]


def test_dimension_sweep_experiment(cli, topic_corpus):
    data = [
        "dataset=files",
        f"dataset.train={topic_corpus}",
        "trainer.max_steps=2",
        "hydra.sweep.dir=s",
    ]
    assert cli("train", "-m", "experiment=vector_dimensions", *data).status == 0
    assert sorted(nlpexp.load(run).dim for run in Path("s").glob("*/")) == [
        10,
        25,
        50,
        100,
        200,
        300,
    ]


def test_vectors_without_a_score_get_no_rank(vector_run, cli):
    assert "analogy" not in vector_run.metrics["valid"]
    assert nlpexp.compare(vector_run.path)["tables"][0]["rows"][0]["rank"] is None
    row = cli("compare", vector_run.path, "--format", "markdown").out.splitlines()[2]
    assert row.split("|")[1].strip() == "" and "no score" in row


@pytest.mark.parametrize("model", ["word2vec", "glove"])
def test_format_1_run_repeats_with_the_same_steps_and_epochs(cli, model):
    shutil.unpack_archive(SAVED_RUNS / "format_1.zip")
    assert cli("repeat", f"runs/{model}", "hydra.run.dir=again").status == 0
    saved, repeated = (
        json.loads(Path(run, "metrics.json").read_text()) for run in (f"runs/{model}", "again")
    )
    for key in ("steps", "epochs", "tokens"):
        assert repeated[key] == saved[key]
    if model == "glove":  # word2vec's updates have changed since
        torch.testing.assert_close(
            load_saved_weights("again"), load_saved_weights("runs/glove"), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("architecture", ["skipgram", "cbow"])
def test_word2vec_trains_on_a_tiny_vocabulary(architecture):
    Path("tiny.txt").write_text(generate_sentences(80))
    overrides = ["dataset=files", "dataset.train=tiny.txt", f"model.architecture={architecture}"]
    losses = nlpexp.train("model=word2vec", *overrides, quiet=True).history["train/loss"]
    assert losses[max(losses)] < losses[min(losses)]
