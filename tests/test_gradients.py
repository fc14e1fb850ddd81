import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from conftest import list_models

import nlpexp
from nlpexp.analysis.language_models import compute_gradient_norms
from nlpexp.nn.gradcheck import check_gradients
from nlpexp.tasks.language_model.model import LanguageModel

OWN_MODEL = """
import torch
from torch import nn
from nlpexp.nn.softmax import WordSoftmax
from nlpexp.tasks.language_model.model import LanguageModel

class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.x, ctx.factor = x, factor
        return x**3

    @staticmethod
    def backward(ctx, d):
        return d * ctx.factor * ctx.x**2, None

class Own(LanguageModel):
    def __init__(self, vocabulary, *, dim: int, factor: float):
        super().__init__()
        self.embedding, self.factor = nn.Embedding(len(vocabulary), dim), factor
        self.before, self.after = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.softmax = WordSoftmax(nn.Embedding(len(vocabulary), dim), vocabulary.counts)

    def forward(self, tokens, state):
        return self.after(Cube.apply(self.before(self.embedding(tokens)) / 3, self.factor)), ()
"""
OWN_YAML = """# @package _global_
defaults: [/task: language_model, _self_]
model: {_target_: own_cube.Own, dim: 4, factor: 3.0}
"""


@pytest.mark.parametrize(
    "settings",
    [
        *(f"model={model} model.dropout=0.2" for model in list_models("language_model")),
        "model=rnn_lm model.activation=hard_tanh model.hidden=9 model.layers=2",
        "experiment=irnn dataset.context=line",
        "model.softmax=sampled model.samples=4 model.activation_penalty=2 model.temporal_penalty=1",
    ],
)
def test_gradcheck_passes_every_language_model(cli, small_overrides, settings):
    checked = cli("gradcheck", *small_overrides, *settings.split())
    assert checked.status == 0, checked.out
    assert "embedding.weight" in checked.out and not Path("outputs").exists()


@pytest.mark.parametrize("model", ["word2vec", "word2vec model.architecture=cbow", "glove"])
def test_gradcheck_passes_word_vectors(cli, topic_corpus, model):
    data = ["dataset=files", f"dataset.train={topic_corpus}", "model.dim=6"]
    checked = cli("gradcheck", *f"model={model}".split(), *data)
    assert checked.status == 0, checked.out


def test_gradcheck_catches_a_backward_pass_that_is_off_by_a_thousandth(
    cli, small_overrides, monkeypatch
):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("mine/model").mkdir(parents=True)
    Path("mine/own_cube.py").write_text(OWN_MODEL)
    Path("mine/model/own.yaml").write_text(OWN_YAML)
    command = ["gradcheck", "--config-dir", "mine", *small_overrides, "model=own"]
    assert cli(*command).status == 0
    wrong = cli(*command, "model.factor=3.003")
    assert wrong.status == 1
    assert wrong.err.endswith("for: embedding.weight, before.weight, before.bias.\n")


def test_gradcheck_catches_a_gradient_missing_from_one_row_of_a_large_table():
    table = torch.nn.Embedding(5000, 8).double()
    (check,) = check_gradients(
        table, lambda: table.weight[7].sum() + table.weight[9].sum().detach()
    )
    assert not check.passed


def test_gradcheck_has_nothing_to_check_in_counts(cli):
    assert "no gradients" in cli("gradcheck", "model=ngram_lm").err


def test_the_gradient_of_a_leaky_sum_falls_by_its_factor(trained_run, corpus):
    lm = nlpexp.load(trained_run, device="cpu")

    class Leaky(LanguageModel):
        def forward(self, tokens, state):
            h = [0]
            for x in self.embedding(tokens):
                h.append(0.5 * h[-1] + x)
            return torch.stack(h[1:]), ()

    model = Leaky()
    model.embedding, model.softmax = lm.model.embedding, lm.model.softmax
    norms = compute_gradient_norms(model.eval(), lm.read(corpus / "test.txt"), 200)
    assert norms == pytest.approx([0.5**n for n in range(200)], rel=1e-9, abs=0)


def test_gradients_plots_runs_side_by_side(cli, train, trained_run):
    shutil.move(train("model=window_lm", "model.window=3", "trainer.max_steps=5").path, "$a_{$")
    command = ["gradients", trained_run.path, "$a_{$", "--distance=8", "--json"]
    recurrent, window = json.loads(cli(*command).out).values()
    assert all(recurrent) and all(window[:3]) and not any(window[3:])
    assert Path("gradients.png").read_bytes().startswith(b"\x89PNG")
    assert "--force" in cli(*command).err
    assert "needs 1021 tokens" in cli(*command, "--force", "--distance=1000").err


CONVOLUTION_MODEL = """
from torch import nn
from nlpexp.tasks.tagging.model import TaggerModel

class Convolution(TaggerModel):
    def __init__(self, lexicon, tags, *, layers: int, **shared):
        super().__init__(lexicon, tags, **shared)
        sizes = [self.embedding.size] + [len(tags.tags)] * layers
        pairs = zip(sizes, sizes[1:])
        self.layers = nn.Sequential(*(nn.Conv1d(*pair, 3, padding=1) for pair in pairs))

    def forward(self, words):
        x = words.layout.pad(self.embed(words)).permute(1, 2, 0)
        return words.layout.unpad(self.layers(x).permute(2, 0, 1))
"""


def test_gradcheck_catches_padding_that_reaches_a_prediction(cli, monkeypatch):
    """Zeros pad one convolution correctly. A second reads the first one's output on padding."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("mine/model").mkdir(parents=True)
    Path("mine/own_convolution.py").write_text(CONVOLUTION_MODEL)
    Path("mine/model/own.yaml").write_text(
        "# @package _global_\ndefaults: [/task: tagging, _self_]\n"
        "model: {_target_: own_convolution.Convolution, layers: 1, dim: 4, spelling_dim: 0}\n"
    )
    command = ["gradcheck", "--config-dir", "mine", "model=own", "dataset=entities_sample"]
    assert "same loss alone as in a batch" in cli(*command).out
    outcome = cli(*command, "model.layers=2")
    assert outcome.status == 1 and "depends on the rest of its batch" in outcome.err
