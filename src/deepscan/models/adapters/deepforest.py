"""Load DeepForest's hub repositories, directories and checkpoints, from release 1.5 on.

A model's constructor arguments are in a checkpoint's `hyper_parameters`, or in a directory's
`config.json`. Release 1.5 stores `config_args` there, with the score threshold under `retinanet`,
and release 2 stores a whole `config`. A `CropModel` has either. A checkpoint's top-level
`label_dict` takes precedence over the one in its arguments.
"""

import logging
from collections.abc import Collection, Mapping
from pkgutil import resolve_name
from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError
from torch import Tensor

from deepscan.errors import ModelError
from deepscan.models.architectures.resnet import build_resnet_classifier
from deepscan.models.architectures.retinanet import (
    ANCHORS_PER_CELL,
    CLASS_BIAS_NAME,
    DEFAULT_NMS_THRESH,
    DEFAULT_SCORE_THRESH,
    LARGEST_PATCH,
    RetinaNetModel,
)
from deepscan.models.base import WRAP_MODULE_HINT, Model, ModelSpec
from deepscan.models.registry import ARCHITECTURES, DEEPFOREST_TREE_GSD, DEEPFOREST_TREE_REPO
from deepscan.models.weights import strip_model_prefix
from deepscan.settings.base import PositiveNumber

logger = logging.getLogger(__name__)

type _Section = Mapping[str, object]

_TREE_LABEL_DICT = {"Tree": 0}
_TREE_GSD_WARNING = f"its only class is Tree, so it was taken for a copy of {DEEPFOREST_TREE_REPO}"
_DEFAULT_CONFIG_FILE = "deepforest_config.yml"


class _DetectorConfig(BaseModel, coerce_numbers_to_str=True):
    label_dict: dict[str, int] = {}
    score_thresh: Annotated[float, Field(ge=0, le=1)] = DEFAULT_SCORE_THRESH
    nms_thresh: Annotated[float, Field(ge=0, le=1)] = DEFAULT_NMS_THRESH


class _Normalization(BaseModel):
    mean: tuple[float, float, float]
    std: tuple[PositiveNumber, PositiveNumber, PositiveNumber]


class _CropModelConfig(BaseModel, coerce_numbers_to_str=True):
    label_dict: dict[str, int] = {}
    resize: tuple[PositiveInt, PositiveInt] | PositiveInt = 224
    expand: NonNegativeInt = 0
    resize_interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear"
    #: `True` selects ImageNet's statistics.
    normalize: _Normalization | bool = True


def is_deepforest_weights(tensor_names: Collection[str]) -> bool:
    """Return whether `tensor_names` are those of a supported DeepForest architecture."""
    return _find_loader(tensor_names) is not None


def load_deepforest_weights(
    name: str, revision: str | None, weights: Mapping[str, Tensor], metadata: _Section
) -> Model:
    """Build a detector or a crop classifier from what DeepForest saved.

    Args:
        name: The path or the hub id of the model.
        revision: The commit, if `name` is a hub id, and otherwise `None`.
        weights: The state dict.
        metadata: The contents of `config.json`, or the other entries of a `.ckpt` file.

    Raises:
        ModelError: The architecture is unsupported, or `metadata` has an invalid value.
    """
    loader = _find_loader(weights)
    weights = strip_model_prefix(weights)
    if loader is None:
        raise ModelError(f"{name} {_describe_unsupported_model(weights, metadata)}")
    try:
        return resolve_name(loader)(name, revision, weights, metadata)
    except ValidationError as error:
        details = error.errors()[0]
        raise ModelError(
            f"{name} was saved with an unusable {details['loc'][0]}: {details['msg']}."
        ) from None


def load_deepforest_retinanet(
    name: str, revision: str | None, weights: Mapping[str, Tensor], metadata: _Section
) -> Model:
    """Build a RetinaNet. The arguments are those of `load_deepforest_weights`."""
    arguments = _get_section(metadata, "hyper_parameters") or metadata
    full_config = _get_section(arguments, "config")
    overrides = _get_section(full_config, "config_args") or _get_section(arguments, "config_args")
    config = _DetectorConfig.model_validate(
        _merge_sections(
            _get_section(arguments, "model"),  # A network passed to DeepForest keeps its values.
            _get_section(full_config or overrides, "retinanet"),
            metadata,
            arguments,
            full_config,
            overrides,
        )
    )
    has_config_file = arguments.get("config_file", _DEFAULT_CONFIG_FILE) != _DEFAULT_CONFIG_FILE
    has_thresholds = {"score_thresh", "nms_thresh"} <= config.model_fields_set
    if has_config_file and not has_thresholds:
        logger.warning(
            "%s does not hold the settings of its config file. It runs with score_thresh=%g and "
            "nms_thresh=%g: if that file had others, set them when predicting.",
            name,
            config.score_thresh,
            config.nms_thresh,
        )

    label_dict = config.label_dict
    if not label_dict and len(weights[CLASS_BIAS_NAME]) == ANCHORS_PER_CELL:
        label_dict = dict(_TREE_LABEL_DICT)
    gsd = gsd_warning = None
    if revision is not None and name.lower().startswith("weecology/"):
        gsd = DEEPFOREST_TREE_GSD if name.lower() == DEEPFOREST_TREE_REPO else None
    elif _matches_published_tree_config(metadata):
        gsd, gsd_warning = DEEPFOREST_TREE_GSD, _TREE_GSD_WARNING
    spec = ModelSpec(
        name,
        revision,
        label_dict=label_dict,
        gsd=gsd,
        gsd_warning=gsd_warning,
        largest_patch=LARGEST_PATCH,
        score_thresh=config.score_thresh,
        nms_thresh=config.nms_thresh,
    )
    return RetinaNetModel(spec, weights)


def load_deepforest_classifier(
    name: str, revision: str | None, weights: Mapping[str, Tensor], metadata: _Section
) -> Model:
    """Build a `CropModel`'s ResNet. The arguments are those of `load_deepforest_weights`."""
    arguments = _get_section(metadata, "hyper_parameters") or metadata
    crop_section = _get_section(_get_section(arguments, "config") or arguments, "cropmodel")
    # If config.json has a `cropmodel` section, its top-level keys describe a detector.
    top_level = {} if "cropmodel" in metadata else metadata
    config = _CropModelConfig.model_validate(
        _merge_sections(top_level, crop_section or _get_section(arguments, "config_args"))
    )
    normalization = config.normalize
    if normalization is False:
        normalization = _Normalization(mean=(0, 0, 0), std=(1, 1, 1))
    return build_resnet_classifier(
        ModelSpec(name, revision, label_dict=config.label_dict),
        weights,
        size=(config.resize, config.resize) if isinstance(config.resize, int) else config.resize,
        expand=config.expand,
        interpolation=config.resize_interpolation,
        normalise=None if normalization is True else normalization.model_dump(),
    )


def _find_loader(tensor_names: Collection[str]) -> str | None:
    """Return the `deepforest_loader` of the first architecture that matches `tensor_names`."""
    names = {name.removeprefix("model.") for name in tensor_names}
    for architecture in ARCHITECTURES.values():
        if architecture.deepforest_tensor in names:
            return architecture.deepforest_loader
    return None


def _describe_unsupported_model(tensor_names: Collection[str], metadata: _Section) -> str:
    """Return the error message that follows the model's name: what it is, and how to run it."""
    module_names = {name.partition(".")[0] for name in tensor_names}
    config = _get_section(_get_section(metadata, "hyper_parameters"), "config") or metadata
    architecture = config.get("architecture", "retinanet")
    if {"backbone", "regression"} <= module_names or architecture == "treeformer":
        return (
            "is DeepForest's point model, TreeFormer, which deepscan does not run. "
            f"{WRAP_MODULE_HINT}"
        )
    if "net" in module_names and "detr" in str(architecture).lower():
        return (
            f"is a checkpoint of DeepForest's {architecture}, which does not describe its network. "
            "Load it in DeepForest and pass that object as model, or pass the directory that its "
            "model.save_pretrained writes."
        )
    if architecture != "retinanet":
        return (
            f"has the architecture {architecture}, which deepscan does not run. {WRAP_MODULE_HINT}"
        )
    return (
        "is neither a DeepForest RetinaNet nor a ResNet crop classifier. To predict with another "
        "architecture, "
        "pass the module as model and this file as weights."
    )


def _matches_published_tree_config(metadata: _Section) -> bool:
    """Return whether `metadata` looks like the published tree model's. A user's model may too."""
    # Fine-tuning leaves these keys in a checkpoint or `config.json`. No published config has them.
    is_fine_tuned = (
        "hyper_parameters" in metadata
        or metadata.get("config_args")
        or ("score_thresh" in metadata and "architecture" not in metadata)
    )
    return not is_fine_tuned and metadata.get("label_dict") == _TREE_LABEL_DICT


def _get_section(config: _Section, key: str) -> _Section:
    section = config.get(key)
    return section if isinstance(section, Mapping) else {}


def _merge_sections(*sections: _Section) -> dict[str, object]:
    """Return, for each key, its first value in `sections` that is not `None`."""
    merged: dict[str, object] = {}
    for section in sections:
        for key, value in section.items():
            if value is not None:
                merged.setdefault(key, value)
    return merged
