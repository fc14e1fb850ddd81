"""Saving a torch module into a saved model, and restoring it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from nlpexp.errors import RunError
from nlpexp.models import BUILT_IN
from nlpexp.nn.utils import copy_weights, get_named_weights, limit_parameter_count
from nlpexp.protocols import log_scalar
from nlpexp.settings import check_arguments, locate
from nlpexp.tasks.saved_model import (
    CONFIG,
    WEIGHTS,
    Description,
    SavedModel,
    make_corruption_error,
    write_arrays,
)
from nlpexp.tasks.user_code import read_sources
from nlpexp.utils.devices import choose_device
from nlpexp.utils.files import write_bytes, write_json
from nlpexp.utils.threads import limit_thread_pools


def construct_model(model_class: Any, /, *inputs: Any, **arguments: Any) -> Any:
    """Return `model_class(*inputs, **arguments)`, with a `log` method if it has none."""
    model = model_class(*inputs, **arguments)
    if not hasattr(model, "log"):
        model.log = log_scalar
    if hasattr(model, "finish_construction"):  # for a base class that `inputs` are not passed to
        model.finish_construction(*inputs)
    return model


def save_network(
    directory: Path, model: nn.Module, description: Description, user_classes: Mapping[str, type]
) -> None:
    """Write the weights, the source of `user_classes`, and last the description.

    Call it after writing the task's own files: the description marks `directory` as complete.
    """
    weights = {name: w.cpu().contiguous().numpy() for name, w in get_named_weights(model).items()}
    write_arrays(directory / WEIGHTS, weights)
    for user_class in user_classes.values():
        for module, source in read_sources(user_class).items():
            (path := directory / description.get_source_path(module)).parent.mkdir(exist_ok=True)
            write_bytes(path, source)
    unused = {name for name in ("user_classes", "recipe") if not getattr(description, name)}
    write_json(directory / CONFIG, description.model_dump(exclude=unused))


def load_weights(saved: SavedModel) -> dict[str, Tensor]:
    """Return the tensors of `saved` by name."""
    try:
        return safetensors.torch.load_file(saved.directory / WEIGHTS)
    except (OSError, safetensors.SafetensorError):
        raise make_corruption_error(saved.directory / WEIGHTS) from None


def restore_network(saved: SavedModel, model_class: Any, /, *inputs: Any, **arguments: Any) -> Any:
    """Return `model_class(*inputs, **arguments)` with the weights of `saved`."""
    weights = load_weights(saved)
    mismatch = RunError(
        f"The weights in {saved.directory} do not fit this model. Leave its shape (such as dim, "
        "hidden and layers) as it was saved."
    )
    # Twice the count, since a model may create a weight and then tie another to replace it.
    max_parameters = 2 * sum(weight.numel() for weight in weights.values())
    with limit_parameter_count(max_parameters, mismatch), torch.random.fork_rng(devices=[]):
        model = construct_model(model_class, *inputs, **arguments)
    live = get_named_weights(model)
    if live.keys() != weights.keys() or any(w.shape != weights[k].shape for k, w in live.items()):
        raise mismatch
    copy_weights(live, weights)
    return model


def load_network(saved: SavedModel, device: str, *inputs: Any) -> Any:
    """Return the module of `saved` in eval mode on `device`. `inputs` are its first arguments."""
    limit_thread_pools()
    description = saved.description
    target = description.model_target if description.own_code else BUILT_IN[description.model]
    model_class = locate(target)
    arguments = check_arguments(model_class, description.arguments, "model")
    model = restore_network(saved, model_class, *inputs, **arguments)
    return model.to(choose_device(device)).eval()
