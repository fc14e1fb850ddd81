"""The contract that every tagger, parser, classifier and reader keeps."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import (
    assert_identical,
    get_task_name,
    has_setting,
    list_models,
    load_checkpoint_weights,
    load_saved_weights,
)
from labelled_data import (
    FILES,
    generate_classified_texts,
    generate_parsed_sentences,
    generate_squad,
    generate_tagged_sentences,
)

import nlpexp
from nlpexp.errors import DataError, Interrupted, RunError, SettingsError

pytestmark = pytest.mark.parametrize("model", list_models(*FILES))

TEXTS = ["we saw mr Kobu Lani again.", "", "in Paris", "not good, 你好!", "it rain today " * 40]


def make_inputs(model, texts=TEXTS):
    if get_task_name(model) == "parsing":
        return [[(word, "VERB" if word == "saw" else "NOUN") for word in t.split()] for t in texts]
    if get_task_name(model) != "reading":
        return texts
    return [("Where does Kobu live?", text) for text in texts] + [("", texts[0])]


def get_monitored_score(run, split="test"):
    return run.metrics[split][run.metrics["goal"]["metric"]]


def assert_predictions_close(one, other):
    for ours, theirs in zip(
        *(r if isinstance(r, list) else [r] for r in (one, other)), strict=True
    ):
        assert ours[:-1] == theirs[:-1]
        assert ours[-1] == pytest.approx(theirs[-1], abs=1e-4)


def test_learns_what_needs_context(labelled_run, model):
    assert get_monitored_score(labelled_run(model)) > 0.95


def test_trains_offline_on_the_sample_and_logs_it(cli, model):
    status, out, _ = cli("train", f"model={model}", "trainer.max_steps=2", "threads=1")
    assert status == 0
    assert "only a sample" in out


def test_the_seed_decides_the_weights(train_labelled, model):
    first, again, other = (
        load_saved_weights(train_labelled(model, f"seed={seed}", "trainer.max_steps=8"))
        for seed in (1, 1, 2)
    )
    assert_identical(first, again)
    assert not any(first[name].equal(other[name]) for name in first)


def test_resumes_mid_epoch_to_the_same_weights(train_labelled, interrupt_at, model):
    Path("vectors.txt").write_text("it 1 0 2\nnot 0 3 1\nin 1 1 0\n")
    settings = ["trainer.max_steps=40", "trainer.micro_batches=2", "trainer.precision=auto"]
    has_vectors = has_setting(model, "embeddings.source")
    settings += ["embeddings.source=vectors.txt"] * has_vectors
    uninterrupted = train_labelled(model, *settings)
    with interrupt_at(33), pytest.raises(Interrupted):
        train_labelled(model, *settings, "hydra.run.dir=cut")
    Path("vectors.txt").unlink()
    shutil.rmtree("cut/model")
    resumed = nlpexp.train("resume=cut", quiet=True)
    assert resumed.metrics["test"] == uninterrupted.metrics["test"]
    assert_identical(load_checkpoint_weights(resumed), load_checkpoint_weights(uninterrupted))
    assert_identical(load_saved_weights(resumed), load_saved_weights(uninterrupted))
    assert not has_vectors or nlpexp.load("cut").lexicon.vectors.words == ["it", "not", "in"]


def test_resume_refuses_changed_data(train_labelled, model):
    suffix, write = FILES[get_task_name(model)]
    (path := Path(f"data.{suffix}")).write_text(write(30, 0))
    run = train_labelled(model, f"dataset.train={path}", "trainer.max_steps=2")
    path.write_text(write(30, 5))
    with pytest.raises(RunError, match="data has changed"):
        nlpexp.train(f"resume={run.path}", "trainer.max_steps=4", quiet=True)


def test_a_copied_model_directory_has_the_run_scores(train_labelled, labelled_files, model):
    run = train_labelled(model, "trainer.max_steps=10")
    shutil.move(run.path / "model", "elsewhere")
    assert get_monitored_score(run) < 1
    loaded = nlpexp.load("elsewhere", device="cpu")
    assert loaded.evaluate(labelled_files[get_task_name(model), "test"]) == run.metrics["test"]


def test_predicts_the_same_alone_in_a_batch_and_across_threads(labelled_run, capsys, model):
    loaded, inputs = nlpexp.load(labelled_run(model), device="cpu"), make_inputs(model)
    together = loaded.predict(inputs)
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda one: loaded.predict([one])[0], inputs * 4))
    for one, other in zip(alone, together * 4, strict=True):
        assert_predictions_close(one, other)
    assert capsys.readouterr() == ("", "")


def test_no_input_and_a_very_long_sentence(labelled_run, cli, model):
    loaded = nlpexp.load(labelled_run(model), device="cpu")
    assert loaded.predict([]) == []
    assert len(loaded.predict(make_inputs(model, ["we saw mr Kobu again " * 1000])[:1])) == 1
    Path("empty").touch()
    status, out, _ = cli("predict", labelled_run(model).path, "empty")
    assert (status, out.strip()) == (0, "{}" if get_task_name(model) == "reading" else "")
    with pytest.raises(DataError, match="empty holds no"):
        loaded.evaluate("empty")


def test_passes_the_contract_check(cli, labelled_files, model):
    data = ["dataset=files", f"dataset.train={labelled_files[get_task_name(model), 'valid']}"]
    sizes = ["model.hidden=3", "model.dim=3", "model.spelling_dim=3", "model.character_dim=3"]
    sizes += ["model.layers=1"] * (model == "biaffine_parser")  # the tagger checks a stack
    sizes = [size for size in sizes if has_setting(model, size.partition("=")[0])]
    result = cli("check", f"model={model}", *data, *sizes, "threads=1")
    assert (result.status, result.out.count("ok ")) == (0, 5), result.out + result.err


def test_init_from_adds_new_words_and_keeps_the_weights(labelled_run, labelled_files, model):
    parent, task = labelled_run(model), get_task_name(model)
    path = Path((source := labelled_files[task, "valid"]).name)
    path.write_text(source.read_text().replace("saw", "zap").replace("lives", "zapps"))
    data = [f"dataset.train={path}", f"dataset.valid={labelled_files[task, 'test']}"]
    settings = [f"init_from={parent.path}", "dataset=files", *data, "trainer.max_steps=1"]
    run = nlpexp.train(*settings, "optimizer.lr=1e-30", quiet=True)
    before, after = (nlpexp.load(each).lexicon.words.tokens for each in (parent, run))
    assert after[: len(before)] == before
    assert {"zap", "zapps"} & {*after[len(before) :]}
    assert run.metrics["valid"] == parent.metrics["test"]
    inputs = make_inputs(model, ["we saw it again", "not good it"])
    for one, other in zip(*(nlpexp.load(r).predict(inputs) for r in (parent, run)), strict=True):
        assert_predictions_close(one, other)
    with pytest.raises(RunError, match="do not fit"):
        size = "hidden" if has_setting(model, "model.hidden") else "rows"
        nlpexp.train(*settings, f"model.{size}=17", quiet=True)


@pytest.mark.parametrize("freeze", [True, False])
def test_words_outside_training_keep_their_vectors(train_labelled, model, freeze):
    if not has_setting(model, "embeddings.source"):
        pytest.skip("it has no word vectors")
    Path("vectors.txt").write_text("it 1 0\nin 1 0\nnot -2 0\nzebra 0 1\nyak 0 -1\n")
    settings = ["embeddings.source=vectors.txt", f"embeddings.freeze={freeze}"]
    run = train_labelled(model, *settings, "trainer.max_steps=10")
    loaded = nlpexp.load(run)
    zebra, yak, unknown, unknown_too = (
        loaded.embed_words([word])[0] for word in ("zebra", "yak", "gnu", "elk")
    )
    assert (unknown == unknown_too).all()
    assert np.allclose(zebra - unknown, unknown - yak, atol=1e-5) and zebra[1] > yak[1]
    assert load_saved_weights(run)["embedding.words.weight"].any() != freeze


def test_hub_data_equals_the_same_in_files(train_labelled, model):
    rows = {
        "tagging": lambda *size: [
            {"tokens": [word for word, _ in rows], "ner_tags": [tag for _, tag in rows]}
            for rows in generate_tagged_sentences(*size)
        ],
        "parsing": lambda *size: [
            dict(zip(("tokens", "upos", "head", "deprel"), zip(*rows, strict=True), strict=True))
            for rows in generate_parsed_sentences(*size)
        ],
        "classification": lambda *s: [
            {"text": x, "label": y} for y, x in generate_classified_texts(*s)
        ],
        "reading": lambda *size: [
            qa | {"context": p["context"], "answers": {k: [v] for k, v in qa["answers"][0].items()}}
            for p in generate_squad(*size)["data"][0]["paragraphs"]
            for qa in p["qas"]
        ],
    }[get_task_name(model)]
    Path(f"owner/{model}").mkdir(parents=True)
    for seed, (split, count) in enumerate({"train": 200, "validation": 30, "test": 40}.items()):
        pq.write_table(pa.Table.from_pylist(rows(count, seed)), f"owner/{model}/{split}.parquet")
    settings = ["dataset=hub", f"dataset.id=owner/{model}", "trainer.max_steps=1"]
    run = nlpexp.train(f"model={model}", *settings, quiet=True)
    assert run.metrics["data"] == train_labelled(model, "trainer.max_steps=1").metrics["data"]


def test_holds_out_by_the_split_seed_alone(train_labelled, model):
    def get_validation_facts(*settings):
        run = train_labelled(model, "dataset.valid=null", "trainer.max_steps=1", *settings)
        return run.metrics["data"]["splits"]["valid"]

    assert (
        get_validation_facts()
        == get_validation_facts("seed=5")
        != get_validation_facts("dataset.split_seed=5")
    )


def test_writes_a_page_of_errors(train_labelled, labelled_files, cli, model):
    run, test = (
        train_labelled(model, "trainer.max_steps=1"),
        labelled_files[get_task_name(model), "test"],
    )
    path_with_markup = Path(test.name)
    path_with_markup.write_text(
        test.read_text().replace(" it", " <script>").replace("lives", "<script>")
    )
    if get_task_name(model) in ("tagging", "parsing"):
        path_with_markup.write_text(re.sub(r"\bit(?= O|\t)", "<script>", test.read_text()))
    status, out, _ = cli("evaluate", run.path, path_with_markup, "--json", "--out", "errors.html")
    page = Path("errors.html").read_text()
    assert status == 0 and run.metrics["test"].keys() <= json.loads(out).keys()
    assert "&lt;" in page and not re.search("< ?script", page)
    assert ("Confusion matrix" in page) == (get_task_name(model) != "reading")
    assert "exists" in cli("evaluate", run.path, path_with_markup, "--out", "errors.html").err


def test_data_of_another_kind_is_refused(model):
    with pytest.raises(SettingsError, match="dataset=ptb holds running text"):
        nlpexp.train(f"model={model}", "dataset=ptb", quiet=True)
