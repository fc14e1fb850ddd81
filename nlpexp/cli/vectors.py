"""The `nlpexp vectors` and `nlpexp wordnet` commands. A handler's docstring is its help."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import nlpexp
from nlpexp.cli import (
    AddArgument,
    add_model_encoding_option,
    add_output_options,
    add_trust_code_option,
    check_output_path,
    print_table,
)
from nlpexp.errors import SettingsError
from nlpexp.wordnet import meanings

SOURCE_HELP = "a run directory, or a word2vec, GloVe or fastText file"
CORPUS_HELP = "a text file, directory or glob, or a run directory for its training text"


Handler = Callable[[Namespace], None]


def add_commands(add_parser: Callable[..., ArgumentParser]) -> None:
    """Add the `vectors` and `wordnet` commands, with a subparser action's `add_parser`."""
    add = _add_command(add_parser, "wordnet", print_synsets)
    add("word", metavar="WORD")
    add("--vectors", metavar="SOURCE", help="also print the word's neighbours in these vectors")
    add_model_encoding_option(add, "--encoding")
    add("--folder", metavar="DIR", help="the WordNet directory, which contains data.noun")

    parser = add_parser("vectors", help="query word vectors: neighbours, analogies, plots and more")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_query(names: str, handler: Handler, reads_text: bool = False) -> AddArgument:
        add = _add_command(commands.add_parser, names, handler)
        add("source", metavar="SOURCE", help=SOURCE_HELP)
        add("--limit", type=int, metavar="N", help="use only the N most frequent words")
        add("--remove-top", type=int, metavar="N", help="remove the mean and the top N components")
        add_model_encoding_option(add, *["--encoding"] * (not reads_text))
        add_trust_code_option(add)
        return add

    def add_count_query(name: str, handler: Handler) -> AddArgument:
        add = _add_command(commands.add_parser, name, handler)
        add("corpus", metavar="CORPUS", help=CORPUS_HELP)
        add("--window", type=int, default=5, help="words on each side (default: 5)")
        ramps = ["flat", "linear", "harmonic"]
        add("--ramp", choices=ramps, default="flat", help="how counts are weighted by distance")
        add("--lowercase", action="store_true", default=None, help="ignore letter case")
        add("--encoding", help="encoding of CORPUS (default: utf-8)")
        return add

    add = add_query("neighbours neighbors", print_neighbours)
    add("words", metavar="WORD", nargs="+")
    add("-k", type=int, default=10, help="number of neighbours (default: 10)")

    add = add_query("analogy", print_analogy)
    for name in "abc":
        add(name, metavar=name.upper())
    add("-k", type=int, default=5, help="number of answers (default: 5)")

    add = add_query("evaluate", print_scores, reads_text=True)
    add("files", metavar="FILE", nargs="?", help="a file, directory or glob of pairs or analogies")
    add("--encoding", default="utf-8", help="encoding of FILE (default: utf-8)")
    add("--json", action="store_true", help="print the metrics as JSON")

    add = add_query("plot", write_plot)
    add("words", metavar="WORD", nargs="*", help="default: the 100 most frequent")
    add_output_options(add, metavar="FILE", default="vectors.svg", help="default: vectors.svg")

    add = add_query("projector", write_projector)
    add_output_options(add, metavar="DIR", default="outputs/projector", help="default: %(default)s")

    add = add_query("export", export_vectors)
    add_output_options(add, metavar="FILE", required=True, help="binary with .bin; may end in .gz")

    add = add_query("moved", print_moved_words)
    add("before", metavar="BEFORE", help="the vectors that SOURCE was initialized from")
    add("-k", type=int, default=20, help="number of words (default: 20)")

    add = add_query("senses", print_senses, reads_text=True)
    add("word", metavar="WORD")
    add("--corpus", help=f"{CORPUS_HELP} (default: SOURCE)")
    add("--encoding", help="encoding of the corpus (default: utf-8)")
    add("--senses", type=int, default=2, metavar="N", help="number of senses (default: 2)")

    add = add_count_query("counts", print_counts)
    add("words", metavar="WORD", nargs="*", help="default: the top 12")

    add = add_count_query("ratios", print_ratios)
    add("a", metavar="A")
    add("b", metavar="B")
    add("words", metavar="X", nargs="*", help="default: the most discriminative words")


def _add_command(add_parser: Callable[..., Any], names: str, handler: Handler) -> AddArgument:
    name, *aliases = names.split()
    parser = add_parser(name, aliases=aliases, help=handler.__doc__, description=handler.__doc__)
    parser.set_defaults(handler=handler, parser=parser)
    return parser.add_argument


def print_neighbours(options: Namespace) -> None:
    """print each word's nearest neighbours, by cosine similarity"""
    vectors = _load_vectors(options)
    for word in options.words:
        _print_cosines(f"near {word}", vectors.neighbours(word, options.k))


def print_analogy(options: Namespace) -> None:
    """complete the analogy A : B :: C : ?"""
    a, b, c = options.a, options.b, options.c
    _print_cosines(f"{a} : {b} :: {c} :", _load_vectors(options).analogy(a, b, c, options.k))


def print_scores(options: Namespace) -> None:
    """print analogy accuracy and similarity rank correlation, with coverage"""
    vectors = _load_vectors(options)
    if options.json:
        print(json.dumps(vectors.evaluate(options.files, options.encoding)))
        return
    rows = [["test", "score", "covered", "of", "coverage"]]
    for test in vectors.scores(options.files, options.encoding):
        for part in (test, *test.sections):
            name = part.name if part is test else f"  {part.name}"
            _, value, covered, total, _ = part
            score = "too little covered" if value is None else f"{value:.3f}"
            rows.append([name, score, f"{covered:,}", f"{total:,}", f"{covered / total:.0%}"])
    print_table(rows)


def write_plot(options: Namespace) -> None:
    """write a labelled PCA scatter plot, as SVG"""
    path = check_output_path(options)
    _load_vectors(options).plot(path, options.words)
    print(f"Wrote {path}. Open it in a browser.")


def write_projector(options: Namespace) -> None:
    """write the 10,000 most frequent words, or --limit, for TensorBoard's projector"""
    from nlpexp.experiment.summary import format_path, format_program

    path = check_output_path(options, is_directory=True)
    _load_vectors(options).project(path, options.limit or 10_000)
    print(f"Wrote {path}. Next:\n  {format_program('tensorboard')} --logdir {format_path(path)}")


def export_vectors(options: Namespace) -> None:
    """write the vectors in word2vec's text or binary format"""
    path, vectors = check_output_path(options), _load_vectors(options)
    vectors.save(path)
    print(f"Wrote {len(vectors.words):,} vectors of {vectors.dim} dimensions to {path}.")


def print_moved_words(options: Namespace) -> None:
    """print the words whose vectors fine-tuning changed the most"""
    if options.remove_top is not None:
        raise SettingsError(
            "--remove-top changes the vectors, so it does not apply to this command."
        )
    before = nlpexp.load_vectors(options.before, **_get_load_options(options))
    _print_cosines("moved", _load_vectors(options).moved_from(before, options.k))


def print_senses(options: Namespace) -> None:
    """cluster a word's contexts into senses"""
    if not options.corpus and not Path(options.source, "config.yaml").exists():
        raise SettingsError("SOURCE is not a run, so the contexts need a text. Add --corpus.")
    vectors = _load_vectors(options)
    settings = vectors.tokenizer.settings if vectors.tokenizer else {}
    corpus = _read_corpus(options.corpus or options.source, encoding=options.encoding, **settings)
    result = nlpexp.find_senses(vectors, corpus, options.word, options.senses)
    print(f"{options.word}: {result.uses:,} uses")
    for sense in result.senses:
        print(f"\n{sense.share:4.0%}  {' '.join(near.word for near in sense.neighbours)}")
        print(f"      as in: {sense.example}")
    print(f"\nCosine of the word's vector and the weighted sum of its senses: {result.cosine:.2f}.")


def print_counts(options: Namespace) -> None:
    """print co-occurrence counts"""
    pairs = _count_cooccurrences(options)
    words = options.words or pairs.words[:12]
    rows = (
        [word, *(f"{n:,.2f}".removesuffix(".00") for n in row)]
        for word, row in zip(words, pairs.among(words), strict=True)
    )
    print_table([["", *words], *rows])


def print_ratios(options: Namespace) -> None:
    """print GloVe's ratios P(X | A) / P(X | B)"""
    a, b = options.a, options.b
    rows = [["x", f"P(x|{a})", f"P(x|{b})", "ratio"]]
    for word, p, q, ratio in _count_cooccurrences(options).ratios(a, b, options.words):
        rows.append([word, f"{p:.2e}", f"{q:.2e}", "-" if ratio is None else f"{ratio:.3g}"])
    print_table(rows)


def print_synsets(options: Namespace) -> None:
    """print a word's synonyms and hypernyms in WordNet"""
    synsets = meanings(options.word, options.folder)
    for part_of_speech, group in groupby(synsets, lambda synset: synset.part_of_speech):
        print(part_of_speech)
        for number, synset in enumerate(group, start=1):
            print(f"  {number}. {', '.join(synset.synonyms)}: {synset.definition}")
            if synset.hypernyms:
                print(f"     is a: {' > '.join(synset.hypernyms)}")
    if options.vectors:
        listed = {word.lower() for each in synsets for word in (*each.synonyms, *each.hypernyms)}
        vectors = nlpexp.load_vectors(options.vectors, encoding=options.model_encoding)
        neighbours = vectors.neighbours(options.word)
        print("neighbours in the vectors (* also above)")
        for word, cosine in neighbours:
            print(f"  {cosine:.3f}  {word}{' *' * (word.lower().replace('_', ' ') in listed)}")


def _get_load_options(options: Namespace) -> dict[str, Any]:
    return {"trust_code": options.trust_code, "encoding": options.model_encoding}


def _load_vectors(options: Namespace) -> Any:
    vectors = nlpexp.load_vectors(options.source, limit=options.limit, **_get_load_options(options))
    return vectors if options.remove_top is None else vectors.without_top(options.remove_top)


def _read_corpus(path: str, **settings: Any) -> Any:
    return nlpexp.read_corpus(path, **{k: v for k, v in settings.items() if v is not None})


def _count_cooccurrences(options: Namespace) -> Any:
    corpus = _read_corpus(options.corpus, encoding=options.encoding, lowercase=options.lowercase)
    return nlpexp.Cooccurrences(corpus, options.window, options.ramp)


def _print_cosines(title: str, pairs: Iterable[tuple[str, float]]) -> None:
    print_table([[title, "cosine"], *([f"  {word}", f"{cosine:.3f}"] for word, cosine in pairs)])
