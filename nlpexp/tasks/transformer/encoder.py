"""Loading and building encoders: the only module that calls the `transformers` library."""

import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nlpexp.errors import NlpexpError, RunError, SettingsError, import_extra
from nlpexp.nn.layers import Dropout
from nlpexp.tasks.context import Embeddings
from nlpexp.tasks.labelled.lexicon import LEXICON
from nlpexp.tasks.transformer.spec import EncoderSpec

DEFAULT_MAX_LENGTH = 512
# Given position ids and a block-diagonal mask, these encode each window of a row as if alone.
PACKED_TYPES = {"bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta"}
# With these keys, `transformers` would download or import code: kernels, quantizers or a model.
_CODE_KEYS = re.compile(r".*implementation.*|.*kernel.*s|quantization_config|auto_map")
_PRIVATE_KEYS = {"_name_or_path", "dtype"}


class PretrainedEncoder(NamedTuple):
    """An encoder as its authors published it."""

    spec: EncoderSpec
    weights: dict[str, Tensor]


def load_pretrained_encoder(embeddings: Embeddings) -> PretrainedEncoder:
    """Return the encoder of `embeddings.transformer`, from the hub, its cache or a directory."""
    name, library = str(embeddings.transformer), _import_transformers()
    if is_directory := Path(name).is_absolute():
        _check_directory(Path(name), embeddings.revision)
    options = {"revision": embeddings.revision or "main", "trust_remote_code": False}
    with _translate_errors(name), _silence_library(library), torch.random.fork_rng(devices=[]):
        values = library.PreTrainedConfig.get_config_dict(name, revision=options["revision"])[0]
        config = _create_config(values)
        tokenizer = library.AutoTokenizer.from_pretrained(name, config=config, **options)
        model_class, arguments = _select_model_class(config)
        model, report = model_class.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            **arguments,
            **options,
        )
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise SettingsError(f"embeddings.transformer={name} lacks the weight {missing[0]}.")
    vocabulary_size = model.get_input_embeddings().num_embeddings
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not backend or not len(tokenizer.all_special_ids) < len(tokenizer) <= vocabulary_size:
        raise SettingsError(
            f"embeddings.transformer={name} has no tokenizer.json that fits its embeddings. "
            "Save the tokenizer into the same directory with save_pretrained."
        )
    position_count = getattr(config, "max_position_embeddings", None) or DEFAULT_MAX_LENGTH
    limit = min(position_count - get_first_position(model), tokenizer.model_max_length)
    if (embeddings.max_length or 0) > limit:
        raise SettingsError(f"embeddings.max_length must be at most {limit} for {name}.")
    saved_config = json.loads(config.to_json_string(use_diff=False))
    spec = EncoderSpec(
        name=Path(name).name if is_directory else name,
        commit=None if is_directory else values.get("_commit_hash"),
        config={key: value for key, value in saved_config.items() if key not in _PRIVATE_KEYS},
        tokenizer=backend.to_str(),
        unknown_id=tokenizer.unk_token_id or 0,
        uses_type_ids="token_type_ids" in tokenizer.model_input_names
        and getattr(config, "type_vocab_size", 0) > 1,
        max_length=embeddings.max_length or min(limit, DEFAULT_MAX_LENGTH),
    )
    return PretrainedEncoder(spec, model.state_dict())


def build_encoder(spec: EncoderSpec) -> Any:
    """Return the `transformers` model of `spec`. Its weights are not initialized."""
    try:
        config = _create_config(spec.config)
        model_class, arguments = _select_model_class(config)
        with _SkipInitialization():
            model = model_class(config, **arguments)
    except (ValueError, TypeError, KeyError) as error:
        raise RunError(f"Cannot build the saved encoder {spec.name}: {error}") from None
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is nn.Dropout and child.p < 1:  # on a CPU, ours is several times faster
                setattr(module, name, Dropout(child.p))
    return model


def get_first_position(model: nn.Module) -> int:
    """Return the position id of a window's first token. RoBERTa's start after the padding id."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding_index: int | None = getattr(table, "padding_idx", None)
    return 0 if padding_index is None else padding_index + 1


def _check_directory(directory: Path, revision: str | None) -> None:
    setting = f"embeddings.transformer={directory}"
    if (directory / LEXICON).is_file() or (directory / "model" / LEXICON).is_file():
        raise SettingsError(f"{setting} is a model of nlpexp. To continue from it, use init_from=")
    if not (directory / "config.json").is_file():
        raise SettingsError(
            f"{setting} has no config.json. Give a directory that save_pretrained wrote, or a "
            "hub id."
        )
    if revision:
        raise SettingsError(
            f"embeddings.revision applies to a hub id, and {setting} is a directory."
        )


def _import_transformers() -> Any:
    return import_extra("transformers", "transformers", "A pretrained Transformer")


def _create_config(values: dict[str, Any]) -> Any:
    library, model_type = _import_transformers(), values.get("model_type")
    if model_type not in library.CONFIG_MAPPING:
        if "auto_map" in values:
            raise ValueError(f"a {model_type} model needs its own code, which nlpexp never runs")
        raise ValueError(f"this version of transformers lacks the model_type {model_type}")
    safe_values = {key: value for key, value in values.items() if not _CODE_KEYS.fullmatch(key)}
    config = library.CONFIG_MAPPING[model_type].from_dict(safe_values)
    if config.is_encoder_decoder or config.sub_configs or not hasattr(config, "vocab_size"):
        raise ValueError(f"a {model_type} model is not a text encoder, such as BERT or RoBERTa")
    config.use_cache = False
    return config


def _select_model_class(config: Any) -> tuple[Any, dict[str, Any]]:
    """Return the class of the bare encoder, and the arguments that leave out its pooler."""
    model_class = _import_transformers().MODEL_MAPPING[type(config)]
    has_pooler = "add_pooling_layer" in inspect.signature(model_class).parameters
    return model_class, {"add_pooling_layer": False} if has_pooler else {}


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    """The library raises many types, also from the hub client, safetensors and tokenizers."""
    try:
        yield
    except (NlpexpError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        hint = (
            " Check the id, such as FacebookAI/roberta-base, and the network. On a machine without "
            "one, give a directory that save_pretrained wrote."
        ) * (isinstance(error, OSError) and not Path(name).is_absolute())
        raise SettingsError(f"Cannot load embeddings.transformer={name}: {reason}.{hint}") from None


@contextmanager
def _silence_library(library: Any) -> Iterator[None]:
    """Hide the progress bar and the table of unused weights, such as a language model's head."""
    verbosity = library.logging.get_verbosity()
    library.logging.set_verbosity_error()
    hook = library.logging.set_tqdm_hook(
        lambda create, args, kwargs: create(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        library.logging.set_tqdm_hook(hook)
        library.logging.set_verbosity(verbosity)


class _SkipInitialization(TorchFunctionMode):
    """Saves seconds of sampling. The library's `no_init_weights` would affect other threads too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return func(*args, **kwargs or {})
