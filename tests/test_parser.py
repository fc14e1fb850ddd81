"""The parsers, through the command line and the Python API."""

import io
import json
import random
import re
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from conftest import ROOT, list_models
from labelled_data import generate_parsed_sentences, treebank
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_parser_decoding import is_projective, is_tree
from test_tagged_data import CONLLU
from udtools import Validator, udeval

import nlpexp
from nlpexp.errors import DataError, SettingsError
from nlpexp.nn.layers import sum_slots, sum_slots_in_torch
from nlpexp.tasks.parsing.model import TransitionModel
from nlpexp.tasks.parsing.tree import Tree, Word

SAMPLE = ROOT / "nlpexp/data/samples/treebank.conllu"
SENTENCE = [("we", "PRON"), ("saw", "VERB"), ("cats", "NOUN"), ("with", "ADP"), ("tails", "NOUN")]

parametrize_parsers = pytest.mark.parametrize("model", list_models("parsing"))


@pytest.fixture(scope="module")
def tagger(train_labelled, labelled_files):
    data = [f"dataset.{s}={labelled_files['parsing', s]}" for s in ("train", "valid", "test")]
    return train_labelled("lstm_tagger", *data, "model.layers=1", "trainer.max_steps=80").path


def erase_arcs(text, keep=lambda: False):
    def blank(row):
        head, label = (cell if keep() else "_" for cell in row.group(2, 3))
        return f"{row[1]}{head}\t{label}"

    return re.sub(r"(?m)^(\d+\t(?:[^\t]*\t){5})([^\t]*)\t([^\t]*)", blank, text)


def read_arcs(text):
    blocks = [[line.split("\t") for line in b.split("\n")] for b in text.strip().split("\n\n")]
    return [[tuple(row[6:8]) for row in rows if row[0].isdecimal()] for rows in blocks]


def assert_valid(text, level):
    Path("checked.conllu").write_text(text, "utf-8")
    errors = io.StringIO()
    state = Validator(lang="ud", level=level, output=errors).validate_files(["checked.conllu"])
    assert state.passed(), errors.getvalue()


def test_metrics_equal_the_conll_2018_scorer(cli):
    run = nlpexp.train("model=linear_parser", "trainer.max_steps=12", quiet=True).path
    Path("gold").write_text(SAMPLE.read_text("utf-8").replace("\tobl\t", "\tobl:x\t"), "utf-8")
    Path("blank").write_text(erase_arcs(SAMPLE.read_text("utf-8")), "utf-8")
    Path("out").write_text(out := cli("predict", run, "blank").out, "utf-8")
    assert_valid(out, level=2)
    expected = udeval.evaluate(udeval.load_conllu_file("gold"), udeval.load_conllu_file("out"))
    actual = json.loads(cli("evaluate", run, "gold", "--json").out)
    assert 0.3 < actual["las"] < actual["uas"] < 1 and actual["tags"] == "gold"
    assert (actual["las"], actual["uas"]) == pytest.approx((expected["LAS"].f1, expected["UAS"].f1))
    for part in ("labels", "arc_length"):
        right = sum(row["recall"] * row["support"] for row in actual[part].values())
        assert right == pytest.approx(expected["LAS"].correct)
    assert actual["arc_length"]["root"]["support"] == 300
    parser, text = nlpexp.load(run), Path("blank").read_text("utf-8")
    assert parser.predict_conllu(text + CONLLU, constrained=True).startswith(
        out
    )  # sentences are independent
    assert re.search(r"arc length .*\ntags +gold", cli("evaluate", run, "gold").out, re.DOTALL)


@parametrize_parsers
def test_predict_preserves_other_columns_and_ignores_input_arcs(labelled_run, model):
    parser = nlpexp.load(labelled_run(model))
    out = parser.predict_conllu(CONLLU)
    assert erase_arcs(out) == erase_arcs(CONLLU) != out
    assert out == parser.predict_conllu(erase_arcs(CONLLU))
    assert out == parser.predict_conllu(CONLLU.replace("4\tnsubj", "99\tx"))


@parametrize_parsers
def test_learns_non_projective_arcs(labelled_run, model):
    gold = [
        rows for rows in generate_parsed_sentences(60, 9) if not is_projective([r[2] for r in rows])
    ]
    predicted = nlpexp.load(labelled_run(model)).predict([row[:2] for row in rows] for rows in gold)
    assert len(gold) > 10 and predicted == gold


def test_eisner_gives_projective_trees(labelled_run):
    parser = nlpexp.load(labelled_run("biaffine_parser")).using(decoder="eisner")
    trees = parser.predict([row[:2] for row in rows] for rows in generate_parsed_sentences(30, 9))
    assert all(is_projective([word.head for word in tree]) for tree in trees)


@parametrize_parsers
def test_parses_1_and_1000_words_in_bounded_memory(labelled_run, model):
    parser = nlpexp.load(labelled_run(model))
    is_graph_based = model == "biaffine_parser"
    other = parser.using(decoder="eisner") if is_graph_based else parser.using(beam=4)
    # Greedy parsing runs the same search as a beam, so a shorter sentence covers it.
    for each, repeat_count in ((parser, 200 if is_graph_based else 10), (other, 200)):
        assert each.predict([[("saw", "VERB")]]) == [[("saw", "VERB", 0, "root")]]
        tracemalloc.start()
        (tree,) = each.predict([SENTENCE * repeat_count])
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert is_tree([word.head for word in tree]) and peak < 100e6


@parametrize_parsers
@pytest.mark.parametrize("fraction", [0.3, 0.7, 1.0])
def test_output_satisfies_random_constraints(labelled_run, model, fraction):
    """The constraints come from random trees, so the model disagrees with them."""
    rng, sentences = random.Random(0), []
    for rows in generate_parsed_sentences(40, 3):
        order = rng.sample(range(1, len(rows) + 1), len(rows))
        heads = {word: rng.choice(order[:n] or [0]) for n, word in enumerate(order)}
        labels = {w: rng.choice(["obj", "det", "new"]) if h else "root" for w, h in heads.items()}
        sentences.append([(*row[:2], heads[n], labels[n]) for n, row in enumerate(rows, start=1)])
    given = erase_arcs(treebank(sentences), lambda: rng.random() < fraction)
    out = nlpexp.load(labelled_run(model)).predict_conllu(given, constrained=True)
    for required, predicted in zip(read_arcs(given), read_arcs(out), strict=True):
        assert is_tree([int(head) for head, _ in predicted])
        assert all((head == "0") == (label == "root") for head, label in predicted)
        assert all(
            a in ("_", b)
            for x, y in zip(required, predicted, strict=True)
            for a, b in zip(x, y, strict=True)
        )


def test_violated_constraints_are_repaired_and_relabelled(labelled_run, monkeypatch):
    search = TransitionModel.search_derivations

    def search_without_constraints(model, words, tags, constraints, beam):
        return search(model, words, tags, None, beam)

    monkeypatch.setattr(TransitionModel, "search_derivations", search_without_constraints)
    parser = nlpexp.load(labelled_run("dependency_parser"))
    (tree,) = parser.predict([[*SENTENCE[:4], ("tails", "NOUN", 2)]])
    assert [word.head for word in tree] == [2, 0, 2, 5, 2]
    assert tree[4].label in ("obl", "obj")


@parametrize_parsers
def test_label_constraint_changes_the_head(labelled_run, model):
    parser = nlpexp.load(labelled_run(model))
    trees = parser.predict([*SENTENCE[:4], ("yaks", "NOUN", None, x)] for x in ("nmod", "obl"))
    assert [tree[4][2:] for tree in trees] == [(3, "nmod"), (2, "obl")]


def test_constraint_conflict_exits_with_its_location(labelled_run, cli):
    Path("in").write_text(CONLLU.replace("0\troot", "1\t_"))
    status, out, err = cli("predict", labelled_run("linear_parser").path, "in", "--constrained")
    assert (status, out) == (1, "")
    assert "in, line 3 (sentence 1) is on a cycle of heads: 1 'I' → 4 'go on' → 1 'I'" in err


def test_raw_text_with_a_tagger(labelled_run, labelled_files, tagger, cli):
    run = labelled_run("dependency_parser").path
    Path("raw").write_text("we saw cats with tails. We saw\u2028the\tcafe\u0301!\n\n#\n", "utf-8")
    assert "--tagger" in cli("predict", run, "raw", "--raw").err
    assert "add --raw" in cli("predict", run, "raw").err
    out = cli("predict", run, "raw", "--raw", "--tagger", tagger).out
    assert_valid(out, level=2)
    assert re.findall("# text = (.*)", out) == ["we saw cats with tails.", "We saw the café!", "#"]
    assert "5\ttails\t_\tNOUN\t_\t_\t3\tnmod\t_\tSpaceAfter=No\n" in out

    Path("untagged").write_text(
        re.sub("\t[A-Z]+\t", "\t_\t", labelled_files["parsing", "test"].read_text())
    )
    assert "untagged, line 2 (sentence 0) has no UPOS" in cli("evaluate", run, "untagged").err
    scores = json.loads(cli("evaluate", run, "untagged", "--json", "--tagger", tagger).out)
    assert scores["tags"] == "predicted" and scores["las"] > 0.95


def test_trains_and_parses_without_tags(train_labelled, labelled_files, cli):
    text = re.sub("\t[A-Z]+\t", "\t_\t", labelled_files["parsing", "train"].read_text())
    Path("untagged").write_text(text)
    with pytest.raises(DataError, match=r"model\.use_tags=false"):
        train_labelled("biaffine_parser", "dataset.train=untagged")
    small = ["model.layers=1", "model.arc_dim=32", "model.label_dim=32", "trainer.max_steps=100"]
    run = train_labelled(
        "biaffine_parser", "dataset.train=untagged", "model.use_tags=false", *small
    )
    assert run.metrics["conditions"] == {"tags": "none"} and run.metrics["test"]["las"] > 0.9
    assert "(tags: none)" in (run.path / "train.log").read_text()
    (tree,) = nlpexp.load(run).predict(["we saw the cats."])
    assert [word.head for word in tree] == [2, 0, 4, 2, 2]


def test_unknown_tags_are_reported(labelled_run, cli, caplog):
    run = labelled_run("linear_parser").path
    Path("in").write_text(CONLLU.replace("PRON", "pron"))
    assert json.loads(cli("evaluate", run, "in", "--json").out)["unknown_tags"] == "2"
    assert cli("predict", run, "in").status == 0
    assert "2. The first is 'AUX', in in, line 5 (sentence 1)" in caplog.text


def test_invalid_options_and_inputs_are_rejected(labelled_run, cli):
    greedy, graph, ner = map(labelled_run, ("linear_parser", "biaffine_parser", "window_ner"))
    Path("in").write_text(CONLLU)
    for run, options, message in [
        (greedy, ["--decoder", "mst"], "decoder does not apply"),
        (greedy, ["--beam", "0"], "beam=0 is not valid"),
        (graph, ["--beam", "2"], "beam does not apply"),
        (graph, ["--tagger", ner.path], "does not predict this parser's tags"),
        (graph, ["--tagger", graph.path], "does not predict this parser's tags"),
        (graph, ["--format", "json"], "does not apply to a parser"),
        (graph, ["--raw", "--constrained"], "--constrained does not apply"),
        (graph, ["--raw"], "Raw text has no tags"),
        (ner, ["--beam", "2"], "--beam does not apply"),
    ]:
        assert message in cli("predict", run.path, "in", *options).err
    with pytest.raises(DataError, match="has the tag NN"):
        nlpexp.load(graph).predict([[("cats", "NN")] * 20])
    with pytest.raises(DataError, match="This parser takes 5,000"):
        nlpexp.load(graph).predict([SENTENCE * 1001])
    with pytest.raises(SettingsError, match="embeddings"):
        nlpexp.train("model=linear_parser", "+embeddings.source=x", quiet=True)


@parametrize_parsers
def test_ambiguous_attachment_has_two_head_candidates(labelled_run, model):
    parser = nlpexp.load(labelled_run(model))
    sentence = [*SENTENCE[:4], ("zebras", "NOUN")]
    candidates = parser.heads(sentence, least=0)
    assert [
        sum(candidate.probability for candidate in heads) for heads in candidates
    ] == pytest.approx([1] * 5)
    assert {candidate[:2] for candidate in candidates[4][:2]} == {(2, "obl"), (3, "nmod")}
    assert [heads[0][:2] for heads in candidates] == [
        word[2:] for word in parser.predict([sentence])[0]
    ]


def test_parse_shows_the_steps_the_tree_and_the_heads(labelled_run, cli):
    run = labelled_run("dependency_parser").path
    options = ["--tags", "PRON VERB NOUN", "--steps", "--out", "tree.svg"]
    steps, tree, heads = cli("parse", run, "we saw cats", *options).out.split("\n\n")
    assert steps.split("\n") == [
        "stack          buffer       move",
        "ROOT           we saw cats  shift",
        "ROOT we        saw cats     shift",
        "ROOT we saw    cats         left-arc nsubj",
        "ROOT saw       cats         shift",
        "ROOT saw cats               right-arc obj",
        "ROOT saw                    right-arc root",
    ]
    assert tree == "┌─► 1 we    PRON   nsubj\n├── 2 saw   VERB   root\n└─► 3 cats  NOUN   obj"
    assert re.search(r"3 cats +2 saw +obj +(1\.00|0\.9)", heads)
    assert ElementTree.parse("tree.svg").getroot().tag.endswith("svg")
    assert "one tag for each" in cli("parse", run, "we saw", "--tags", "PRON").err


def test_rendering_escapes_markup_and_control_characters():
    tree = Tree([Word("<b>&\x1b[1m", '"', 2, "</text>"), Word("你好", "X", 0, "root")])
    assert "\x1b" not in str(tree)
    texts = [node.text for node in ElementTree.fromstring(tree.svg()) if node.text]
    assert texts == ["</text>", r"<b>&\x1b[1m", '"', "root", "你好", "X"]


def test_trees_are_logged_to_tensorboard(labelled_run):
    events = EventAccumulator(str(labelled_run("linear_parser").path)).Reload()
    image = Image.open(io.BytesIO(events.Images("trees/1")[-1].encoded_image_string))
    assert image.convert("L").getextrema() == (0, 255)
    assert "►" in events.Tensors("sample/text_summary")[-1].tensor_proto.string_val[0].decode()


@parametrize_parsers
def test_new_labels_and_tags_keep_the_old_ones(labelled_run, labelled_files, model):
    text = labelled_files["parsing", "valid"].read_text()
    Path("more").write_text(text.replace("\tdet\t", "\ta:new\t").replace("\tDET\t", "\tART\t"))
    Path("part").write_text(Path("more").read_text().partition("\n\n")[2])
    data = ["dataset=files", "dataset.train=more", "dataset.valid=part"]
    steps = ["trainer.max_steps=40", "trainer.batch_size=8", "schedule.warmup_steps=0", "threads=1"]
    run = nlpexp.train(f"init_from={labelled_run(model).path}", *data, *steps, quiet=True)
    before, after = (nlpexp.load(each).labels for each in (labelled_run(model), run))
    assert after.names == [*before.names, "a:new"] and after.tags == [*before.tags, "ART"]
    assert run.metrics["valid"]["las"] > 0.95


def test_compiled_sum_slots_equals_torch():
    tables = [torch.randn(5, slots, 7, requires_grad=True) for slots in (3, 1, 2)]
    features, weights = torch.randint(-1, 5, (40, 6), dtype=torch.int32), torch.randn(40, 7)
    actual, expected = (each(features, tables) for each in (sum_slots, sum_slots_in_torch))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(s, tables, weights) for s in (actual, expected))
    )


def test_batched_conllu_inputs_equal_single_inputs(labelled_run):
    parser = nlpexp.load(labelled_run("linear_parser"))
    texts = [treebank([rows]) for rows in generate_parsed_sentences(4)]
    assert parser.predict(texts) == [parser.predict([text, []])[0] for text in texts]
    with pytest.raises(DataError, match="one sentence"):
        parser.predict([texts[0] + texts[1], texts[2]])
