"""Loading saved models. Hydra is never imported, and torch only for a neural network."""

import os
from pathlib import Path
from typing import Any

from nlpexp.data.formats.text import EncodingError, override_encoding_hint
from nlpexp.data.formats.vectors import read_vectors
from nlpexp.errors import RunError, SettingsError
from nlpexp.models import BUILT_IN
from nlpexp.settings import locate
from nlpexp.tasks import CUSTOM_TASK, TASKS, get_example_kind, get_predictor_class
from nlpexp.tasks.saved_model import SavedModel
from nlpexp.tasks.user_code import use_saved_modules
from nlpexp.tasks.word_vectors.predictor import WordVectors

Location = str | os.PathLike[str]
MODEL_ENCODING = "--model-encoding, or encoding= in Python"


def load(
    path: Location, *, device: str = "auto", trust_code: bool = False, encoding: str = "utf-8"
) -> Any:
    """Return the predictor of a run directory, a copy of its `model/`, or an ARPA file.

    It is a `LanguageModelPredictor`, `WordVectors`, `Tagger`, `Parser`, `Classifier`, `Reader`, or
    a user's `Predictor`, on `device`. The saved source of a user's model, task or embedder runs
    only with `trust_code`. `encoding` is that of an ARPA file.
    """
    if (path := Path(path).expanduser()).is_file():
        try:
            return get_predictor_class("ngrams").read_arpa(path, encoding)
        except EncodingError as error:  # such as a run's checkpoint, or its vectors
            fault = f"{error.fault} Unless it is an ARPA file, give a run directory."
            raise EncodingError(fault, MODEL_ENCODING) from None
    saved = _find_model(path)
    description, files = saved.description, saved.get_source_files()

    def load_network(*inputs: Any) -> Any:
        check_trust()
        return _import_saved_network().load_network(saved, device, *inputs)

    def check_trust() -> None:
        if description.runs_user_code and not trust_code:
            raise RunError(
                f"Loading this model runs {', '.join(map(str, files.values())) or 'other code'}. "
                "If you trust that code, pass trust_code=True (--trust-code)."
            )

    with use_saved_modules(files if trust_code else {}):
        if description.task != CUSTOM_TASK:
            return get_predictor_class(description.task).load(saved, load_network)
        check_trust()
        return locate(description.user_classes.get("task", "")).load_predictor(saved, load_network)


def read_task_name(path: Location) -> str:
    """Return the name of the task of the model at `path`."""
    return "ngrams" if Path(path).expanduser().is_file() else _find_model(path).description.task


def load_language_model(path: Location, **options: Any) -> Any:
    """Return `load(path, **options)`, or raise `RunError` if it is no language model."""
    if read_task_name(path) not in ("language_model", "ngrams"):
        raise RunError(f"{os.fspath(path)} holds no language model. Try nlpexp predict.")
    return load(path, **options)


def load_vectors(
    path: Location, *, limit: int | None = None, trust_code: bool = False, encoding: str = "utf-8"
) -> WordVectors:
    """Return the word vectors of a run directory, or of a word2vec, GloVe or fastText file.

    `limit` keeps only the first, most frequent, words. `encoding` is that of a text file.
    """
    if limit is not None and limit < 1:
        raise SettingsError(f"limit={limit} is not valid: it should be at least 1.")
    if not (path := Path(path).expanduser()).is_dir():
        with override_encoding_hint(MODEL_ENCODING):
            return WordVectors(*read_vectors(path, limit, encoding))
    saved = _find_model(path)
    if (task := saved.description.task) == "word_vectors":
        vectors: WordVectors = load(path)
    elif get_example_kind(task):
        vectors = load(path, device="cpu", trust_code=trust_code).word_vectors()
    else:
        table = _import_saved_network().load_weights(saved).get("embedding.weight")
        if table is None or task == CUSTOM_TASK:
            raise RunError(f"The model in {saved.directory} has no table called embedding.")
        vectors = WordVectors.from_embeddings(saved.vocabulary(), table.numpy(), saved.tokenizer())
    return WordVectors(vectors.words[:limit], vectors.table[:limit], vectors.tokenizer)


def _find_model(path: Location) -> SavedModel:
    description = (saved := SavedModel.find(path)).description
    is_known = description.own_code or description.model in BUILT_IN
    if description.task not in (*TASKS, CUSTOM_TASK) or not is_known:
        raise RunError(
            f"{saved.directory} holds a model that this nlpexp lacks: {description.model}."
        )
    return saved


def _import_saved_network() -> Any:
    from nlpexp.tasks import saved_network  # it imports torch

    return saved_network
