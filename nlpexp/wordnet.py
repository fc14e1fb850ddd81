"""Word lookup in WordNet (Miller 1995), through NLTK."""

import io
import os
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from nlpexp.errors import DataError, import_extra, make_unknown_word_error

_DEBIAN_DIRECTORY = "/usr/share/wordnet"
_PARTS_OF_SPEECH = {"n": "noun", "v": "verb", "a": "adjective", "r": "adverb"}
_LEXICOGRAPHER_FILE_COUNT = 45


class Meaning(NamedTuple):
    """One synset of a word."""

    part_of_speech: str
    synonyms: list[str]
    definition: str
    hypernyms: list[str]  # from the nearest up to the root


def meanings(word: str, folder: str | None = None) -> list[Meaning]:
    """Return the synsets of `word`. WordNet is read from the directory `folder`, `$WNSEARCHDIR`,
    Debian's wordnet-base or NLTK's data, in that order.
    """
    reader = _open_reader(folder or os.environ.get("WNSEARCHDIR"))
    key = "_".join(word.lower().split())
    synsets = [
        Meaning(part, _get_lemmas(synset), synset.definition(), _get_hypernyms(synset))
        for letter, part in _PARTS_OF_SPEECH.items()
        for synset in dict.fromkeys(reader.synsets(key, letter))
    ]
    if not synsets:
        raise make_unknown_word_error(key, list(reader.all_lemma_names()), "WordNet")
    return synsets


def _get_lemmas(synset: Any) -> list[str]:
    return [name.replace("_", " ") for name in synset.lemma_names()]


def _get_hypernyms(synset: Any) -> list[str]:
    path = min(synset.hypernym_paths(), key=lambda path: (len(path), [s.name() for s in path]))
    return [_get_lemmas(ancestor)[0] for ancestor in reversed(path[:-1])]


@cache
def _open_reader(directory: str | None) -> Any:
    nltk = import_extra("nltk", "wordnet", "WordNet")

    class DirectoryReader(nltk.corpus.reader.WordNetCorpusReader):  # type: ignore[misc,name-defined]
        """Debian's copy lacks two files that are not needed here: lexnames and index.sense."""

        def open(self, file: str) -> Any:
            if file == "lexnames":
                return io.StringIO(
                    "".join(f"{n} {n} 0\n" for n in range(_LEXICOGRAPHER_FILE_COUNT))
                )
            return super().open(file)

        def map_wn(self, version: str = "wordnet") -> None:
            return None

    path = Path(directory or _DEBIAN_DIRECTORY).expanduser().absolute()
    if (path / "data.noun").exists():
        nltk.data.path.append(str(path))  # it reads only below the directories listed there
        with warnings.catch_warnings(action="ignore"):  # about missing multilingual data
            return DirectoryReader(str(path), None)
    if directory:
        raise DataError(f"{directory} is not a WordNet directory: it holds no data.noun.")
    try:
        nltk.corpus.wordnet.ensure_loaded()
    except LookupError:
        raise DataError(
            "WordNet's data is not installed. Run: python -m nltk.downloader wordnet "
            "(or on Debian and Ubuntu: apt install wordnet-base)"
        ) from None
    return nltk.corpus.wordnet
