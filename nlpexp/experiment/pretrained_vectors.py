"""The vectors of `embeddings.source`, and of `embeddings.model`, which are trained and cached."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from nlpexp import __version__
from nlpexp.data.download import ensure_cached
from nlpexp.data.formats.text import find_files, override_encoding_hint
from nlpexp.data.sources import FileText
from nlpexp.experiment.composition import quote_literal
from nlpexp.loading import load_vectors
from nlpexp.tasks.context import Embeddings
from nlpexp.tasks.word_vectors.predictor import VECTORS_FILE, WordVectors

log = logging.getLogger(__name__)

TrainNested = Callable[[Sequence[str], Path], object]  # trains a run: overrides, run directory


def load_pretrained_vectors(
    embeddings: Embeddings, dim: int | None, train: TrainNested | None
) -> WordVectors | None:
    """Return the vectors that `embeddings` name, if any. Trained ones have `dim` dimensions."""
    source = embeddings.source
    with override_encoding_hint("embeddings.encoding="):
        if embeddings.model:
            assert train, "embeddings.model needs train_nested"
            return load_vectors(_ensure_trained(embeddings, dim, train))
        return load_vectors(source, encoding=embeddings.encoding) if source else None


def _ensure_trained(embeddings: Embeddings, dim: int | None, train: TrainNested) -> Path:
    """Train with the model's defaults and a fixed seed, so that a sweep's jobs share the result."""
    model, corpus, encoding = embeddings.model, embeddings.corpus, embeddings.encoding
    overrides = [f"model={model}", *([f"model.dim={dim}"] if dim else [])]
    fingerprint = corpus and FileText(find_files(corpus), encoding).fingerprint()
    key = hashlib.sha256(json.dumps([__version__, overrides, fingerprint]).encode()).hexdigest()
    overrides.append("device=cpu")  # only there does a seed fix the vectors
    if corpus:
        overrides += ["dataset=files", f"dataset.train={quote_literal(corpus)}"]
        overrides.append(f"dataset.encoding={quote_literal(encoding)}")

    def build(directory: Path) -> None:
        log.info("Training %s vectors on %s, once.", model, corpus or "the Wikipedia sample")
        train(overrides, directory / "run")
        (directory / "run" / VECTORS_FILE).rename(directory / VECTORS_FILE)
        shutil.rmtree(directory / "run")

    return ensure_cached(f"vectors/{key[:32]}", build) / VECTORS_FILE
