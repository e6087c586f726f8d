"""Load DeepForest's in-memory objects: `deepforest`, the network in it, and `CropModel`.

They are recognized by the module that defines their class, so DeepForest is never imported.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.ops import FrozenBatchNorm2d

from deepscan.errors import ModelError
from deepscan.models.adapters.deepforest import is_deepforest_weights, load_deepforest_weights
from deepscan.models.adapters.huggingface import TransformersModel
from deepscan.models.adapters.modules import ModuleModel, is_from_package
from deepscan.models.architectures.retinanet import CLASS_BIAS_NAME, RetinaNetModel
from deepscan.models.base import WRAP_MODULE_HINT, Model, ModelSpec

#: Apart from the weights, these attributes of a RetinaNet's layers determine its output.
_LAYER_ATTRIBUTES = (
    "min_size",
    "image_mean",
    "image_std",
    "sizes",
    "aspect_ratios",
    "stride",
    "dilation",
)


def is_deepforest_object(module: nn.Module) -> bool:
    """Return whether `module` is a `deepforest`, a `CropModel` or one of DeepForest's networks.

    A caller's subclass of one of the networks does not count, because it is the caller's adapter.
    """
    return (
        type(module).__module__.startswith("deepforest.")
        or is_from_package(module, "deepforest.main")
        or is_from_package(module, "deepforest.model")
    )


def load_deepforest_object(module: Any) -> Model:
    """Wrap `module`, with the classes and thresholds that DeepForest would currently use.

    Raises:
        ModelError: Its architecture is unsupported.
    """
    name = f"{type(module).__module__}.{type(module).__qualname__}"
    if is_from_package(module, "deepforest.model"):
        return _load_crop_model(module, name)
    network = module.model if is_from_package(module, "deepforest.main") else module
    spec = ModelSpec(name, label_dict=dict(getattr(module, "label_dict", None) or {}))
    class_name = type(network).__name__
    if class_name == "DeformableDetrWrapper":
        nms_thresh = network.config.nms_thresh if network.use_nms else None
        spec = replace(spec, score_thresh=network.config.score_thresh, nms_thresh=nms_thresh)
        return TransformersModel(spec, network.net, network.processor)
    if isinstance(network, RetinaNet):
        # DeepForest's `predict_tile` takes `nms_thresh` from its config, but not `score_thresh`.
        nms_thresh = getattr(module, "config", {}).get("nms_thresh", network.nms_thresh)
        spec = replace(spec, score_thresh=network.score_thresh, nms_thresh=nms_thresh)
        if model := _load_standard_retinanet(spec, network):
            return model
    elif is_deepforest_object(network) and not isinstance(network, GeneralizedRCNN):
        is_point_model = class_name.startswith("TreeFormer")
        description = f"point model, {class_name}" if is_point_model else class_name
        raise ModelError(f"deepscan does not run DeepForest's {description}. {WRAP_MODULE_HINT}")
    model = ModuleModel(network)
    model.spec = replace(
        model.spec, label_dict=spec.label_dict or model.spec.label_dict, nms_thresh=spec.nms_thresh
    )
    return model


def _load_standard_retinanet(spec: ModelSpec, network: RetinaNet) -> Model | None:
    """Return a `RetinaNetModel`, or `None` if `network` has another backbone, size or anchors."""
    weights = {name: tensor.cpu() for name, tensor in network.state_dict().items()}
    if CLASS_BIAS_NAME not in weights:
        return None
    try:
        model = RetinaNetModel(spec, weights)
    except RuntimeError:
        return None
    source_layers = dict(network.named_modules())
    for name, layer in model.network.named_modules():
        source_layer = source_layers.get(name)
        for key in _LAYER_ATTRIBUTES:
            if not np.array_equal(getattr(layer, key, ()), getattr(source_layer, key, ())):
                return None
        if isinstance(layer, FrozenBatchNorm2d):
            layer.eps = source_layers[name].eps  # It is 0 in a network initialized from COCO.
    return model


def _load_crop_model(crop_model: Any, name: str) -> Model:
    network = crop_model.model
    weights = {} if network is None else network.state_dict()
    is_resnet = is_from_package(network, "torchvision.models.resnet")
    if not (is_resnet and is_deepforest_weights(weights)):
        raise ModelError(
            f"This CropModel holds a {type(network).__name__}, and deepscan runs its ResNets. "
            "Pass a module that resizes and normalizes crops and returns their logits."
        )
    config = getattr(crop_model, "config", None)
    metadata = {
        "hyper_parameters": {"config": config if isinstance(config, Mapping) else {}},
        "label_dict": getattr(crop_model, "label_dict", None),
    }
    cpu_weights = {key: tensor.cpu() for key, tensor in weights.items()}
    return load_deepforest_weights(name, None, cpu_weights, metadata)
