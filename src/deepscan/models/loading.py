"""Load a `Model` from a bundled name, a path, a hub id or a module."""

import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from deepscan.errors import ModelError, SettingsError
from deepscan.models.accelerate.fusion import copy_for_inference
from deepscan.models.adapters.deepforest import is_deepforest_weights, load_deepforest_weights
from deepscan.models.adapters.deepforest_objects import is_deepforest_object, load_deepforest_object
from deepscan.models.adapters.huggingface import load_transformers
from deepscan.models.adapters.modules import ModuleModel, wrap_classifier_module
from deepscan.models.adapters.yolo.loading import (
    get_yolo_export_path,
    is_yolo_checkpoint,
    is_yolo_object,
    load_yolo_checkpoint,
    load_yolo_object,
    reject_nested_yolo,
)
from deepscan.models.adapters.yolo.onnx_model import YoloOnnxModel
from deepscan.models.base import Model
from deepscan.models.classifier import CropClassifier
from deepscan.models.config import ModelConfig
from deepscan.models.registry import (
    ARCHITECTURES,
    BUNDLED_DIRECTORY,
    CONFIG_FILENAME,
    DEFAULT_MODEL,
    WEIGHTS_FILENAME,
    list_bundled_names,
)
from deepscan.models.weights import (
    read_checkpoint,
    read_checkpoint_content,
    read_tensor_names,
    split_weights,
    strip_model_prefix,
    to_float32,
)
from deepscan.settings.base import ModelLike, PathLike

logger = logging.getLogger(__name__)

#: Marks a name as that of a bundled model, whatever the working directory contains.
_BUNDLED_PREFIX = "bundled:"
_HUB_ID_PATTERN = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>.+))?")
_WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".pl", ".onnx")


def load_model(
    name_or_path: ModelLike | None = None,
    revision: str | None = None,
    *,
    weights: PathLike | None = None,
) -> Model:
    """Load a model once, to pass it as `model` or `crop_model` many times.

    No code in a file is run, and a local model makes no network call.

    Args:
        name_or_path: A bundled name such as `crowns-v2` or `bundled:crowns-v2`; a model directory;
            a `.safetensors`, `.pt`, `.ckpt` or `.onnx` file; a hub id such as
            `weecology/deepforest-tree` or `weecology/deepforest-tree@v2`; a `YOLO` or `deepforest`
            object; or a `torch.nn.Module`. `None` loads the default bundled model.
        revision: The branch, tag or commit of a hub id.
        weights: For a module, a file of weights to load into a copy of it.

    Returns:
        The model, as a `torch.nn.Module`. Its `spec` has its classes, resolution and thresholds.

    Raises:
        ModelError: The model does not exist, cannot be read or is unsupported, or `name_or_path`
            is both a bundled name and a path in the working directory.
    """
    if isinstance(name_or_path, nn.Module):
        return _wrap_module(name_or_path, weights)
    if not isinstance(name_or_path, str | os.PathLike | None):
        raise ModelError(
            f"A model is a name, a path or a torch.nn.Module, not a {type(name_or_path).__name__}."
        )
    if weights:
        raise ModelError("weights goes with a module. Pass a saved model itself as model.")
    if name_or_path is None:
        return _load_default_model()
    if bundled_name := _resolve_bundled_name(name_or_path):
        return _load_path(BUNDLED_DIRECTORY / bundled_name, bundled_name, None)

    name = os.fspath(name_or_path)
    path = Path(name).expanduser()
    if name and path.exists():
        return _load_path(path, name, None)
    hub_id = _HUB_ID_PATTERN.fullmatch(name) if isinstance(name_or_path, str) else None
    if hub_id and not path.parent.is_dir() and path.suffix not in _WEIGHTS_SUFFIXES:
        directory = download_from_hub(hub_id["repo"], revision or hub_id["revision"])
        return _load_path(directory, hub_id["repo"], directory.name)
    raise ModelError(
        f"There is no model {name!r}. Pass a model directory, a weights file, a hub id such as "
        f"weecology/deepforest-tree, or a bundled name ({', '.join(list_bundled_names())})."
    )


def load_classifier(name_or_path: ModelLike) -> CropClassifier:
    """Load a `crop_model`. `name_or_path` is as for `load_model`.

    Raises:
        ModelError: The model cannot be loaded, or is a detector.
    """
    model = load_model(name_or_path)
    if isinstance(model, ModuleModel):
        return wrap_classifier_module(model.module)
    if not isinstance(model, CropClassifier):
        raise ModelError(f"crop_model={model.spec.name} is a detector, not a crop classifier.")
    return model


def download_from_hub(repo: str, revision: str | None) -> Path:
    """Download a model from the Hugging Face hub, unless it is cached.

    Returns:
        The cache directory, whose name is the commit that `revision` resolved to.
    """
    from huggingface_hub import constants, hf_hub_download

    # With telemetry, each request would describe this machine's software.
    was_telemetry_disabled = constants.HF_HUB_DISABLE_TELEMETRY
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        config_path = Path(hf_hub_download(repo, CONFIG_FILENAME, revision=revision))
        directory = config_path.parent
        hf_hub_download(repo, WEIGHTS_FILENAME, revision=directory.name)
        if _is_transformers_directory(directory, json.loads(config_path.read_bytes())):
            hf_hub_download(repo, "preprocessor_config.json", revision=directory.name)
    except Exception as error:  # The exception types depend on the library's HTTP client.
        reason = str(error).strip().splitlines()[0]
        raise ModelError(
            f"The model {repo} is not a local file or directory, and the hub did not supply it "
            f"({reason}). Check the name; without a network, pass a downloaded directory."
        ) from error
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = was_telemetry_disabled
    return directory


def _load_default_model() -> Model:
    if _has_local_conflict(DEFAULT_MODEL):
        logger.warning(
            "The default model is the bundled %(name)s, not ./%(name)s in the working directory. "
            "Set model to ./%(name)s for the local one, or to %(prefix)s%(name)s to silence this.",
            {"name": DEFAULT_MODEL, "prefix": _BUNDLED_PREFIX},
        )
    return _load_path(BUNDLED_DIRECTORY / DEFAULT_MODEL, DEFAULT_MODEL, None)


def _resolve_bundled_name(name_or_path: PathLike) -> str | None:
    """Return the name of the bundled model that `name_or_path` refers to, if any.

    Raises:
        ModelError: `name_or_path` is a string that also names a path in the working directory.
    """
    text = os.fspath(name_or_path)
    name = text.removeprefix(_BUNDLED_PREFIX)
    if name not in list_bundled_names():
        return None
    if text.startswith(_BUNDLED_PREFIX) or not _has_local_conflict(name):
        return name
    # `Path("./crowns-v2")` drops the "./", so a path object always means the local model.
    if not isinstance(name_or_path, str):
        return None
    raise ModelError(
        f"{name} is both a bundled model and a path in the working directory. "
        f"Pass ./{name} for the local model, or {_BUNDLED_PREFIX}{name} for the bundled one."
    )


def _has_local_conflict(bundled_name: str) -> bool:
    """Return whether the working directory has a different entry named `bundled_name`."""
    path = Path(bundled_name)
    return path.exists() and not path.samefile(BUNDLED_DIRECTORY / bundled_name)


def _load_path(path: Path, name: str, revision: str | None) -> Model:
    """Load a model directory or a weights file, in any supported format."""
    if path.suffix.lower() == ".onnx" and path.is_file():
        return YoloOnnxModel(path, name)
    directory = path if path.is_dir() else path.parent
    has_config = path.is_dir() or path.name == WEIGHTS_FILENAME
    config = _read_config(directory / CONFIG_FILENAME) if has_config else {}
    if _is_transformers_directory(directory, config):
        return load_transformers(directory, name, revision)
    weights_path = path / WEIGHTS_FILENAME if path.is_dir() else path
    content = read_checkpoint_content(weights_path)
    if is_yolo_checkpoint(content):
        return load_yolo_checkpoint(content, name)
    weights, metadata = split_weights(content, weights_path)
    try:
        if "deepscan_format" in config:
            return _build_model(name, revision, weights, ModelConfig.from_json(config, name))
        return load_deepforest_weights(name, revision, weights, config | metadata)
    except (RuntimeError, KeyError) as error:
        raise ModelError(
            f"The weights in {name} do not fit its network: {_summarize_error(error)}"
        ) from error


def _build_model(
    name: str, revision: str | None, weights: Mapping[str, Tensor], config: ModelConfig
) -> Model:
    architecture = ARCHITECTURES.get(config.architecture)
    if architecture is None:
        raise ModelError(
            f"{name} has the architecture {config.architecture}, which needs a newer deepscan."
        )
    try:
        return architecture(config.to_spec(name, revision), weights, **config.network)
    except SettingsError as error:
        raise ModelError(
            f"The network section in the {CONFIG_FILENAME} of {name} is invalid. {error}"
        ) from None


def _read_config(path: Path) -> dict[str, object]:
    if not path.exists():
        raise ModelError(f"{path.parent} has no {CONFIG_FILENAME}, which names a model's classes.")
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ModelError(f"{path} is not a JSON object: {error}") from error


def _is_transformers_directory(directory: Path, config: Mapping[str, object]) -> bool:
    if "model_type" not in config:
        return False
    # Some of DeepForest's configs have a `model_type` too.
    return not is_deepforest_weights(read_tensor_names(directory / WEIGHTS_FILENAME))


def _wrap_module(module: nn.Module, weights_path: PathLike | None) -> Model:
    """Wrap `module` in the adapter for its library."""
    is_yolo = is_yolo_object(module)
    is_deepforest = is_deepforest_object(module)
    if not is_yolo:
        reject_nested_yolo(module)
    if weights_path and (is_yolo or is_deepforest):
        raise ModelError(
            f"weights does not go with a {type(module).__name__} object. Pass that file as model."
        )
    if is_yolo:
        export_path = get_yolo_export_path(module)
        return load_model(export_path) if export_path else load_yolo_object(module)
    if is_deepforest:
        return load_deepforest_object(module)
    if weights_path:
        module = _copy_with_weights(module, weights_path)
    return module if isinstance(module, Model) else ModuleModel(module)


def _copy_with_weights(module: nn.Module, path: PathLike) -> nn.Module:
    weights, _ = read_checkpoint(Path(path).expanduser())
    if weights.keys() != module.state_dict().keys():
        weights = strip_model_prefix(weights)
    module_copy = copy_for_inference(module)
    try:
        module_copy.load_state_dict(to_float32(weights), assign=True)
    except RuntimeError as error:
        raise ModelError(
            f"The weights in {path} do not fit the model: {_summarize_error(error)}"
        ) from error
    return module_copy


def _summarize_error(error: Exception) -> str:
    return " ".join(str(error).split())[:240]
