"""The manual's examples as printed, but with short runs, and samples in place of named sets."""

import importlib
import inspect
import io
import pkgutil
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from conftest import ROOT, generate_sentences
from labelled_data import FILES

import nlpexp
from nlpexp.data.download import ensure_wikipedia_sample
from nlpexp.utils.files import compressed_write

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Their examples take hours, or have their own tests.
SKIPPED_PAGES = (
    "callbacks.md",
    "results.md",
    "tasks.md",
    "tickets.md",
    "clusters.md",
    "gpu.md",
    "extending.md",
    "architecture.md",
)
SKIPPED_PROGRAMS = ("make", "source", "tensorboard", "pip")
SUBSTITUTIONS = {
    "dataset=ptb": "dataset=files dataset.train=more.txt",
    "dataset=conll2003": "dataset=entities_sample",
    "dataset=ud_ewt": "dataset=treebank_sample",
    "dataset=ud dataset.treebank=Finnish-TDT": "dataset=treebank_sample",
    "dataset=sst2": "dataset=sentiment_sample",
    "dataset=squad": "dataset=questions_sample",
    "embeddings.corpus=corpus.txt": "embeddings.corpus=paragraphs.txt",
    "OTHER_RUN": "outputs/my-run",
    "RUN_A RUN_B RUN_C": "outputs/my-run outputs/my-run/model",
    "RUN": "outputs/my-run",
    "FILE": "test.txt",
}


def limit_steps(settings):
    others = [each for each in settings if not each.startswith("trainer.max_")]
    return [*others, "trainer.max_steps=3"]


def write_example_files(page):
    lines = ensure_wikipedia_sample().read_text("utf-8").splitlines()
    corpus = "\n".join([*lines[:200], *[line for line in lines if " bank " in line] * 2])
    corpus += "\nI like ice , and I enjoy solid water , steam , fashion and gas" * 5
    tagged, trees, questions = (FILES[t][1](40) for t in ("tagging", "parsing", "reading"))
    files = {
        "corpus.txt corpus.txt.gz books/a/b.txt": corpus,
        "paragraphs.txt": "\n".join(lines[:15]),
        "more.txt held-out.txt text.txt": generate_sentences(80),
        "test.txt dev.txt": generate_sentences(1),
        "test.nbest dev.nbest": "0 ||| the cat purrs ||| -1\n0 ||| the cat moos ||| -2\n",
        "reviews.csv": "stars,body\n" + re.sub("(?m)^the ", "5,", generate_sentences(80)),
        "ag_news.csv": "".join(f"{n % 4},Title,Report {n}\n" for n in range(80)),
        "train.conll words.conll": tagged,
        "test.conll": FILES["tagging"][1](40, 1),
        "train.conllu test.conllu words.conllu": trees,
        "questions.json": questions,
        "topics.csv": "text,labels\n"
        + "".join(f"{'a ' * n},login;{n % 2}\n" for n in range(1, 30)),
        "scores.csv": "text,score\n" + "".join(f"{'a ' * n},{n / 2}\n" for n in range(1, 30)),
        "pairs.tsv": "premise\thypothesis\tlabel\n"
        + "".join(f"{'a ' * n}\tb\t{n % 2}\n" for n in range(1, 30)),
        "glove.6B.100d.txt": "the 1 0\nin 0 1\nof 1 1\n",
        "my_pairs.tsv": "water\triver\t8\nwar\tarmy\t7\nwater\tarmy\t1\n",
    }
    for names, content in files.items():
        for path in map(Path, names.split()):
            with compressed_write(path) as file:
                file.write(content.encode())
    if re.search("outputs/my-run|RUN FILE", page) and "dir=outputs/my-run" not in page:
        settings = ["dataset=files", "dataset.train=more.txt", "hydra.run.dir=outputs/my-run"]
        nlpexp.train(*settings, "trainer.max_steps=2", quiet=True)


def run_command(line, cli, monkeypatch, tiny_encoder):
    if "transformer_" in line.replace("transformer_lm", "") or "embeddings.transformer" in line:
        line = re.sub(r" embeddings.transformer=\S+|  +#.*", "", line)
        line += f" embeddings.transformer={tiny_encoder('bert')}"
    for name, substitute in SUBSTITUTIONS.items():
        line = line.replace(name, substitute)
    words = shlex.split(re.sub("^python train.py", "nlpexp train", line), comments=True)
    if not words or words[0] in SKIPPED_PROGRAMS:
        return
    if words[0] == "echo":
        _, text, _, *words = words
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    program, *arguments = words[: words.index(">")] if ">" in words else words
    if program == "python":
        monkeypatch.setattr(sys, "argv", arguments)
        runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
        return
    assert program == "nlpexp"
    result = cli(*limit_steps(arguments) if arguments[0] in ("train", "search") else arguments)
    assert result.status == 0, f"{line}\n{result.out}{result.err}"


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name not in SKIPPED_PAGES], ids=lambda p: p.name
)
def test_examples_run(page, cli, shorten_wikipedia_sample, monkeypatch, tiny_encoder):
    text = page.read_text("utf-8")
    if "nlpexp wordnet" in text and not Path("/usr/share/wordnet").exists():
        text = re.sub("nlpexp wordnet.*", "", text)
    blocks = re.findall(r"```(sh|console|python)\n(.*?)```", text, re.DOTALL)
    write_example_files(text)
    words = sorted(set(re.findall("[a-z]+", str(blocks).replace("\\n", " ").lower())))
    if "vectors senses" not in text:  # which needs the whole sample
        shorten_wikipedia_sample(*(" ".join(words[n:] + words[:n]) for n in range(8)))
    train = nlpexp.train
    monkeypatch.setattr(
        nlpexp, "train", lambda *settings, **options: train(*limit_steps(settings), **options)
    )
    monkeypatch.setattr(sys, "path", sys.path.copy())
    variables = {}
    for language, block in blocks:
        if language == "python":
            exec(block, variables)
            continue
        lines = block.replace("\\\n", "").splitlines()
        for line in lines if language == "sh" else [lines[0].removeprefix("$ ")]:
            run_command(line, cli, monkeypatch, tiny_encoder)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]


def test_api_reference_lists_every_public_name():
    listed = re.findall(r"^::: nlpexp\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(nlpexp.__all__)


def test_public_methods_have_or_inherit_a_docstring():
    undocumented = []
    for _, module, _ in pkgutil.walk_packages(nlpexp.__path__, "nlpexp."):
        members = {} if module.endswith("__main__") else vars(importlib.import_module(module))
        for cls in members.values():
            if inspect.isclass(cls) and cls.__module__ == module and cls.__name__[0] != "_":
                methods = inspect.getmembers(cls, inspect.isroutine)
                undocumented += [
                    f"{module}.{cls.__name__}.{name}"
                    for name, method in methods
                    if name in vars(cls) and name[0] != "_" and not inspect.getdoc(method)
                ]
    assert not undocumented, "\n".join(undocumented)
