"""Read weights from safetensors files and pickled checkpoints, without running their code."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from deepscan.errors import ModelError

#: What reading a corrupt or unsupported file can raise.
_READ_ERRORS = (
    SafetensorError,
    pickle.UnpicklingError,
    EOFError,
    RuntimeError,
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
)


class PickleStub:
    """Replaces a pickled object that is not plain data, and records its arguments and state."""

    #: The module and name of the replaced class or function.
    qualified_name = ""
    arguments: tuple[object, ...] = ()
    state: object = None

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


class _DictStub:
    """Unpickles a subclass of dict as an `OrderedDict`."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _NumpyScalarStub:
    """Unpickles a NumPy scalar, such as a class name from a data frame, as a Python value."""

    def __new__(cls, dtype: PickleStub, data: bytes = b"") -> Any:
        return np.frombuffer(data, str(dtype.arguments[0])).item() if data else ""


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, object]]:
    """Return the state dict and the other entries of a `.safetensors`, `.pt` or `.ckpt` file."""
    return split_weights(read_checkpoint_content(path), path)


def read_checkpoint_content(path: Path) -> object:
    """Return the contents of a weights file, with a `PickleStub` for each pickled object.

    Raises:
        ModelError: The file is missing or cannot be read safely.
    """
    try:
        return load_file(path) if path.suffix == ".safetensors" else _load_pickle(path)
    except FileNotFoundError as error:
        raise ModelError(f"There is no weights file {path}.") from error
    except _READ_ERRORS as error:
        raise ModelError(
            f"{path} cannot be read as plain weights: it is damaged, is not a checkpoint, or needs "
            "code to be run. Save the model's state_dict() instead."
        ) from error


def split_weights(content: object, path: Path) -> tuple[dict[str, Tensor], dict[str, object]]:
    """Split the `content` of the file at `path` into its state dict and its other entries.

    Raises:
        ModelError: `content` has no state dict.
    """
    content = _to_plain_data(content)
    metadata = dict(content) if isinstance(content, Mapping) else {}
    state_dict = metadata.pop("state_dict", None) or metadata.pop("model_state_dict", None)
    if not isinstance(state_dict, Mapping):
        state_dict, metadata = metadata, {}
    weights = {name: value for name, value in state_dict.items() if isinstance(value, Tensor)}
    if not weights:
        raise ModelError(
            f"{path} holds no state dict. A pickled module is never loaded, because that runs "
            "code. Save the model's state_dict() instead."
        )
    return weights, metadata


def read_tensor_names(path: Path) -> list[str]:
    """Return the tensor names in a `.safetensors` header, or `[]` if the file is unreadable."""
    try:
        with safe_open(path, "pt") as file:
            return file.keys()
    except OSError, SafetensorError:
        return []


def strip_model_prefix(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights of a Lightning module's `model` attribute, or else all of `weights`."""
    model_weights = {
        name.removeprefix("model."): tensor
        for name, tensor in weights.items()
        if name.startswith("model.")
    }
    return model_weights or dict(weights)


def to_float32(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Cast the floating-point tensors of `weights` to float32."""
    return {
        name: tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in weights.items()
    }


def _load_pickle(path: Path) -> object:
    # Lightning pickles hyperparameters as instances of arbitrary classes. torch can list those
    # classes only for its zip format.
    is_zip = zipfile.is_zipfile(path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
    with torch.serialization.safe_globals([(_create_stub_class(name), name) for name in names]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _create_stub_class(qualified_name: str) -> type:
    base: type = PickleStub
    if qualified_name.endswith(("AttributeDict", "defaultdict")):
        base = _DictStub
    elif qualified_name.endswith("multiarray.scalar"):
        base = _NumpyScalarStub
    return type("Stub", (base,), {"qualified_name": qualified_name})


def _to_plain_data(value: object) -> object:
    """Replace OmegaConf nodes with their contents, and other stubs with their numeric fields."""
    if isinstance(value, Mapping):
        return {key: _to_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain_data(item) for item in value]
    if not isinstance(value, PickleStub):
        return value
    state = value.state if isinstance(value.state, dict) else {}
    if "_metadata" in state:  # An OmegaConf container or value.
        return _to_plain_data(state.get("_content", state.get("_val")))
    return {key: item for key, item in state.items() if isinstance(item, int | float)} or None
