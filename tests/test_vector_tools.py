import json
import random
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from conftest import generate_topic_text, load_saved_weights
from gensim.models import KeyedVectors
from gensim.test.utils import datapath

import nlpexp
from nlpexp.data.formats.vector_benchmarks import load_builtin_benchmarks
from nlpexp.errors import DataError, Interrupted, SettingsError
from nlpexp.tasks.word_vectors import metrics as scores
from nlpexp.tasks.word_vectors.predictor import WordVectors

ROYALS = {
    "king": [9, 1, 0],
    "man": [0, 1, 0],
    "King": [9, 0.4, 0.6],
    "woman": [0, 1, 0.3],
    "queen": [9, 0, 4],
    "apple": [-1, -1, 0],
}


def make_vectors(rows):
    return WordVectors(list(rows), np.array(list(rows.values()), np.float32))


def test_scores_match_gensim(monkeypatch):
    """On vectors with a noisy direction for each relation, and words in two spellings."""
    monkeypatch.setattr(scores, "ANALOGY_WORDS", 2000)
    tests, generator = load_builtin_benchmarks(), np.random.default_rng(0)
    rows = {
        word.lower(): generator.normal(size=24) for t in tests for item in t.items for word in item
    }
    offsets = {section: generator.normal(size=24) for section in tests[0].sections}
    for (a, b, *_), section in zip(tests[0].items, tests[0].sections, strict=True):
        rows[b.lower()] = rows[a.lower()] + offsets[section] + 0.5 * generator.normal(size=24)
    rows |= {word.upper(): row + generator.normal(size=24) for word, row in list(rows.items())[::7]}
    shuffled = random.Random(0).sample(list(rows), len(rows) - 100)
    vectors = make_vectors({word: rows[word] for word in shuffled})
    vectors.save("a.bin")
    reference = KeyedVectors.load_word2vec_format("a.bin", binary=True)

    analogy, *pairs = vectors.scores()
    total, sections = reference.evaluate_word_analogies(datapath("questions-words.txt"), 2000)
    assert 0.1 < total < 0.9
    assert analogy.value == pytest.approx(total, abs=1e-3)
    for actual, other in zip(analogy.sections, sections[:-1], strict=True):
        correct, covered = len(other["correct"]), len(other["correct"] + other["incorrect"])
        assert (actual.name, actual.covered) == (other["section"], covered)
        has_score = covered >= 0.2 * actual.total
        assert actual.value == (pytest.approx(correct / covered, abs=0.01) if has_score else None)
    assert sum(section.value is not None for section in analogy.sections) >= 10
    for actual, name in zip(pairs, ["wordsim353.tsv", "simlex999.txt"], strict=True):
        _, spearman, unknown_percent = reference.evaluate_word_pairs(datapath(name))
        assert actual.value == pytest.approx(spearman.statistic, abs=1e-4)
        assert actual.covered / actual.total == pytest.approx(1 - unknown_percent / 100)


def test_low_coverage_gives_no_score(cli):
    make_vectors(ROYALS).save("a.txt")
    assert "too little covered" in cli("vectors", "evaluate", "a.txt").out
    metrics = json.loads(cli("vectors", "evaluate", "a.txt", "--json").out)
    assert set(metrics) == {"analogy_coverage", "wordsim353_coverage", "simlex999_coverage"}
    Path("mine.txt").write_text("man woman king queen\nman woman king apple\nman woman boy girl\n")
    assert nlpexp.load_vectors("a.txt").evaluate("mine.txt") == {
        "mine": 0.5,
        "mine_coverage": 2 / 3,
    }


def test_analogy_excludes_its_query_words_in_any_case():
    assert [word for word, _ in make_vectors(ROYALS).analogy("man", "woman", "king")] == [
        "queen",
        "apple",
    ]


def test_neighbours_of_a_worked_example():
    vectors = make_vectors({"a": [1, 0], "b": [3, 4], "c": [-2, 0], "zero": [0, 0]})
    assert vectors.neighbours("A") == [("b", pytest.approx(0.6)), ("zero", 0), ("c", -1)]
    assert list(map(str, vectors.predict(["b", "nothing"], k=1))) == ["b\ta 0.600", "nothing"]


def test_unknown_word_error_suggests_similar_words(cli):
    make_vectors(ROYALS).save("a.txt")
    status, _, err = cli("vectors", "neighbours", "a.txt", "qeen")
    assert (status, err) == (1, "Error: 'qeen' is not in the vocabulary. Near spellings: queen.\n")


def test_without_top_removes_the_mean_and_top_components():
    table = np.random.default_rng(0).normal(3, [9, 5, 1, 1, 1], (400, 5))
    cleaned = make_vectors({str(n): row for n, row in enumerate(table)}).without_top(2).table
    u, s, vt = np.linalg.svd(table - table.mean(0), full_matrices=False)
    np.testing.assert_allclose(cleaned, (u * s)[:, 2:] @ vt[2:], atol=1e-3)


def test_plot_keeps_labels_as_text_and_distances_in_proportion():
    rows = {"猫": [1, 0, 0], "<script>&": [0.8, 0.6, 0], "a\x01": [-2, 0, 0]}
    make_vectors(rows).plot("plot.svg")
    svg = ElementTree.parse("plot.svg").getroot()
    assert [text.text for text in svg.findall("{*}text")][1:] == ["猫", "<script>&", "a\\x01"]
    a, b, c = (complex(float(p.get("cx")), float(p.get("cy"))) for p in svg.findall("{*}circle"))
    assert abs(a - b) / abs(a - c) == pytest.approx(0.4**0.5 / 2, rel=0.01)


def test_projector_gets_one_label_for_each_vector():
    make_vectors({"a\u2028b": [1, 2], "c\td": [3, 4]}).project("board")
    (labels,), (numbers,) = Path("board").rglob("metadata.tsv"), Path("board").rglob("tensors.tsv")
    assert labels.read_text().splitlines() == ["a_b", "c_d"]
    assert np.loadtxt(numbers).tolist() == [[1, 2], [3, 4]]


def test_tilde_expands_to_the_home_directory(monkeypatch):
    (home := Path("home").absolute()).mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    vectors = make_vectors(ROYALS)
    vectors.plot("~/plot.svg")
    vectors.project("~/projector")
    assert {path.name for path in home.iterdir()} == {"plot.svg", "projector"}
    (home / "mine.txt").write_text("man king woman queen\n")
    assert vectors.evaluate("~/mine.txt")["mine_coverage"] == 1


def test_senses_of_two_merged_words(cli, train_vectors):
    text = generate_topic_text(3000)
    for word in ("a0", "a1", "a2", "b0"):
        text = text.replace(word, "bank")
    Path("text.txt").write_text(text)
    run = train_vectors("model=word2vec", "dataset.train=text.txt", "model.subsample=0")
    found = nlpexp.find_senses(nlpexp.load(run), nlpexp.read_corpus(run), "bank", k=4)
    assert found.uses == text.count("bank")
    assert [sense.share for sense in found.senses] == pytest.approx([0.75, 0.25], abs=0.03)
    assert [{near.word[0] for near in sense.neighbours} for sense in found.senses] == [{"a"}, {"b"}]
    assert found.cosine > 0.8
    assert "as in: " in cli("vectors", "senses", run.path, "bank").out
    assert "--corpus" in cli("vectors", "senses", run.path / "vectors.bin", "bank").err


@pytest.fixture
def pretrained():
    words = ["the", "cat", "dog", "in", "barn", "elsewhere"]
    vectors = WordVectors(words, np.random.default_rng(0).normal(size=(6, 24)).astype(np.float32))
    vectors.save("vectors.txt")
    return vectors


def test_frozen_vectors_are_unchanged_and_untie_the_output(train, pretrained, interrupt_at):
    Path("upper.txt").write_text("The cat in the barn purrs\n" * 99)
    with interrupt_at(5), pytest.raises(Interrupted):
        train(
            "embeddings.source=vectors.txt",
            "embeddings.freeze=true",
            "dataset.train=upper.txt",
            "model.dim=null",
            "hydra.run.dir=run",
        )
    Path("vectors.txt").unlink()
    run = nlpexp.train("resume=run", "trainer.max_steps=40")
    assert "cover 5 of 6 words, which make up 83.3%" in (run.path / "train.log").read_text()
    after = nlpexp.load_vectors(run)
    assert "elsewhere" not in after
    assert all((after[word] == pretrained[word]).all() for word in ("The", "cat", "barn"))
    assert "softmax.table.weight" in load_saved_weights(run)
    child = train(f"init_from={run.path}", "embeddings.freeze=true", "trainer.max_steps=3")
    assert (nlpexp.load_vectors(child)["cat"] == pretrained["cat"]).all()


def test_fine_tuning_learns_and_reports_moved_words(cli, train, pretrained):
    run = train("embeddings.source=vectors.txt", "trainer.max_steps=200")
    assert run.metrics["valid"]["perplexity"] < 2.5
    after = nlpexp.load_vectors(run)
    (word, cosine), *_ = moved = after.moved_from(pretrained)
    current, previous = after[word], pretrained[word]
    assert (
        0.5
        < cosine
        == pytest.approx(current @ previous / np.linalg.norm(current) / np.linalg.norm(previous))
    )
    assert cosine == min(near.cosine for near in moved) < 0.9999
    assert cli("vectors", "moved", run.path, "vectors.txt").out.splitlines()[1].split()[0] == word


@pytest.mark.parametrize(
    ("setting", "message"),
    [("dataset.tokenizer=chars", "reads characters"), ("model.dim=8", "model.dim=24")],
)
def test_incompatible_vectors_are_refused(train, pretrained, setting, message):
    with pytest.raises(SettingsError, match=message):
        train("embeddings.source=vectors.txt", setting)


def test_vectors_without_shared_words_are_refused(train, vector_run):
    with pytest.raises(DataError, match="none of the words"):
        train(f"embeddings.source={vector_run.path}", "model.dim=10")
