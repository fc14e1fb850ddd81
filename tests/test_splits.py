"""The automatic validation split, and the overlap between given splits."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from conftest import SMALL_OVERRIDES, assert_identical, load_checkpoint_weights
from labelled_data import FILES, generate_squad

import nlpexp
from nlpexp.data import splits as splits_module
from nlpexp.data.corpus import prepare_corpus
from nlpexp.data.sources import Files
from nlpexp.data.splits import NO_HASHES, Lines, TokenTable, hash_sentences, hold_out_examples
from nlpexp.errors import DataError, Interrupted
from nlpexp.experiment.composition import Composer, plan_run
from nlpexp.experiment.job import Job
from nlpexp.experiment.run_data import load_validation_ids
from nlpexp.experiment.schema import build_provenance

MODELS = {
    "classification": "lstm_classifier",
    "tagging": "window_ner",
    "parsing": "dependency_parser",
    "reading": "lstm_reader",
    "language_model": "lstm_lm",
}


def make_lines(count, seed=0, word_count=8):
    generator, words = random.Random(seed), [f"w{a}{b}" for a in "abcdefg" for b in "hijklmn"]
    return [" ".join(generator.choices(words, k=word_count)) for _ in range(count)]


def write_data(task, lines, name="data"):
    """Write an example for each of `lines`, and return the file's path."""
    rows = [line.split() for line in lines]
    if task == "classification":
        text = "".join(f"{'ab'[index % 2]} {line}\n" for index, line in enumerate(lines))
    elif task == "tagging":
        text = "".join(f"{r[0]} B-X\n" + "".join(f"{w} O\n" for w in r[1:]) + "\n" for r in rows)
    elif task == "parsing":
        template = "{}\t{}\t_\tX\t_\t_\t{}\t{}\t_\t_\n"
        text = "".join(
            "".join(template.format(i + 1, w, i, "dep" if i else "root") for i, w in enumerate(row))
            + "\n"
            for row in rows
        )
    elif task == "reading":
        data = generate_squad(len(lines))
        for paragraph, line in zip(data["data"][0]["paragraphs"], lines, strict=True):
            paragraph["context"] = line
            paragraph["qas"][0]["answers"] = [{"text": line[:3], "answer_start": 0}]
        text = json.dumps(data)
    else:
        text = "".join(f"{line}\n" for line in lines)
    path = Path(f"{name}.{FILES.get(task, ['txt'])[0]}")
    path.write_text(text)
    return path


def get_overrides(task, path, *overrides):
    data = ["dataset=files", f"dataset.train={path}"]
    return [f"model={MODELS[task]}", *data, "trainer.max_steps=1", "threads=1", *overrides]


def decode_lines(vocabulary, ids):
    text = " ".join(vocabulary.tokens[index] for index in ids)
    return [line.strip() for line in text.split("<eos>")[:-1]]


def read_splits(task, path, *overrides):
    """Return the text of each example that a run with these settings has, by split."""
    built = Job(plan_run(Composer(), get_overrides(task, path, *overrides))).task
    if task == "language_model":
        return {split: decode_lines(built.vocabulary, ids) for split, ids in built.splits.items()}
    if task == "reading":
        return {split: [q.passage for q in each.questions] for split, each in built.splits.items()}
    return {split: list(map(" ".join, each.words)) for split, each in built.splits.items()}


@pytest.mark.parametrize("task", MODELS)
def test_duplicates_share_a_split(task):
    lines = make_lines(400) * 2
    random.Random(0).shuffle(lines)
    splits = read_splits(task, write_data(task, lines))
    assert sorted(splits["train"] + splits["valid"]) == sorted(lines)
    assert not set(splits["train"]) & set(splits["valid"])
    assert 20 <= len(splits["valid"]) <= 120


@pytest.mark.parametrize("task", MODELS)
def test_grown_file_keeps_its_split(task):
    lines = make_lines(500)
    before = read_splits(task, write_data(task, lines[:400]))
    after = read_splits(task, write_data(task, lines))
    assert after["valid"][: len(before["valid"])] == before["valid"]
    assert after["train"][: len(before["train"])] == before["train"]


@pytest.mark.parametrize("task", MODELS)
def test_init_from_never_validates_on_the_parents_training_data(task):
    lines = make_lines(500)
    parent_settings = write_data(task, lines[:400], "old"), "dataset.split_seed=7"
    parent = nlpexp.train(*get_overrides(task, *parent_settings), quiet=True)
    trained_run = set(read_splits(task, *parent_settings)["train"])
    random.Random(0).shuffle(lines)
    path = write_data(task, lines)
    assert trained_run & set(read_splits(task, path)["valid"])
    valid = read_splits(task, path, f"init_from={parent.path}")["valid"]
    assert len(valid) >= 20
    assert not trained_run & set(valid)


@pytest.mark.parametrize("task", ["classification", "language_model"])
def test_init_from_counts_and_refuses_data_that_an_ancestor_trained_on(task):
    first, second, third = (write_data(task, make_lines(50, n), f"part{n}") for n in range(3))
    parent = nlpexp.train(*get_overrides(task, first, f"dataset.valid={third}"), quiet=True)
    settings = get_overrides(task, second, f"dataset.valid={first}", f"init_from={parent.path}")
    child = nlpexp.train(*settings, quiet=True)
    assert child.metrics["overlap"] == {"valid": {"init_from": 50, "train": 0}}
    with pytest.raises(DataError, match=r"trained on all of the training data.*dataset\.valid="):
        read_splits(task, first, f"init_from={child.path}")


def test_child_resumes_and_rereads_its_split_without_the_parent(interrupt_at):
    task, lines = "language_model", make_lines(500)
    old = get_overrides(
        task, write_data(task, lines[:400], "old"), "dataset.split_seed=7", *SMALL_OVERRIDES
    )
    parent = nlpexp.train(*old, quiet=True)
    path, start = write_data(task, lines), f"init_from={parent.path}"
    settings = get_overrides(task, path, start, *SMALL_OVERRIDES, "trainer.max_steps=6")
    expected, whole = read_splits(task, path, start)["valid"], nlpexp.train(*settings, quiet=True)
    with interrupt_at(3), pytest.raises(Interrupted):
        nlpexp.train(*settings, "hydra.run.dir=cut", quiet=True)
    shutil.rmtree(parent.path)
    assert_identical(
        load_checkpoint_weights(nlpexp.train("resume=cut", quiet=True)),
        load_checkpoint_weights(whole),
    )
    vocabulary = nlpexp.load("cut").vocabulary
    ids = load_validation_ids(Path("cut/model"), vocabulary.tokens, "--valid")
    assert decode_lines(vocabulary, ids) == expected


def test_recurring_short_lines_stay_in_both_splits():
    short_lines = ["", "Yes .", "= = See also this = ="]
    lines = [each for line in make_lines(1000) for each in (line, *short_lines)]
    splits = read_splits("language_model", write_data("language_model", lines))
    assert set(splits["train"]) & set(splits["valid"]) == set(short_lines)


def test_text_repeated_on_one_line_does_not_leak():
    Path("line.txt").write_text(" ".join(make_lines(2, word_count=20_000) * 2))
    splits = prepare_corpus(Files(train="line.txt")).splits
    train, valid = (
        {window.tobytes() for window in np.lib.stride_tricks.sliding_window_view(ids, 10)}
        for ids in (splits["train"], splits["valid"])
    )
    assert len(splits["valid"]) == pytest.approx(4000, rel=0.5)
    assert len(train & valid) < 0.01 * len(valid)


def test_line_hashes_depend_on_neither_position_nor_chunk_size(monkeypatch):
    table = TokenTable.from_tokens(["<eos>", "a", "b", "c"])
    ids = np.array([1, 2, 3, 0, 3, 2, 1, 0, 0, 1, 2, 3, 0], np.int32)
    expected = Lines.from_ids(ids, table)
    assert expected.edges.tolist() == [0, 4, 8, 9, 13]
    assert (expected.hashes == expected.hashes[0]).tolist() == [True, False, False, True]
    monkeypatch.setattr(splits_module, "_CHUNK_TOKENS", 3)
    assert Lines.from_ids(ids, table).hashes.tolist() == expected.hashes.tolist()


def test_examples_match_in_any_letter_case_and_tokenization():
    hashes = hash_sentences([["Don't", "go"], ["do", "n't", "GO"], ["do", "go"]])
    assert hashes[0] == hashes[1] != hashes[2]


def test_training_examples_never_move_to_validation():
    hashes, previous = hash_sentences([str(number)] for number in range(150_000)), np.ones(0, bool)
    for count, expected in {1500: 150, 20_000: 1000, 150_000: 3750}.items():
        is_held = hold_out_examples(hashes[:count], np.arange(count), 0, NO_HASHES)
        assert is_held.sum() == pytest.approx(expected, rel=0.2)
        assert not (is_held[: len(previous)] & ~previous).any()
        previous = is_held


@pytest.mark.parametrize("task", ["tagging", "language_model"])
@pytest.mark.parametrize("pair", [("train", "valid"), ("train", "test"), ("valid", "test")])
def test_same_file_or_copy_in_two_splits_is_refused(task, pair):
    path, other = write_data(task, make_lines(30)), write_data(task, make_lines(30, 1), "other")
    copy = shutil.copy(path, f"copy{path.suffix}")
    for second, cause in {path: "both read", copy: "have the same content"}.items():
        with pytest.raises(DataError, match=f"dataset.{pair[0]} and dataset.{pair[1]} {cause}"):
            read_splits(task, other, f"dataset.{pair[0]}={path}", f"dataset.{pair[1]}={second}")


@pytest.mark.parametrize("task", MODELS)
def test_overlap_is_printed_and_saved(task, cli):
    lines = make_lines(60)
    parts = {"valid": lines[37:50], "test": lines[:5] + lines[48:]}
    given = [f"dataset.{split}={write_data(task, part, split)}" for split, part in parts.items()]
    settings = get_overrides(task, write_data(task, lines[:40]), *given, "hydra.run.dir=run")
    outcome = cli("train", *settings)
    assert "Overlap: 3 valid" in outcome.out + outcome.err
    assert json.loads(Path("run/metrics.json").read_text())["overlap"] == {
        "valid": {"train": 3},
        "test": {"train": 5, "valid": 2},
    }


def convert_to_format_1(path):
    """Rewrite a run that has `dataset.split_version=1` as format 1 had it."""
    config = yaml.safe_load((path / "config.yaml").read_text())
    del config["dataset"]["split_version"]
    (path / "config.yaml").write_text(yaml.safe_dump(config))
    metrics = json.loads((path / "metrics.json").read_text()) | {"format_version": 1}
    (path / "metrics.json").write_text(json.dumps(metrics))
    (path / "training_hashes.safetensors").unlink()


@pytest.mark.parametrize("task", ["classification", "reading", "language_model"])
def test_init_from_format_1_finds_its_training_data_in_the_grown_file(task):
    lines = make_lines(500)
    settings = write_data(task, lines[:400]), "+dataset.split_version=1"
    parent = nlpexp.train(*get_overrides(task, *settings), quiet=True)
    trained_run = set(read_splits(task, *settings)["train"])
    convert_to_format_1(parent.path)
    valid = read_splits(task, write_data(task, lines), f"init_from={parent.path}")["valid"]
    assert len(valid) >= 20
    assert not trained_run & set(valid)


def test_format_1_sweep_is_recognized_and_keeps_its_split():
    path = write_data("classification", make_lines(100))
    settings = get_overrides("classification", path)
    old_settings = *settings, "seed=1", "+dataset.split_version=1", "hydra.run.dir=sweep/seed=1"
    old = nlpexp.train(*old_settings, quiet=True)
    convert_to_format_1(old.path)
    origin = build_provenance(plan_run(Composer(), [*settings, "seed=1"]), [], None, {})
    metrics = json.loads((old.path / "metrics.json").read_text())
    del metrics["source_sha256"], metrics["evaluation_sha256"]
    metrics["settings_sha256"] = origin["settings_sha256"]
    (old.path / "metrics.json").write_text(json.dumps(metrics))
    first, second = nlpexp.sweep(*settings, "seed=1,2", "hydra.sweep.dir=sweep", quiet=True)
    assert (first.path, first.metrics["seconds"]) == (old.path, old.metrics["seconds"])
    assert second.metrics["data"] == old.metrics["data"]
    assert [row["seeds"] for row in nlpexp.compare("sweep")["tables"][0]["rows"]] == [[1, 2]]


@pytest.mark.parametrize("word_count", [3, 7])
def test_oversampled_short_lines_do_not_leak_into_validation(word_count):
    generator = np.random.default_rng(0)
    lines = [" ".join(f"w{n}" for n in generator.integers(40, size=word_count)) for _ in range(800)]
    Path("train.txt").write_text("\n".join(generator.permutation(lines[:400] * 5)) + "\n")
    Path("test.txt").write_text("\n".join(lines[400:]) + "\n")
    data = ["dataset=files", "dataset.train=train.txt", "dataset.test=test.txt"]
    metrics = nlpexp.train("model=ngram_lm", *data, quiet=True).metrics
    assert metrics["valid"]["perplexity"] > 0.5 * metrics["test"]["perplexity"]
