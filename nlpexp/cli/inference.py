"""Handlers of the commands that use a saved model, such as `evaluate`, `predict` and `parse`."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import nlpexp
from nlpexp.cli import (
    check_extension,
    check_output_path,
    print_metrics,
    print_table,
    reject_options,
)
from nlpexp.cli.predictions import TABLE_TASKS, write_prediction_table
from nlpexp.data.formats.predictions import PREDICTION_FORMATS
from nlpexp.data.formats.text import find_files
from nlpexp.data.sources import FileText
from nlpexp.errors import DataError, RunError, SettingsError
from nlpexp.experiment.logs import log_to_console
from nlpexp.experiment.run_splits import list_data_files, score_split
from nlpexp.loading import load, load_language_model, read_task_name
from nlpexp.tasks import get_example_kind
from nlpexp.tasks.inputs import read_raw_texts
from nlpexp.tasks.labelled.report import (
    ERROR_FORMATS,
    AnnotatedText,
    build_score_tables,
    format_colored,
    format_errors,
    format_html,
)
from nlpexp.tasks.parsing.tree import build_trees
from nlpexp.utils.files import write_bytes
from nlpexp.utils.formatting import render_page

LABEL_OPTIONS = ("tag_column", "label_column", "out")
FILE_OPTIONS = ("column", "tag_column", "label_column", "cache", "dynamic", "mix")
PARSER_OPTIONS = ("tagger", "beam", "decoder")
PREDICT_OPTION_TASKS = {
    **dict.fromkeys(("raw", "keep_lines", "format"), ("tagging", "parsing")),
    **dict.fromkeys((*PARSER_OPTIONS, "constrained"), ("parsing",)),
    "closed_vocabulary": ("language_model", "ngrams"),
    "out": TABLE_TASKS,
}
MAX_PRINTED_WORDS = 8  # of a transition parser's stack, and of its buffer


def evaluate_file(options: Namespace) -> None:
    """Run `nlpexp evaluate`."""
    if (options.file is None) == (options.split is None):
        raise SettingsError("Give either FILE, or --split train, valid or test.")
    if options.split:
        subject = "--split, which reads the data as training did"
        reject_options(options, FILE_OPTIONS, subject)
        if options.encoding != "utf-8":
            raise SettingsError(f"--encoding does not apply to {subject}.")
    input_options = {"encoding": options.encoding, "column": options.column}
    methods = {name: getattr(options, name) for name in ("dynamic", "cache", "mix")}
    if (task := read_task_name(options.run)) != "parsing":
        reject_options(options, PARSER_OPTIONS)
    if any(methods.values()):
        reject_options(options, LABEL_OPTIONS, "a language model")
        settings = _get_load_options(options) | methods | input_options
        settings |= {"valid": options.valid, "model_encoding": options.model_encoding}
        with log_to_console(stream=sys.stderr):
            metrics = nlpexp.evaluate_adaptive(options.run, options.file, **settings)
    elif options.valid:
        raise SettingsError("--valid applies only with --cache, --dynamic or --mix.")
    elif get_example_kind(task):
        _print_report(_load_model(options), options)
        return
    else:
        reject_options(options, LABEL_OPTIONS, "a model without labels")
        model = _load_model(options)
        if options.split:
            metrics = score_split(options.run, model, options.split)
        else:
            metrics = model.evaluate(options.file, **input_options)
    if options.json:
        print(json.dumps(metrics))
    else:
        print_metrics(metrics)


def predict_file(options: Namespace) -> None:
    """Run `nlpexp predict`."""
    paths = [None] if options.file == "-" else find_files(Path(options.file))
    file = FileText(paths, options.encoding, options.column)
    task = read_task_name(options.run)
    reject_options(
        options, [name for name, tasks in PREDICT_OPTION_TASKS.items() if task not in tasks]
    )
    if options.out is not None:
        reject_options(options, ["format", "constrained"], "--out, whose extension sets the format")
        check_extension(Path(options.out), PREDICTION_FORMATS)
        path = check_output_path(options, inputs=paths)
        write_prediction_table(_load_model(options), task, file, path, options)
        return
    if not options.raw:
        reject_options(options, ["keep_lines"], "column files, only with --raw")
    model = _load_model(options)
    if task == "parsing":
        sys.stdout.writelines(_format_parses(model, file, options))
    elif options.raw:
        sys.stdout.writelines(_format_entities(model, file, options))
    elif options.closed_vocabulary:
        sys.stdout.writelines(model.predict_file(file, closed_vocabulary=True))
    else:
        reject_options(options, ["format"], "column files, only with --raw")
        sys.stdout.writelines(model.predict_file(file))


def suggest_words(options: Namespace) -> None:
    """Run `nlpexp suggest`."""
    model = load_language_model(options.run, **_get_load_options(options))
    _warn_of_unknown_words(model, text := " ".join(options.text))
    print_table([[_quote_token(word), f"{p:.4f}"] for word, p in model.next_words(text, options.k)])


def generate_text(options: Namespace) -> None:
    """Run `nlpexp generate`."""
    model = load_language_model(options.run, **_get_load_options(options))
    _warn_of_unknown_words(model, options.prompt)
    names = ("tokens", "temperature", "top_k", "top_p", "seed")
    settings = {name: value for name in names if (value := getattr(options, name)) is not None}
    print(model.generate(options.prompt, **settings))


def parse_text(options: Namespace) -> None:
    """Run `nlpexp parse`."""
    if path := options.out and check_output_path(options):
        check_extension(path, [".svg"])
    if read_task_name(options.run) != "parsing":
        raise RunError(f"{options.run} holds no parser. Try nlpexp predict.")
    parser = _load_model(options)
    sentences = parser.split(" ".join(options.text)) or [[]]
    if path and len(sentences) > 1:
        raise SettingsError(
            f"--out draws one sentence, and TEXT has {len(sentences)}. For a page of trees, use "
            "nlpexp predict RUN --raw --format html."
        )
    if options.tags:
        sentences = _attach_tags(sentences, options.tags.split(), parser)
    elif parser.tag_source == "gold":
        raise SettingsError(
            "This parser reads parts of speech. Add --tagger RUN, with an lstm_tagger trained on "
            "the same treebank, or give them as --tags 'NOUN VERB ...'."
        )
    for index, tree in enumerate(parser.predict(sentences)):
        print(end="\n" if index else "")
        _print_parse(parser, sentences[index], tree, options.steps)
    if path:
        write_bytes(path, tree.svg().encode())
        print(f"Wrote {path}")


def explain_ngrams(options: Namespace) -> None:
    """Run `nlpexp ngram explain`."""
    model, text = _load_ngram_model(options), " ".join(options.text)
    _warn_of_unknown_words(model, text)
    has_counts = bool(model.model.trie.counts[0])  # an ARPA file has none
    rows = [["", "context", "with the word", "adjusted", "back-off", "probability"]]
    for entry in model.explain(text):
        context = " ".join(map(_quote_token, entry.context))
        counts = entry.context_count, entry.count, entry.adjusted_count
        row = [f"p({_quote_token(entry.word)}{' | ' * bool(context)}{context})"]
        row += [f"{count:,}" * has_counts for count in counts]
        rows.append([*row, f"{entry.weight:.4g}", f"{entry.probability:.4g}"])
    print_table(rows)


def export_ngrams(options: Namespace) -> None:
    """Run `nlpexp ngram export`."""
    path = check_output_path(options)
    _load_ngram_model(options).save_arpa(path)
    print(f"Wrote {path}")


def _get_load_options(options: Namespace) -> dict[str, Any]:
    names = {"device": "device", "trust_code": "trust_code", "encoding": "model_encoding"}
    return {parameter: getattr(options, name) for parameter, name in names.items()}


def _load_model(options: Namespace) -> Any:
    model = load(options.run, **_get_load_options(options))
    if read_task_name(options.run) != "parsing":
        return model
    tagger = options.tagger and load(options.tagger, **_get_load_options(options))
    return model.using(tagger, options.beam, options.decoder)


def _load_ngram_model(options: Namespace) -> Any:
    if read_task_name(options.run) != "ngrams":
        raise RunError(f"{options.run} holds no n-gram model. Train one with model=ngram_lm.")
    return load(options.run, encoding=options.model_encoding)


def _quote_token(token: str) -> str:
    """Return `token`, quoted and escaped if it is white space or has a control character."""
    return token if token.isprintable() and token.strip() else repr(token)


def _warn_of_unknown_words(language_model: Any, text: str) -> None:
    if unknown := " ".join(map(_quote_token, language_model.unknown_words(text))):
        print(f"Not in the vocabulary, so read as <unk>: {unknown}", file=sys.stderr)


def _print_report(model: Any, options: Namespace) -> None:
    """Evaluate a model of labelled data: print its scores, and write its errors to `--out`."""
    path = None
    if options.out:
        inputs = list_data_files(options.run) if options.split else find_files(options.file)
        path = check_output_path(options, inputs=inputs)
    extension = check_extension(path, ERROR_FORMATS) if path else ""
    if options.split:
        report = score_split(options.run, model, options.split)
    else:
        columns = {n: getattr(options, n) for n in ("column", "tag_column", "label_column")}
        report = model.report(options.file, options.encoding, **columns)
    if path:
        title = options.file or f"{options.run}: {options.split} split"
        content = format_errors(report, title, extension)
        write_bytes(path, content.encode(errors="backslashreplace"))
    if options.json:
        breakdowns = {
            title: {name: score._asdict() for name, score in scores.items()}
            for title, scores in report.breakdowns.items()
        }
        print(json.dumps(report.metrics | report.conditions | breakdowns))
        return
    for table in build_score_tables(report):
        print_table(table)
        print()
    print_metrics(report.metrics, report.conditions)
    if path:
        print(f"Wrote {path}")


def _format_entities(tagger: Any, file: FileText, options: Namespace) -> Iterator[str]:
    """Yield the entities of each raw text in `file`, in the format of `--format`."""
    has_color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    name = options.format or ("color" if has_color else "json")
    if name not in ("json", "color", "html"):
        raise SettingsError(f"--format {name} does not apply to a tagger. Use json, color or html.")
    batches = read_raw_texts(tagger.with_column(file), options.keep_lines)
    pairs = (pair for texts in batches for pair in zip(texts, tagger.predict(texts), strict=True))
    if name == "json":
        rows = ({"text": text, "entities": [e._asdict() for e in spans]} for text, spans in pairs)
        return (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    texts = (
        AnnotatedText(text, [(e.start, e.end, e.label) for e in spans]) for text, spans in pairs
    )
    if name == "html":
        return render_page(str(file), (f'<p dir="auto">{format_html(text)}</p>' for text in texts))
    return (format_colored(text, tagger.labels.names) + "\n" for text in texts)


def _format_parses(parser: Any, file: FileText, options: Namespace) -> Iterator[str]:
    """Yield the trees of the sentences in `file`, in the format of `--format`."""
    if (name := options.format) in ("json", "color"):
        raise SettingsError(
            f"--format {name} does not apply to a parser. Use conllu, tree or html."
        )
    if options.raw:
        reject_options(options, ["constrained"], "raw text, only to CoNLL-U")
        chunks = parser.parse_raw(read_raw_texts(file, options.keep_lines))
    else:
        chunks = parser.parse_file(file, options.constrained)
    trees = (tree for _, parsed in chunks for tree in build_trees(parsed))
    if name == "html":
        return render_page(str(file), (f"<figure>{tree.svg()}</figure>" for tree in trees))
    if name == "tree":
        return (f"{tree}\n\n" for tree in trees)
    return (parser.format_conllu(*chunk) for chunk in chunks)


def _attach_tags(sentences: list[list[str]], tags: list[str], parser: Any) -> list[list[Any]]:
    """Return `sentences` as lists of (word, tag) pairs, with `tags` covering all their words."""
    if parser.tag_source != "gold":
        raise SettingsError("--tags applies to a parser that reads tags, and has no --tagger.")
    words = [*chain.from_iterable(sentences)]
    if len(tags) != len(words) or not {*tags} <= {*parser.labels.tags}:
        raise DataError(
            f"--tags needs one tag for each of these {len(words)} words: {' '.join(words)}\n"
            f"The tags are: {' '.join(parser.labels.tags)}"
        )
    pairs = zip(words, tags, strict=True)
    return [list(islice(pairs, len(sentence))) for sentence in sentences]


def _print_parse(parser: Any, sentence: list[Any], tree: Any, with_transitions: bool) -> None:
    def truncate(words: list[str]) -> list[str]:
        return words[:MAX_PRINTED_WORDS] + ["…"] * (len(words) > MAX_PRINTED_WORDS)

    candidates = parser.heads(sentence)
    if with_transitions:
        rows = [
            [" ".join(truncate(stack[::-1])[::-1]), " ".join(truncate(buffer)), transition]
            for stack, buffer, transition in parser.transitions(sentence)
        ]
        print_table([["stack", "buffer", "move"], *rows], left=3)
        print()
    print(tree, end="\n\n")
    names = ["ROOT", *(f"{number} {word.text}" for number, word in enumerate(tree, start=1))]
    rows = [
        [name * (not rank), names[candidate.head], candidate.label, f"{candidate.probability:.2f}"]
        for name, word_candidates in zip(names[1:], candidates, strict=True)
        for rank, candidate in enumerate(word_candidates)
    ]
    print_table([["word", "head", "label", "probability"], *rows], left=3)
