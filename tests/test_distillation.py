import itertools
import random
import shutil
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import yaml
from conftest import assert_identical, load_checkpoint_weights, load_saved_weights
from graph_emulation import emulate_gpu
from labelled_data import format_columns, generate_parsed_sentences, generate_tagged_sentences

import nlpexp
from nlpexp.data.sentences import Sentences
from nlpexp.errors import DataError, RunError, SettingsError
from nlpexp.experiment.distillation import labelling
from nlpexp.experiment.distillation.corpus import match_lower_case, match_upper_case
from nlpexp.experiment.distillation.predictions import Predictions
from nlpexp.experiment.distillation.teacher import Teacher
from nlpexp.tasks.classification.model import ClassifierModel
from nlpexp.tasks.labelled.batches import IndexBatch
from nlpexp.tasks.labelled.mixture import Mixture
from nlpexp.training import cuda_graph
from nlpexp.utils.files import read_json, write_json

PEOPLE = ["Ada", "Bruno", "Chen", "Dora", "Emil", "Farah"]
PLACES = ["Accra", "Bern", "Cusco", "Delft", "Essen", "Fargo"]
SMALL = ["threads=1", "device=cpu", "trainer.batch_size=8", "model.dim=16", "model.hidden=16"]
_run_numbers = itertools.count()


def train(*overrides):
    directory = f"hydra.run.dir=run{next(_run_numbers)}"
    return nlpexp.train(*SMALL, "dataset=files", directory, *overrides, quiet=True)


def write_lines(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return name


def format_text(sentences):
    return [" ".join(row[0] for row in rows) for rows in sentences]


def read_predictions(run, name="corpus"):
    return Predictions.from_bytes((run.path / f"model_labelled/{name}.safetensors").read_bytes())


@pytest.fixture
def distill_tagger(labelled_run, train_labelled):
    """Trains a student of a tagger for a few steps, on corpus.txt in the working directory."""
    write_lines("corpus.txt", format_text(generate_tagged_sentences(60, seed=9)))
    shutil.copytree(labelled_run("window_ner").path, "teacher")
    defaults = ["distill.teacher=teacher", "distill.corpus=corpus.txt", "trainer.max_steps=2"]
    return lambda *overrides: train_labelled("window_ner", *defaults, *overrides)


def test_tagger_learns_names_that_only_the_corpus_has():
    def write_names(name, people, places, prefixes):
        types = dict.fromkeys(people, "PER") | dict.fromkeys(places, "LOC")
        rows = [[(p, "O"), (word, f"B-{types[word]}")] for word in types for p in prefixes]
        Path(name).write_text(format_columns(rows))
        return name

    valid = f"dataset.valid={write_names('valid.conll', PEOPLE, PLACES, ['like'])}"
    common = ["model=window_ner", valid, "model.spelling_dim=0", "optimizer.lr=0.02"]
    common += ["model.dropout=0", "trainer.max_steps=60", "trainer.valid_steps=60"]
    prefixes = ["see", "love", "know", "miss"]
    teacher = train(*common, f"dataset.train={write_names('all.conll', PEOPLE, PLACES, prefixes)}")
    common.append(f"dataset.train={write_names('few.conll', PEOPLE[:1], PLACES[:1], prefixes)}")
    write_lines("corpus.txt", [f"{p} {word}" for p in prefixes for word in PEOPLE + PLACES])

    student = train(*common, f"distill.teacher={teacher.path}", "distill.corpus=corpus.txt")
    assert train(*common).metrics["valid"]["f1"] < 0.7
    assert student.metrics["valid"]["f1"] == 1


def test_corpus_is_cleaned_split_and_free_of_scored_sentences(distill_tagger):
    valid, test = (format_text(generate_tagged_sentences(1, seed))[0] for seed in (1, 2))
    lines = [" = = Early life = = ", " ", valid.upper(), f"It rained. {test.capitalize()}"]
    write_lines("corpus.txt", [*lines, " A <unk> of 1 @,@ 000 . We saw it . "])
    words = read_predictions(distill_tagger("distill.synthetic_copies=0")).words
    expected = ["Early life", "It rained .", "A of 1,000 .", "We saw it ."]
    assert list(map(" ".join, words)) == expected


def test_vocabulary_has_corpus_words_and_no_synthetic_ones(distill_tagger):
    run = distill_tagger()
    vocabulary = set(nlpexp.load(run).lexicon.words.tokens)
    assert {word.lower() for word in read_predictions(run).words.forms} <= vocabulary
    assert {word.lower() for word in read_predictions(run, "synthetic").words.forms} - vocabulary


def test_resume_is_exact_without_teacher_corpus_or_cache(distill_tagger, interrupt_at, monkeypatch):
    overrides = ["trainer.max_steps=20", "distill.final_share=0.5"]
    expected = distill_tagger(*overrides)
    for step in (5, 15):
        with interrupt_at(step), pytest.raises(KeyboardInterrupt):
            distill_tagger(*overrides, f"hydra.run.dir=stopped{step}")
    shutil.rmtree("teacher")
    Path("corpus.txt").unlink()
    monkeypatch.setenv("NLPEXP_CACHE", str(Path("empty").absolute()))

    path = Path("stopped5/model_labelled/corpus.safetensors")
    path.rename("backup")
    with pytest.raises(RunError, match=r"corpus\.safetensors is missing or damaged"):
        nlpexp.train("resume=stopped5", quiet=True)
    Path("backup").rename(path)
    for step in (5, 15):
        run = nlpexp.train(f"resume=stopped{step}", quiet=True)
        assert_identical(load_checkpoint_weights(run), load_checkpoint_weights(expected))


def test_students_share_predictions_and_do_not_depend_on_the_cache(distill_tagger, monkeypatch):
    monkeypatch.setenv("NLPEXP_CACHE", str(Path("cache").absolute()))
    first = distill_tagger()
    with mock.patch.object(Teacher, "predictor", None):
        assert_identical(load_saved_weights(distill_tagger()), load_saved_weights(first))
        distill_tagger("model.window=1", "seed=1", "distill.repeats=3")


def test_repeat_detects_a_changed_corpus_or_teacher(distill_tagger, cli):
    run = distill_tagger(
        "trainer.max_steps=null", "trainer.max_seconds=0.5", "distill.final_share=0.5"
    )
    assert cli("repeat", run.path, "hydra.run.dir=again").status == 0
    assert_identical(load_checkpoint_weights("again"), load_checkpoint_weights(run))
    original = Path("corpus.txt").read_text()
    write_lines("corpus.txt", ["we saw it"])
    assert "distill.corpus" in cli("repeat", run.path).err
    Path("corpus.txt").write_text(original)
    shutil.copytree(run.path / "model", "teacher/model", dirs_exist_ok=True)
    assert "distill.teacher" in cli("repeat", run.path).err


def test_teacher_training_data_is_reported_or_never_held_out(distill_tagger, labelled_files):
    Path("new.conll").write_text(format_columns(generate_tagged_sentences(40, seed=7)))
    seen = labelled_files["tagging", "train"]
    run = distill_tagger("dataset.train=new.conll", f"dataset.valid={seen}")
    assert run.metrics["overlap"]["valid"]["init_from"] == 200
    assert "was trained on 200 valid sentences" in (run.path / "train.log").read_text()
    with pytest.raises(DataError, match=r"distill\.teacher has trained on all"):
        distill_tagger("dataset.valid=null")


def test_entity_types_must_be_known_to_the_teacher(distill_tagger, labelled_files):
    text = labelled_files["tagging", "train"].read_text()
    splits = ["dataset.train=other.conll", "dataset.valid=valid.conll", "dataset.test=null"]
    Path("valid.conll").write_text("mr O\nKim B-PER\n")
    Path("other.conll").write_text(text.replace("LOC", "GPE"))
    with pytest.raises(SettingsError, match=r"labels GPE, which distill\.teacher never predicts"):
        distill_tagger(*splits)

    Path("other.conll").write_text(text.replace("B-LOC", "O").replace("I-LOC", "O"))
    run = distill_tagger(*splits)
    assert nlpexp.load(run).labels.names == ["PER"]
    assert "predicted labels are not in the training" in (run.path / "train.log").read_text()


def test_invalid_settings_and_corpora_are_rejected(distill_tagger, labelled_files, labelled_run):
    write_lines("empty.txt", ["", " <unk> "])
    write_lines("table.csv", ["id,body", "1,we saw it"])
    Path("latin1.txt").write_bytes("café au lait\n".encode("latin-1"))
    for override, message in {
        "distill.teacher=null": "distill.corpus needs a teacher",
        "distill.corpus=null": "Add distill.corpus=",
        "distill.temperature=2": "only to classification",
        f"distill.teacher={labelled_run('lstm_classifier').path}": "a model for classification",
        "distill.corpus=empty.txt": "holds no text",
        "distill.corpus=table.csv": "distill.column=",
        "distill.corpus=latin1.txt": "distill.encoding=",
        f"distill.corpus={labelled_files['tagging', 'valid']}": "a token on each line",
        f"distill.corpus={labelled_files['parsing', 'valid']}": "a token on each line",
    }.items():
        with pytest.raises((SettingsError, DataError), match=message):
            distill_tagger(override)


def test_labelled_lines_are_no_corpus(labelled_run, train_labelled, labelled_files):
    teacher = f"distill.teacher={labelled_run('lstm_classifier').path}"
    corpus = f"distill.corpus={labelled_files['classification', 'test']}"
    with pytest.raises(DataError, match="start with labels"):
        train_labelled("lstm_classifier", teacher, corpus)


def test_teacher_with_user_code_needs_trust(distill_tagger, cli):
    directory = Path("teacher/model")
    source = "from nlpexp.models.window_ner import WindowNer\nclass Mine(WindowNer): ...\n"
    (directory / "model.py").write_text(source)
    config = read_json(directory / "config.json") | {"own_code": True, "model": "Mine"}
    write_json(directory / "config.json", config)
    with pytest.raises(SettingsError, match=r"distill\.trust_code=true"):
        distill_tagger()
    assert "--config-dir" in cli("repeat", distill_tagger("distill.trust_code=true").path).err


def test_transformer_teacher_and_replayed_steps(distill_tagger, tiny_encoder, monkeypatch):
    Path("train.conll").write_text(format_columns(generate_tagged_sentences(20)))
    teacher = nlpexp.train(
        *("model=transformer_tagger", f"embeddings.transformer={tiny_encoder('bert')}"),
        *("dataset=files", "dataset.train=train.conll", "trainer.max_steps=1", "device=cpu"),
        quiet=True,
    )
    overrides = [f"distill.teacher={teacher.path}", "trainer.max_steps=8"]
    predictions = read_predictions(distill_tagger(*overrides))
    expected = nlpexp.load(teacher).decode(predictions.words)
    assert predictions.arrays["tags"].tolist() == expected.ids.tolist()

    emulate_gpu(monkeypatch)
    overrides.append("distill.final_share=0.5")
    replayed = distill_tagger(*overrides)
    monkeypatch.setattr(cuda_graph, "MAX_GRAPH_COUNT", 0)
    assert_identical(load_saved_weights(replayed), load_saved_weights(distill_tagger(*overrides)))


def test_resume_when_the_corpus_changes_the_tokenizer(interrupt_at):
    write_lines("train.txt", [f"{n % 2} a well - known {n}" for n in range(20)])
    write_lines("valid.txt", ["0 a first-rate film", "1 a film"])
    write_lines("corpus.txt", ["first-rate"])
    common = ["model=lstm_classifier", "dataset.train=train.txt", "dataset.valid=valid.txt"]
    teacher = train(*common, "trainer.max_steps=1")
    common += [f"distill.teacher={teacher.path}", "distill.corpus=corpus.txt"]
    joined = Sentences.from_lists([["first-rate"]])
    with (
        mock.patch.object(labelling, "match_lower_case", return_value=joined),
        interrupt_at(1),
        pytest.raises(KeyboardInterrupt),
    ):
        train(*common, "trainer.max_steps=2", "hydra.run.dir=student")
    run = nlpexp.train("resume=student", quiet=True)
    assert run.metrics["data"]["splits"]["valid"]["tokens"] == 5
    assert teacher.metrics["data"]["splits"]["valid"]["tokens"] == 7


def test_run_without_teacher_has_no_distill_settings(labelled_run):
    path = labelled_run("window_ner").path
    assert "distill" not in yaml.safe_load((path / "config.yaml").read_text())


@pytest.mark.parametrize("model", ["dependency_parser", "biaffine_parser"])
def test_parser_learns_from_trees_over_predicted_tags(model, labelled_run, train_labelled):
    sentences = [rows for rows in generate_parsed_sentences(400, 9) if rows[-1][0] == "."]
    write_lines("corpus.txt", format_text(sentences))
    teacher = f"distill.teacher={labelled_run('linear_parser').path}"
    run = train_labelled(model, teacher, "distill.corpus=corpus.txt", "trainer.max_steps=2")
    predictions = read_predictions(run)
    columns = [
        predictions.get_column("tags", predictions.metadata["tags"]),
        predictions.get_column("heads", list(range(20))),
        predictions.get_column("relations", predictions.metadata["labels"]["names"]),
    ]
    gold = {" ".join(row[0] for row in rows): rows for rows in sentences}
    matches = [
        list(zip(*rows, strict=True)) == gold[" ".join(rows[0])]
        for rows in zip(predictions.words, *columns, strict=True)
    ]
    assert len(matches) > 20 and np.mean(matches) > 0.9


@pytest.mark.parametrize("label_type", ["multiclass", "multilabel", "regression"])
@pytest.mark.parametrize("is_pair", [False, True])
def test_classifier_targets_are_the_teachers_outputs(label_type, is_pair):
    choose = random.Random(0).choice

    def write_table(name, labels, count):
        rows = [
            f"{choose(PEOPLE)} {name} {i},{choose(PLACES)},{choose(labels)}" for i in range(count)
        ]
        return write_lines(f"{name}.csv", ["a,b,label", *rows])

    labels = ["1", "2", "1;2" if label_type == "multilabel" else "3"]
    common = ["model=lstm_classifier", "trainer.max_steps=2"]
    common += [f"dataset.label_type={label_type}", f"dataset.column={'[a,b]' if is_pair else 'a'}"]
    common += [f"dataset.valid={write_table('valid', labels, 10)}"]
    teacher = train(*common, f"dataset.train={write_table('teacher', labels, 40)}")
    corpus = write_table("corpus", ["?"], 6)
    texts = [line.split(",")[:2] for line in Path(corpus).read_text().splitlines()[1:]]
    texts = list(map(tuple, texts)) if is_pair else [text for text, _ in texts]
    with Path(corpus).open("a") as file:  # to be dropped
        file.write(Path("valid.csv").read_text().partition("\n")[2])

    common += [f"distill.teacher={teacher.path}", f"distill.corpus={corpus}"]
    common += [f"dataset.train={write_table('student', labels, 20)}", "trainer.batch_size=100"]
    common += ["distill.repeats=1", *["distill.temperature=2"] * (label_type == "multiclass")]
    with mock.patch.object(
        ClassifierModel, "loss", autospec=True, side_effect=ClassifierModel.loss
    ) as loss:
        student = nlpexp.load(train(*common))
    targets = loss.call_args_list[0].args[2].numpy()
    assert len(targets) == 26

    if label_type == "regression":
        targets = student.labels.mean + student.labels.std * targets
        expected = np.array(nlpexp.load(teacher).predict(texts))[:, None]
    else:
        expected = nlpexp.load(teacher).probabilities(texts)
    if label_type == "multiclass":
        expected = expected**0.5 / (expected**0.5).sum(1, keepdims=True)
    assert abs(targets[:, None] - expected).max(2).min(0).max() < 1e-5


def test_epoch_has_every_example_and_final_phase_has_no_corpus():
    def make_batches(rows, generator):
        return [IndexBatch(part, part, None) for part in np.split(generator.permutation(rows), 4)]

    mixture = Mixture(2, 1, corpus_count=5, repeats=3, final_share=0.25, soft_targets=None)
    batches = mixture.make_batches(make_batches, np.random.default_rng(0))
    mixture.get_progress = lambda: 0.75
    counts = Counter(row for batch in batches for row in batch.rows.tolist())
    assert counts == {0: 3, 1: 3} | dict.fromkeys(range(2, 8), 1)
    mixture.get_progress = lambda: 0.76
    assert {row for batch in batches for row in batch.rows.tolist()} == {0, 1, 2}


def test_corpus_follows_the_case_of_the_training_data():
    corpus = Sentences.from_lists([["In", "Bern"]] * 1000)
    cased = Sentences.from_lists([["In", "Essen", "today"], ["DELFT"]])
    assert match_lower_case(corpus, cased) is corpus
    assert match_lower_case(corpus, Sentences.from_lists([["in", "1"]]))[0] == ["in", "bern"]
    counts = Counter(map(" ".join, match_upper_case(corpus, cased)))
    assert counts == pytest.approx({"In Bern": 750, "IN BERN": 250}, abs=50)
