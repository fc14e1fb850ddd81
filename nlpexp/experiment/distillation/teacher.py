"""The saved model of `distill.teacher`, and labelling text with it, once for each cache."""

import hashlib
import json
import logging
import sys
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from nlpexp import __version__
from nlpexp.data.download import ensure_cached
from nlpexp.data.sentences import Sentences
from nlpexp.errors import SettingsError
from nlpexp.experiment import logs
from nlpexp.experiment.distillation.predictions import Arrays, Predictions
from nlpexp.loading import load
from nlpexp.tasks import get_example_kind
from nlpexp.tasks.saved_model import SavedModel
from nlpexp.utils.files import hash_file

log = logging.getLogger(__name__)

CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS = 1 << 15, 1 << 18  # labelled between two progress updates
PROGRESS_LINE_SECONDS = 30
_CACHED_FILE = "predictions.safetensors"


class Teacher:
    """A saved model of `task`. Its network is loaded, on `device`, only to label new text."""

    def __init__(self, location: str, task: str, device: torch.device, trust_code: bool) -> None:
        self.saved = saved = SavedModel.find(location)
        self.device, self.trust_code = device, trust_code
        if saved.description.task != task:
            raise SettingsError(
                f"distill.teacher={location} is a model for {saved.description.task}, and this "
                f"model is for {task}. Give a teacher of the same task."
            )
        if saved.description.runs_user_code and not trust_code:
            raise SettingsError(
                f"Loading distill.teacher runs the code saved in {saved.directory}. If you trust "
                "that code, add distill.trust_code=true"
            )
        self.labels = get_example_kind(task).load_labels(saved)

    @cached_property
    def predictor(self) -> Any:
        """The result of `nlpexp.load`."""
        return load(self.saved.directory, device=self.device.type, trust_code=self.trust_code)

    @cached_property
    def fingerprint(self) -> list[str]:
        """The hash of each file of the saved model."""
        paths = sorted(filter(Path.is_file, self.saved.directory.rglob("*")))
        return [hash_file(path) for path in paths if "__pycache__" not in path.parts]

    def label(
        self,
        words: Sentences,
        predict: Callable[[Sentences], Arrays],
        metadata: dict[str, Any],
        description: str,
    ) -> bytes:
        """Return the serialized `Predictions` of `predict` for `words`, from the cache if possible.

        `metadata` must identify everything besides the teacher that `predict` depends on.
        """
        metadata = metadata | {"labels": self.labels.model_dump()}
        key = hashlib.sha256(json.dumps([__version__, self.fingerprint]).encode())
        key.update(Predictions(words, {}, metadata).to_bytes())

        def build(directory: Path) -> None:
            log.info("Labelling %s (%s tokens), once.", description, f"{len(words.ids):,}")
            chunk_tokens = GPU_CHUNK_TOKENS if self.device.type == "cuda" else CPU_CHUNK_TOKENS
            # The student must not depend on whether the cache had the result.
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                parts = list(map(predict, _iterate_chunks(words, chunk_tokens)))
            arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            (directory / _CACHED_FILE).write_bytes(Predictions(words, arrays, metadata).to_bytes())

        directory = ensure_cached(f"predictions/{key.hexdigest()[:32]}", build)
        return (directory / _CACHED_FILE).read_bytes()


def _iterate_chunks(words: Sentences, chunk_tokens: int) -> Iterator[Sentences]:
    """Yield `words` in chunks, and show the progress. Chunks start at even rows, as pairs do."""
    token_count = len(words.ids)
    starts = 2 * np.searchsorted(words.edges[::2], range(0, token_count, chunk_tokens))
    rows = np.unique([*starts.clip(max=len(words)), len(words)]).tolist()
    has_bar = sys.stderr.isatty() and not logs.is_quiet()
    start_time = line_time = time.perf_counter()
    with tqdm(
        total=token_count, unit=" tokens", unit_scale=True, leave=False, disable=not has_bar
    ) as bar:
        for start, end in pairwise(rows):
            yield (chunk := words.take(np.arange(start, end)))
            bar.update(len(chunk.ids))
            if not has_bar and (now := time.perf_counter()) - line_time > PROGRESS_LINE_SECONDS:
                line_time, progress = now, words.edges[end] / token_count
                time_left = tqdm.format_interval((now - start_time) * (1 / progress - 1))
                log.info("%3.0f%%  labelled, %s left", 100 * progress, time_left)
