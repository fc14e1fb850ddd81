import json
from pathlib import Path

import pytest
import torch
from conftest import load_saved_weights
from labelled_data import format_columns, generate_tagged_sentences
from seqeval.metrics import f1_score
from test_tagged_data import CONLLU

import nlpexp
from nlpexp.data.labels import TagSet
from nlpexp.data.sentences import Sentences
from nlpexp.errors import DataError, SettingsError
from nlpexp.tasks.labelled.embedding import Words
from nlpexp.tasks.tagging.task import EntityReplacement


@pytest.fixture
def run(labelled_run):
    return labelled_run("window_ner").path


@pytest.mark.parametrize(
    "settings",
    [
        "window_ner model.crf=false",
        "window_ner model.loss=max_margin",
        "window_ner model.loss=max_margin model.crf=false",
        "window_ner model.layers=0",
        "window_ner model.layers=2 model.activation=tanh",
        "lstm_tagger model.cell=gru model.layers=2",
        "lstm_tagger model.cell=rnn",
        *(f"window_ner optimizer={name}" for name in ("sgd", "adagrad", "rmsprop", "adam")),
    ],
)
def test_every_variant_learns(train_labelled, settings):
    assert train_labelled(*settings.split(), "trainer.max_steps=120").metrics["test"]["f1"] > 0.9


def test_averaged_window_ignores_word_order(train_labelled):
    def scores(combine):
        tagger = nlpexp.load(
            train_labelled("window_ner", combine, "trainer.max_steps=5"), device="cpu"
        )
        encoded = tagger.lexicon.encode(
            Sentences.from_lists([["in", "Kobu", "it"], ["it", "Kobu", "in"]])
        )
        return tagger.model(Words.from_rows(encoded, torch.arange(2).numpy(), tagger.model.device))[
            [1, 4]
        ]

    assert torch.allclose(*scores("model.combine=average"), atol=1e-6)
    assert not torch.allclose(*scores("model.combine=concatenate"), atol=1e-3)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("mr\nKobu\nLani\n\n\nit", "mr\tO\nKobu\tB-PER\nLani\tI-PER\n\n\nit\tO\n"),
        (
            "-DOCSTART- -X- O\n\n# id 1\nin IN O \r\nKobu NN I-LOC\r\n. . O\n",
            "-DOCSTART- -X- O O\n\n# id 1\nin IN O O\nKobu NN I-LOC B-LOC\n. . O O\n",
        ),
        ("in\tO\nKobu\tO\n.\tO\n", "in\tO\tO\nKobu\tO\tB-LOC\n.\tO\tO\n"),
        ("\n\n", "\n\n"),
    ],
)
def test_predict_adds_a_column(run, cli, content, expected):
    Path("input").write_bytes(content.encode())
    assert cli("predict", run, "input") == (0, expected, "")


@pytest.mark.parametrize("text", ["we saw mr Kobu\nin Lani\n", "we saw mr Kobu\n"])
def test_raw_text_without_raw_flag_is_rejected(run, cli, text):
    Path("input").write_text(text)
    assert "add --raw" in cli("predict", run, "input").err


def test_raw_text_as_json_colour_and_html(run, cli):
    text = "<b> we saw mr  Kobu Lani again.\x1b[2J Today in Dosa."
    Path("input").write_text(f"{text}\n\n")
    first, blank = map(json.loads, cli("predict", run, "input", "--raw").out.splitlines())
    assert first["text"] == text and blank == {"text": "", "entities": []}
    found = {entity.pop("text"): [*entity.values()] for entity in first["entities"]}
    assert found["Kobu Lani"] == ["PER", 15, 24, pytest.approx(1, abs=0.3)]
    assert found["Dosa"][:3] == ["LOC", 45, 49]
    coloured = cli("predict", run, "input", "--raw", "--format=color").out
    assert "mKobu Lani\x1b[22m [PER]" in coloured and "\x1b[2J" not in coloured
    page = cli("predict", run, "input", "--raw", "--format=html").out
    assert 'data-label="PER">Kobu Lani</mark>' in page and "<b>" not in page


def test_json_output_is_readable_as_training_data(run, cli):
    Path("input").write_text("we saw mr Kobu Lani again.\nit rain in Dosa.\n")
    Path("spans.jsonl").write_text(cli("predict", run, "input", "--raw").out)
    assert nlpexp.load(run).evaluate("spans.jsonl")["f1"] == 1


def test_accepts_tokenized_input(run):
    tagger = nlpexp.load(run)
    assert tagger.tag([["in", "Kobu", "."], []]) == [["O", "B-LOC", "O"], []]
    assert tagger.predict([[], ["in", "Kobu", "."]])[1][0][:4] == ("Kobu", "LOC", 3, 7)


@pytest.mark.parametrize("crf", [True, False])
def test_untrained_model_predicts_well_formed_tags(train_labelled, crf):
    run = train_labelled("window_ner", f"model.crf={crf}", "trainer.max_steps=1")
    sentences = [[word for word, _ in rows] for rows in generate_tagged_sentences(50)]
    pairs = {
        p for tags in nlpexp.load(run).tag(sentences) for p in zip(["O", *tags], tags, strict=False)
    }
    inner = [(before, tag) for before, tag in pairs if tag[0] == "I"]
    assert inner and all(before[1:] == tag[1:] for before, tag in inner)


def test_unseen_test_label_counts_as_a_false_negative(run, cli):
    Path("test").write_text("in O\nKobu B-CITY\n. O\n\nin O\nDosa B-LOC\n. O\n")
    scores = json.loads(cli("evaluate", run, "test", "--json").out)
    assert scores["f1"] == 0.5
    assert scores["labels"]["CITY"] == {"precision": 0, "recall": 0, "f1": 0, "support": 1}
    assert cli("evaluate", run, "test").out.split()[1:10] == str.split(
        "precision recall f1 support CITY 0.000 0.000 0.000 1"
    )


def test_parts_of_speech_fill_their_column_of_conllu(train_labelled, run, cli):
    Path("a.conllu").write_text(CONLLU * 20)
    Path("b.conllu").write_text(CONLLU)
    data = ["dataset.train=a.conllu", "dataset.valid=b.conllu", "dataset.test=null"]
    tagger = train_labelled("lstm_tagger", *data, "dataset.tag_column=xpos", "trainer.max_steps=60")
    assert tagger.metrics["goal"]["metric"] == "accuracy"
    assert nlpexp.load(tagger).evaluate("a.conllu")["accuracy"] == 1
    Path("blank").write_text(CONLLU.replace("PRP", "_").replace("VBP", "_"))
    assert cli("predict", tagger.path, "blank").out == CONLLU
    Path("noted").write_text(cli("predict", run, "blank").out)
    assert "\troot\t_\tSpaceAfter=No|NE=" in Path("noted").read_text()
    assert nlpexp.load(run).evaluate("noted", tag_column="misc")["accuracy"] == 1
    for parent in (run, tagger.path):
        with pytest.raises(DataError, match="tags of another kind"):
            nlpexp.train(f"init_from={parent}", "dataset=files", *data, "dataset.tag_column=upos")


@pytest.mark.parametrize("layers", [0, 1])
def test_init_from_keeps_weights_and_learns_a_new_entity_type(
    train_labelled, labelled_files, layers
):
    parent = train_labelled("window_ner", f"model.layers={layers}")
    more = (
        format_columns(generate_tagged_sentences(100)).replace("in O", "at O").replace("LOC", "ART")
    )
    Path("more").write_text(more)
    settings = [f"init_from={parent.path}", "dataset=files", "dataset.train=more"]
    unchanged = nlpexp.train(*settings, "trainer.max_steps=1", "optimizer.lr=1e-9", quiet=True)
    assert nlpexp.load(unchanged).labels.names == ["LOC", "PER", "ART"]
    assert nlpexp.load(unchanged).evaluate(labelled_files["tagging", "test"])["f1"] > 0.9
    old, new = (load_saved_weights(each)["chain.transitions"] for each in (parent, unchanged))
    torch.testing.assert_close(new[-1, :9], old[-1, :9])
    tuned = nlpexp.train(*settings, "trainer.max_steps=120", quiet=True)
    assert nlpexp.load(tuned).tag([["at", "Kobu", "."]]) == [["O", "B-ART", "O"]]


def test_entity_replacement_preserves_tags():
    sentences = list(generate_tagged_sentences(40))
    tags = Sentences.from_lists([[tag for _, tag in rows] for rows in sentences])
    replacement = EntityReplacement(
        TagSet(names=[], marks_entities=True).spans(tags), len(tags.ids)
    )
    positions, _ = tags.positions(torch.tensor([7, 3, 20]).numpy())
    torch.manual_seed(0)
    replaced = replacement.apply(positions, 1.0)
    assert (tags.ids[replaced] == tags.ids[positions]).all()
    assert set(tags.tokens()[replaced[replaced != positions]]) - {"I-PER", "I-LOC"} <= {
        "B-PER",
        "B-LOC",
    }
    assert (replaced != positions).sum() >= 3


def test_sweep_mixes_runs_with_and_without_vectors(cli):
    Path("v.txt").write_text("in 1 0\nthe 0 1\n")
    sweep = ["embeddings.source=null,v.txt", "embeddings.freeze=true", "hydra.sweep.dir=sweep"]
    assert cli("train", "-m", "model=window_ner", "trainer.max_steps=1", *sweep).status == 0
    assert len(list(Path("sweep").glob("*/model"))) == 2


def test_extrinsic_vectors_compares_seven_runs(labelled_files, cli):
    path = labelled_files["tagging", "train"]
    data = ["dataset=files", f"dataset.train={path}", f"embeddings.corpus={path}", "model.dim=4"]
    sweep = ["-m", "experiment=extrinsic_vectors", "trainer.max_steps=2", "hydra.sweep.dir=sweep"]
    status, out, _ = cli("train", *sweep, *data)
    assert status == 0 and out.count("vectors on") == 3
    assert len(list(Path("sweep").glob("*/model/config.json"))) == 7
    assert len(list(Path("sweep").glob("*/model/vectors.safetensors"))) == 6


@pytest.mark.parametrize(
    "setting", ["dataset.label_column=x", "trainer.bptt=3", "dataset.context=line"]
)
def test_settings_of_other_tasks_are_rejected(train_labelled, setting):
    with pytest.raises(SettingsError, match="does not apply"):
        train_labelled("window_ner", f"+{setting}")


def test_conll2003_counts_and_f1_match_references(real_data, cli):
    settings = ["dataset=conll2003", f"data_dir={real_data}", "trainer.max_epochs=1"]
    run = nlpexp.train("model=window_ner", *settings, quiet=True)
    counts = run.metrics["data"]["splits"]["train"]
    assert (counts["sentences"], counts["tokens"]) == (14_041, 203_621)
    out = cli("predict", run.path, real_data / "conll2003/eng.testa.gz").out
    blocks = [[row.split() for row in block.splitlines() if row] for block in out.split("\n\n")]
    expected, predicted = ([[row[i] for row in rows] for rows in blocks] for i in (-2, -1))
    assert run.metrics["valid"]["f1"] == pytest.approx(f1_score(expected, predicted))
    assert run.metrics["valid"]["f1"] > 0.8
