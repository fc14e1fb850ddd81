"""Pretrained Transformer encoders, checked against the `transformers` library on tiny ones."""

import json
import os
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from conftest import (
    HUB_ENVIRONMENT,
    ROOT,
    assert_identical,
    get_task_name,
    load_checkpoint_weights,
    load_saved_weights,
)
from graph_emulation import emulate_gpu
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_encoders import FAMILIES, MAX_LENGTH

import nlpexp
from nlpexp.data.sentences import Sentences
from nlpexp.data.tokenizers import Tokenizer
from nlpexp.errors import Interrupted, RunError, SettingsError
from nlpexp.experiment.composition import Composer, plan_run
from nlpexp.experiment.job import Job
from nlpexp.models import RECIPES
from nlpexp.nn.padding import Bucket
from nlpexp.nn.utils import copy_to_device
from nlpexp.tasks.context import Embeddings
from nlpexp.tasks.labelled import task as labelled_task
from nlpexp.tasks.labelled.lexicon import TextBatch
from nlpexp.tasks.transformer import embedder as embedder_module
from nlpexp.tasks.transformer.embedder import TransformerEmbedder
from nlpexp.tasks.transformer.encoder import load_pretrained_encoder
from nlpexp.tasks.transformer.subwords import arrange_windows, split_example

SENTENCES = [
    ["we", "saw", "mr", "Kobulani", "."],
    ["it"],
    ["not", "good"],
    ["in", "Tonika", "today"],
]


def build_embedder(directory):
    spec, weights = load_pretrained_encoder(Embeddings(transformer=str(directory)))
    embedder = TransformerEmbedder(mock.Mock(encoder=spec, tokenizer=Tokenizer("words", False)))
    embedder.encoder.load_state_dict(weights)
    return embedder.eval()


def collate(embedder, sentences, texts_per_example=1):
    source, rows = Sentences.from_lists(sentences), np.arange(len(sentences))
    batch = TextBatch(source, *source.positions(rows), rows.reshape(-1, texts_per_example))
    return embedder.collate_batch(batch)


@torch.no_grad()
def embed(embedder, sentences, texts_per_example=1):
    inputs = copy_to_device(collate(embedder, sentences, texts_per_example), torch.device("cpu"))
    return embedder(mock.Mock(features=inputs, tokens=range(sum(map(len, sentences)))))


@torch.no_grad()
def embed_with_library(directory, examples):
    """Encode each example's running text alone, and find a word's subwords by their offsets."""
    model = transformers.AutoModel.from_pretrained(directory)
    tokenizer, vectors = transformers.AutoTokenizer.from_pretrained(directory), []
    for texts in examples:
        encoding = tokenizer(*(" " + " ".join(words) for words in texts), return_tensors="pt")
        states = model(**encoding)[0][0]
        spans = list(zip(encoding.sequence_ids(), encoding.encodings[0].offsets, strict=True))
        for text_index, words in enumerate(texts):
            edges = np.cumsum([0, *(len(word) + 1 for word in words)])
            for start, end in pairwise(edges):
                mask = [index == text_index and start < span[1] <= end for index, span in spans]
                vectors.append(states[mask].mean(0))
    return torch.stack(vectors)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_batched_vectors_equal_the_library_on_each_text_and_pair(tiny_encoder, model_type):
    embedder = build_embedder(directory := tiny_encoder(model_type))
    assert (len(collate(embedder, SENTENCES).ids) < len(SENTENCES)) == embedder.packs
    for size in (1, 2):
        examples = [SENTENCES[i : i + size] for i in range(0, len(SENTENCES), size)]
        expected = embed_with_library(directory, examples)
        torch.testing.assert_close(embed(embedder, SENTENCES, size), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta"])
def test_every_word_has_subwords_and_none_is_special(tiny_encoder, model_type):
    embedder = build_embedder(tiny_encoder(model_type))
    words = [
        "\u200b",
        "",
        "\x00",
        "</s>",
        "a<s>b",
        "<pad>",
        "New York",
        "\ud800",
        "你好",
        "ab" * 99,
    ]
    inputs = collate(embedder, [words])
    is_word = inputs.tokens < len(words)
    assert set(inputs.tokens[is_word]) == set(range(len(words)))
    assert not np.isin(inputs.ids[is_word], [0, 1, 2]).any()
    assert (embed(embedder, [words]).norm(dim=1) > 0).all()


@pytest.mark.parametrize(("model_type", "marker"), [("roberta", "Ġ"), ("xlm-roberta", "▁")])
def test_a_word_of_a_script_without_spaces_has_no_start_marker(tiny_encoder, model_type, marker):
    tokenizer = build_embedder(tiny_encoder(model_type)).tokenizer
    subwords = [
        tokenizer.backend.id_to_token(ids[0]) for ids in tokenizer.tokenize(["we", *"你好"])
    ]
    assert [each.startswith(marker) for each in subwords] == [True, False, False]


@pytest.mark.parametrize("model_type", ["roberta", "mpnet"])
def test_long_text_is_read_in_windows_to_its_end(tiny_encoder, model_type):
    embedder, words = build_embedder(tiny_encoder(model_type)), ["we", "saw", "it"] * 100
    size = MAX_LENGTH - 4  # positions start at 2, and a window has two special tokens
    vectors = embed(embedder, [words])
    first, last = embed(embedder, [words[:size]]), embed(embedder, [words[-size:]])
    torch.testing.assert_close(vectors[: size // 2], first[: size // 2], atol=1e-4, rtol=0)
    torch.testing.assert_close(vectors[-size // 2 :], last[-size // 2 :], atol=1e-4, rtol=0)


@settings(deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 200), min_size=1, max_size=2), st.integers(8, 60))
def test_windows_fit_and_own_each_subword_once_with_context(lengths, capacity):
    texts = [(1000 * index, 1000 * index + length) for index, length in enumerate(lengths)]
    windows = split_example(texts, capacity)
    assert all(sum(piece.end - piece.start for piece in each) <= capacity for each in windows)
    for (start, end), pieces in zip(texts, zip(*windows, strict=True), strict=True):
        assert [i for p in pieces for i in range(p.owned_start, p.owned_end)] == [
            *range(start, end)
        ]
        for piece in (piece for piece in pieces if piece.owned_end):
            margin = (piece.end - piece.start) // 8
            assert piece.start == start or piece.owned_start >= piece.start + margin
            assert piece.end == end or piece.owned_end <= piece.end - margin
        assert end - start > capacity // 2 or {p[:2] for p in pieces} == {(start, end)}


@settings(deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 130), min_size=1, max_size=60), st.booleans(), st.booleans())
def test_packed_windows_neither_overlap_nor_cross_rows(lengths, packs, has_bucket):
    lengths = np.array(lengths)
    offsets, (row_count, width) = arrange_windows(lengths, packs, Bucket() if has_bucket else None)
    cells = [i for start, n in zip(offsets, lengths, strict=True) for i in range(start, start + n)]
    assert len(set(cells)) == len(cells) and max(cells) < row_count * width
    assert (offsets % width + lengths <= width).all()


@pytest.fixture(scope="module")
def fine_tune(train_labelled, tiny_encoder):
    def fine_tune(model, *overrides, **options):
        source = [f"embeddings.transformer={tiny_encoder('bert')}"]
        source *= not any(each.startswith("init_from") for each in overrides)
        return train_labelled(model, *source, *overrides, **options)

    return fine_tune


@pytest.mark.parametrize("model", RECIPES)
def test_recipe_learns_and_its_copy_loads_without_the_source(
    fine_tune, tiny_encoder, labelled_files, model
):
    shutil.copytree(tiny_encoder("bert"), "encoder")
    rates = "embeddings.lr=0.003", "optimizer.lr=0.003", "schedule.warmup_steps=10"
    run = fine_tune(model, "embeddings.transformer=encoder", *rates)
    assert run.metrics["test"][run.metrics["goal"]["metric"]] > 0.8
    shutil.rmtree("encoder")
    shutil.move(run.path / "model", "copy")
    assert str(Path.cwd()) not in Path("copy/lexicon.json").read_text("utf-8")
    test_file = labelled_files[get_task_name(model), "test"]
    assert nlpexp.load("copy", device="cpu").evaluate(test_file) == run.metrics["test"]


@pytest.mark.parametrize(
    "overrides",
    [
        "window_ner",
        "lstm_tagger embeddings.freeze=true",
        "lstm_classifier",
        "biaffine_parser",
        "dependency_parser",
        "lstm_reader embeddings.freeze=true",
        "transformer_reader",
    ],
)
def test_resume_is_exact_under_every_head(fine_tune, tiny_encoder, interrupt_at, overrides):
    shutil.copytree(tiny_encoder("roberta"), "encoder")
    overrides = [*overrides.split(), "embeddings.transformer=encoder", "trainer.max_steps=6"]
    expected = fine_tune(*overrides)
    with interrupt_at(3), pytest.raises(Interrupted):
        fine_tune(*overrides, "hydra.run.dir=cut")
    shutil.rmtree("encoder")
    resumed = nlpexp.train("resume=cut", quiet=True)
    assert_identical(load_checkpoint_weights(resumed), load_checkpoint_weights(expected))
    assert resumed.metrics["test"] == expected.metrics["test"]


def test_each_layer_moves_by_its_own_rate_from_the_pretrained_weights(fine_tune, tiny_encoder):
    """Adam's first step changes a weight by the learning rate."""
    rates = "embeddings.lr=0.01", "embeddings.layer_decay=0.5", "optimizer.weight_decay=0"
    run = fine_tune(
        "transformer_tagger",
        *rates,
        "trainer.max_steps=1",
        "schedule=constant",
        "schedule.warmup_steps=0",
    )
    before = safetensors.torch.load_file(tiny_encoder("bert") / "model.safetensors")
    after = load_saved_weights(run)
    for name, lr in {
        "encoder.layer.1.output.dense.weight": 0.01,
        "encoder.layer.0.output.dense.weight": 0.005,
        "embeddings.word_embeddings.weight": 0.0025,
    }.items():
        change = (after[f"embedding.encoder.{name}"] - before[name]).abs().max()
        assert change.item() == pytest.approx(lr, rel=0.01)


def test_frozen_features_are_computed_once_for_all_heads(
    fine_tune, tiny_encoder, labelled_files, monkeypatch, tmp_path
):
    monkeypatch.setenv("NLPEXP_CACHE", str(tmp_path / "cache"))
    overrides = "embeddings.freeze=true", "trainer.max_steps=30"
    first = fine_tune("window_ner", *overrides)
    assert nlpexp.load(first).evaluate(labelled_files["tagging", "test"]) == first.metrics["test"]
    encode = TransformerEmbedder._encode_rows
    with mock.patch.object(
        TransformerEmbedder, "_encode_rows", autospec=True, side_effect=encode
    ) as spy:
        second = fine_tune("lstm_tagger", *overrides)
    assert spy.call_count <= 2  # the sample predictions in TensorBoard
    pretrained = safetensors.torch.load_file(tiny_encoder("bert") / "model.safetensors")
    name = "encoder.layer.0.output.dense.weight"
    assert load_saved_weights(second)[f"embedding.encoder.{name}"].equal(pretrained[name])


def test_init_from_continues_the_recipe_and_its_weights(fine_tune, labelled_run, labelled_files):
    parent = fine_tune("transformer_tagger", "trainer.max_steps=5")
    data = "dataset=files", f"dataset.train={labelled_files['tagging', 'test']}"
    overrides = "trainer.max_steps=1", "optimizer.lr=1e-12", "embeddings.lr=1e-12"
    child = nlpexp.train(f"init_from={parent.path}", *data, *overrides, quiet=True)
    assert "model: transformer_tagger" in (child.path / "config.yaml").read_text()
    torch.testing.assert_close(load_saved_weights(child), load_saved_weights(parent))
    with pytest.raises(RunError, match="no word vectors: its pretrained Transformer"):
        nlpexp.load_vectors(parent.path)
    with pytest.raises(SettingsError, match="has no pretrained Transformer"):
        fine_tune("transformer_tagger", f"init_from={labelled_run('lstm_tagger').path}")


def test_repeat_loads_the_recorded_commit(fine_tune, tiny_encoder, monkeypatch, cli):
    spec, weights = load_pretrained_encoder(Embeddings(transformer=str(tiny_encoder("bert"))))
    load = mock.Mock(return_value=(spec.model_copy(update={"commit": "ab" * 20}), weights))
    monkeypatch.setattr(embedder_module, "load_pretrained_encoder", load)
    run = fine_tune("transformer_tagger", "embeddings.transformer=a/b", "trainer.max_steps=1")
    assert cli("repeat", run.path).status == 0
    assert [call.args[0].revision for call in load.call_args_list] == [None, "ab" * 20]
    child = fine_tune("transformer_tagger", f"init_from={run.path}", "trainer.max_steps=1")
    assert cli("repeat", child.path).status == 0


@pytest.fixture
def build_task(labelled_files, tiny_encoder):
    def build_task(model, *overrides):
        shutil.copytree(tiny_encoder("bert"), "encoder", dirs_exist_ok=True)
        edit_config("encoder", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        data = "dataset=files", f"dataset.train={labelled_files[get_task_name(model), 'valid']}"
        fixed = "embeddings.transformer=encoder", "model.dropout=0", "trainer.precision=fp32"
        # Adam would magnify rounding errors in gradients that are 0.
        fixed += "optimizer=sgd", "optimizer.lr=0.1", "embeddings.lr=0.1", "trainer.batch_size=8"
        torch.manual_seed(0)
        overrides = [f"model={model}", *data, *fixed, "device=cpu", *overrides]
        return Job(plan_run(Composer(), overrides)).task

    return build_task


def take_steps(task):
    task.model.double()  # in float32, a rounding error can move a unit across leaky ReLU's kink
    for batch in [*task.batches(0)] * 2:
        task.learner.step(batch, 1.0)
    return task.learner.weights()


@pytest.mark.parametrize("model", RECIPES)
def test_padding_to_buckets_and_replay_change_no_update(build_task, monkeypatch, model):
    expected = take_steps(build_task(model))
    emulate_gpu(monkeypatch)
    actual = take_steps(task := build_task(model))
    assert task.learner.runner.graphs
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_memory_limits_change_no_update(build_task, monkeypatch):
    expected = take_steps(build_task("transformer_reader"))
    monkeypatch.setattr(labelled_task, "MAX_TRAINING_WORDS", 40)
    monkeypatch.setattr(embedder_module, "MAX_STORED_SUBWORDS", 50)
    task = build_task("transformer_reader")
    assert len(task.batches(0)[0].split(1)) > 1
    torch.testing.assert_close(take_steps(task), expected, atol=1e-4, rtol=0)


def edit_config(directory, name="config.json", **changes):
    path = Path(directory, name)
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def test_code_that_an_encoder_names_is_never_run(fine_tune, tiny_encoder):
    shutil.copytree(tiny_encoder("bert"), "encoder")
    Path("encoder/custom.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    code = {"auto_map": {"AutoModel": "custom.Model", "AutoConfig": "custom.Config"}}
    code |= {"attn_implementation": "owner/kernel", "_attn_implementation": "owner/kernel"}
    edit_config("encoder", **code)
    edit_config("encoder", "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.T"]})
    run = fine_tune("transformer_tagger", "embeddings.transformer=encoder", "trainer.max_steps=1")
    spec = json.loads((run.path / "model/lexicon.json").read_bytes())["encoder"]
    edit_config(run.path, "model/lexicon.json", encoder=spec | {"config": spec["config"] | code})
    assert nlpexp.load(run).model.embedding.encoder.config._attn_implementation == "sdpa"
    edit_config("encoder", model_type="custom")
    with pytest.raises(SettingsError, match="needs its own code"):
        fine_tune("transformer_tagger", "embeddings.transformer=encoder")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: os.remove("encoder/config.json"), "has no config.json"),
        (lambda: Path("encoder/lexicon.json").touch(), "a model of nlpexp.*init_from"),
        (lambda: os.remove("encoder/model.safetensors"), "Cannot load"),
        (lambda: os.truncate("encoder/model.safetensors", 999), "Cannot load"),
        (lambda: [path.unlink() for path in Path("encoder").glob("tok*")], "no tokenizer.json"),
        (lambda: edit_config("encoder", num_hidden_layers=3), "lacks the weight"),
        (lambda: edit_config("encoder", is_encoder_decoder=True), "not a text encoder"),
    ],
)
def test_an_incomplete_directory_is_an_error(tiny_encoder, damage, message):
    shutil.copytree(tiny_encoder("bert"), "encoder")
    damage()
    with pytest.raises(SettingsError, match=message):
        load_pretrained_encoder(Embeddings(transformer="encoder"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=transformer_tagger embeddings.transformer=nobody/nothing", "the id.*the network"),
        ("model=transformer_tagger embeddings.transformer=./missing", "has no config.json"),
        ("model=transformer_tagger model.dim=8", "model.dim does not apply"),
        ("model=transformer_tagger model.hidden=8", "model.hidden does not apply"),
        ("model=transformer_tagger embeddings.source=a.txt", "embeddings.source does not apply"),
        ("model=transformer_tagger embeddings.freeze=true embeddings.lr=0.1", "lr does not apply"),
        ("model=window_ner embeddings.transformer=TINY embeddings.revision=v1", "a directory"),
        ("model=window_ner embeddings.lr=0.1", "needs an encoder"),
        ("model=lstm_lm +embeddings.transformer=a/b", "does not apply to model=lstm_lm"),
        ("model=window_ner embeddings.transformer=TINY embeddings.max_length=99", "at most 40"),
        ("model=window_ner embeddings.transformer=TINY embeddings.max_length=5", "at least 11"),
    ],
)
def test_a_bad_setting_is_an_error_and_leaves_no_run(tiny_encoder, overrides, message):
    with pytest.raises(SettingsError, match=message):
        nlpexp.train(*overrides.replace("TINY", str(tiny_encoder("bert"))).split(), quiet=True)
    assert not Path("outputs").exists()


def test_a_real_encoder_from_the_hub_classifies_sentiment():
    """In a subprocess, since the hub's client reads its environment once."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | HUB_ENVIRONMENT
    overrides = [
        "model=transformer_classifier",
        f"embeddings.transformer={name}",
        "hydra.run.dir=run",
    ]
    Path("train.txt").write_text(
        "".join(
            f"{label} the {noun} was {word}\n"
            for label, words in {
                "pos": "good great superb lovely",
                "neg": "bad awful boring poor",
            }.items()
            for word in words.split()
            for noun in ("film", "plot", "food", "book")
        )
    )
    overrides += [
        "dataset=files",
        "dataset.train=train.txt",
        "trainer.max_steps=12",
        "schedule.warmup_steps=2",
    ]
    command = [sys.executable, ROOT / "train.py", *overrides]
    result = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
    if "and the network" in result.stderr:
        pytest.skip(f"{name} cannot be downloaded")
    assert result.returncode == 0, result.stderr
    unseen = [
        "the music was wonderful",
        "the music was terrible",
        "an excellent hotel",
        "a horrible hotel",
    ]
    assert [each.label for each in nlpexp.load("run").predict(unseen)] == ["pos", "neg"] * 2


@pytest.mark.parametrize("freeze", ["false", "true"])
def test_a_model_on_an_encoder_passes_nlpexp_check(cli, tiny_encoder, labelled_files, freeze):
    data = "dataset=files", f"dataset.train={labelled_files['classification', 'valid']}"
    encoder = f"embeddings.transformer={tiny_encoder('roberta')}", f"embeddings.freeze={freeze}"
    result = cli("check", "model=transformer_classifier", *data, *encoder)
    assert result.status == 0, result.out + result.err
