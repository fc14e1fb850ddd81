"""The embedder of `embeddings.transformer`."""

import hashlib
import inspect
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

from nlpexp.data.download import ensure_cached
from nlpexp.data.sentences import Sentences
from nlpexp.errors import SettingsError
from nlpexp.nn.utils import copy_to_device
from nlpexp.tasks.context import Embeddings, TaskContext
from nlpexp.tasks.labelled.batches import make_prediction_batches
from nlpexp.tasks.labelled.embedding import Embedder, Words
from nlpexp.tasks.labelled.lexicon import Lexicon, TextBatch
from nlpexp.tasks.transformer.encoder import (
    PACKED_TYPES,
    build_encoder,
    get_first_position,
    load_pretrained_encoder,
)
from nlpexp.tasks.transformer.subwords import SubwordInputs, SubwordTokenizer
from nlpexp.training.optimizers import Optimizer
from nlpexp.utils.devices import has_bf16

log = logging.getLogger(__name__)

BASE_LR, BASE_WIDTH = 6e-5, 768  # the default rate is inversely proportional to the width
LAYER_DECAY = 0.9
MAX_TRAINING_WORDS = 4096  # in one forward pass; a larger batch is split into micro-batches
MAX_STORED_SUBWORDS = 3 * MAX_TRAINING_WORDS  # beyond it, backward recomputes the activations
PREDICTION_SUBWORDS = {"cpu": 1024, "cuda": 1 << 16}  # on a CPU, the activations fit in its cache
FEATURES = "features.npy"


def attach_encoder(lexicon: Lexicon, context: TaskContext) -> tuple[Lexicon, dict[str, Tensor]]:
    """Return `lexicon` with the run's encoder, if any, and the weights of a newly loaded one."""
    settings, spec, weights = context.embeddings, lexicon.encoder, dict[str, Tensor]()
    if (
        context.parent
        and not spec
        and (settings.transformer or settings.lr or settings.layer_decay)
    ):
        raise SettingsError(
            f"The model in {context.parent.directory} has no pretrained Transformer. Leave out "
            "model= and embeddings. to continue from it."
        )
    if settings.transformer and not spec:
        spec, weights = load_pretrained_encoder(settings)
    if not spec:
        return lexicon, weights
    commit = f" at {spec.commit:.12}" if spec.commit else ""
    log.info("Encoder: %s%s, %s.", spec.name, commit, "frozen" if settings.freeze else "fine-tuned")
    changes = {"is_frozen": settings.freeze, "uses_bf16": context.precision == "bf16"}
    return replace(lexicon, encoder=spec.model_copy(update=changes)), weights


class TransformerEmbedder(Embedder):
    """A word's vector is the mean of its subwords' states in the encoder's last layer."""

    is_pretrained = True  # so `init=` skips it

    def __init__(self, lexicon: Lexicon) -> None:
        super().__init__(lexicon)
        assert lexicon.encoder
        self.spec = lexicon.encoder
        self.encoder = build_encoder(self.spec).requires_grad_(not self.spec.is_frozen)
        self.size = self.encoder.config.hidden_size
        self.packs = self.encoder.config.model_type in PACKED_TYPES and not getattr(
            self.encoder.config, "is_decoder", False
        )
        self.tokenizer = SubwordTokenizer(self.spec, lexicon.tokenizer.lowercase, self.packs)
        self.first_position = get_first_position(self.encoder)
        self.takes_type_ids = "token_type_ids" in inspect.signature(self.encoder.forward).parameters
        self._features: list[tuple[Sentences, NDArray[Any]]] = []
        self.train()

    def train(self, mode: bool = True) -> "TransformerEmbedder":
        """Set the mode. A frozen encoder has no dropout."""
        return super().train(mode and not self.spec.is_frozen)

    def set_learning_rates(self, embeddings: Embeddings, optimizer: Optimizer) -> None:
        """Give the top layer `embeddings.lr`, and each lower one `layer_decay` times the next's."""
        lr = embeddings.lr or BASE_LR * BASE_WIDTH / self.size
        decay, count = embeddings.layer_decay or LAYER_DECAY, self.encoder.config.num_hidden_layers
        modules = list(self.encoder.modules())
        layers: Any = next(
            (m for m in modules if isinstance(m, nn.ModuleList) and len(m) == count), []
        )
        # The scales of nested modules multiply.
        self.lr_scale = lr / optimizer.lr * decay ** len(layers)
        for depth, layer in enumerate(layers, start=1):
            layer.lr_scale = decay**-depth
        for table in (module for module in modules if isinstance(module, nn.Embedding)):
            table.lr_scale = 1 / optimizer.embedding_lr_scale  # type: ignore[assignment]

    def collate_batch(self, batch: TextBatch) -> Any:
        """Return the batch's cached features [tokens, size], or else its `SubwordInputs`."""
        for sentences, features in self._features:
            if sentences is batch.source:
                return np.asarray(features[batch.positions])
        return self.tokenizer.collate(batch)

    def forward(self, words: Words) -> Tensor:
        """Return a vector for each token, [tokens, size]."""
        if isinstance(words.features, Tensor):
            return words.features.to(self.encoder.dtype)
        return self._embed_subwords(words.features, len(words.tokens))

    def _embed_subwords(self, inputs: SubwordInputs, token_count: int) -> Tensor:
        device, (row_count, width) = inputs.ids.device, inputs.ids.shape
        is_learning = torch.is_grad_enabled() and not self.spec.is_frozen
        limit = MAX_STORED_SUBWORDS if is_learning else PREDICTION_SUBWORDS.get(device.type, 4096)
        chunk_count = min(row_count, -(-row_count * width // limit))
        dtype = self.encoder.dtype
        sums = torch.zeros(token_count + 1, self.size, dtype=dtype, device=device)
        for *chunk, tokens in zip(*(t.tensor_split(chunk_count) for t in inputs), strict=True):
            if is_learning and chunk_count > 1:
                states = checkpoint(self._encode_rows, *chunk, use_reentrant=False)
            else:
                states = self._encode_rows(*chunk)
            sums.index_add_(0, tokens.flatten(), states.flatten(0, 1).to(dtype))
        tokens = inputs.tokens.flatten()
        counts = sums.new_zeros(len(sums)).index_add_(0, tokens, sums.new_ones(len(tokens)))
        return (sums / counts.clamp(min=1)[:, None])[:-1]

    def _encode_rows(
        self, ids: Tensor, type_ids: Tensor, positions: Tensor, windows: Tensor
    ) -> Tensor:
        """Return the last layer's states, [rows, width, size]."""
        arguments = {"attention_mask": (windows > 0).long()}
        if self.packs:
            arguments["attention_mask"] = (windows[:, :, None] == windows[:, None])[:, None]
            arguments["position_ids"] = positions + self.first_position
        if self.spec.uses_type_ids or (self.packs and self.takes_type_ids):
            arguments["token_type_ids"] = type_ids * self.spec.uses_type_ids
        self.encoder.get_input_embeddings().sparse = ids.is_cpu
        is_bf16 = self.spec.uses_bf16 and has_bf16(ids.device)
        with torch.autocast("cpu" if ids.is_cpu else "cuda", torch.bfloat16, is_bf16):
            return self.encoder(input_ids=ids, **arguments)[0]

    def cache_features(self, splits: dict[str, Sentences]) -> None:
        """Compute the vectors of `splits` once, for this run and others with the same encoder."""
        device = next(self.parameters()).device
        # The device and the thread count decide the last bits.
        settings = self.spec, self.tokenizer.lowercase, device.type, torch.get_num_threads()
        digest = hashlib.sha256(repr((*settings, torch.__version__)).encode())
        for weight in self.parameters():
            digest.update(weight.detach().cpu().contiguous().numpy().data)
        for split, sentences in splits.items():
            # Scores must equal those of the saved model, so only training features are rounded.
            dtype = "float16" if split == "train" else "float32"
            key = hashlib.sha256(f"{digest.hexdigest()}{dtype}{sentences.fingerprint()}".encode())

            def build(path: Path, text: Sentences = sentences, dtype: str = dtype) -> None:
                self._write_features(path / FEATURES, text, dtype, device)

            directory = ensure_cached(f"features/{key.hexdigest()[:32]}", build)
            self._features.append((sentences, np.load(directory / FEATURES, mmap_mode="r")))
        size = sum(features.nbytes for _, features in self._features)
        log.info("Frozen features: %.0f MB in %s.", size / 1e6, directory.parent)

    @torch.no_grad()
    def _write_features(
        self, path: Path, sentences: Sentences, dtype: str, device: torch.device
    ) -> None:
        features = np.lib.format.open_memmap(path, "w+", dtype, (len(sentences.ids), self.size))
        batches = list(make_prediction_batches(sentences.lengths, MAX_TRAINING_WORDS, True))
        is_shown = log.isEnabledFor(logging.INFO)
        for rows in tqdm(batches, "Encoding", leave=False, disable=None if is_shown else True):
            examples = np.arange(len(rows))[:, None]
            batch = TextBatch(sentences, *sentences.positions(rows), examples)
            inputs = copy_to_device(self.tokenizer.collate(batch), device)
            vectors = self._embed_subwords(inputs, len(batch.positions))
            features[batch.positions] = vectors.cpu().numpy()
        features.flush()
