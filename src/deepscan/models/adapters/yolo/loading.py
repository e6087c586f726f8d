"""Load a `YoloModel` from an Ultralytics `.pt` checkpoint or from a `YOLO` object.

`YOLO` overrides `nn.Module.train`, which `eval` calls, to start a training run. So none of its
methods is called here: the network is read from its attributes, in the same way as from a file.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from deepscan.errors import ModelError
from deepscan.models.adapters.modules import is_from_package
from deepscan.models.adapters.yolo.detector import (
    DEFAULT_INPUT_SIZE,
    build_yolo_spec,
    make_unsupported_model_error,
)
from deepscan.models.adapters.yolo.layers import (
    get_attributes,
    get_children,
    get_class_name,
    import_ultralytics,
    rebuild_layer,
)
from deepscan.models.adapters.yolo.torch_model import HEAD_SPECS, YoloModel, YoloNetwork
from deepscan.models.base import Model
from deepscan.models.weights import PickleStub

#: The Python modules that define the base class of `YOLO`, and the networks that it wraps.
_WRAPPER_MODULE = "ultralytics.engine.model"
_NETWORK_MODULE = "ultralytics.nn.tasks"
#: The prefix of the network classes in the YOLOv5 and YOLOv7 repositories.
_LEGACY_CLASS_PREFIX = "models.yolo."
#: A head's attributes for its class branch, its box branch, and its angle or mask branch.
_BRANCH_NAMES = ("cv3", "cv2", "cv4")


def is_yolo_checkpoint(content: object) -> bool:
    """Return whether `content`, from `read_checkpoint_content`, contains a YOLO network."""
    class_name = get_class_name(_get_checkpoint_network(content))
    return class_name.startswith(("ultralytics.", _LEGACY_CLASS_PREFIX))


def load_yolo_checkpoint(content: object, name: str) -> Model:
    """Build a model called `name` from `content` for which `is_yolo_checkpoint` is true.

    Raises:
        ModelError: The network is from YOLOv5 or YOLOv7, has an unsupported head, or does not run
            with the installed Ultralytics.
    """
    network = _get_checkpoint_network(content)
    if get_class_name(network).startswith(_LEGACY_CLASS_PREFIX):
        raise ModelError(
            f"{name} is from the older YOLOv5 or YOLOv7 code, which the ultralytics package does "
            'not run. Train it again with that package, or see "Your own module" in docs/models.md.'
        )
    return _build_model(network, get_attributes(content).get("train_args"), name)


def is_yolo_object(module: nn.Module) -> bool:
    """Return whether `module` is a `YOLO` object or the network that one wraps."""
    return is_from_package(module, _WRAPPER_MODULE) or is_from_package(module, _NETWORK_MODULE)


def get_yolo_export_path(module: nn.Module) -> Path | None:
    """Return the ONNX file that a `YOLO` object wraps, or `None` if it wraps a torch network.

    Raises:
        ModelError: It wraps an export in another format.
    """
    wrapped = get_attributes(module).get("model")
    if not isinstance(wrapped, str | os.PathLike):
        return None
    if Path(wrapped).suffix.lower() != ".onnx":
        raise ModelError(f"deepscan does not run the export {wrapped}. Pass its .pt or .onnx file.")
    return Path(wrapped)


def load_yolo_object(module: nn.Module) -> Model:
    """Build a model from a `YOLO` object or from its network, without modifying `module`."""
    class_name = get_class_name(module)
    if not is_from_package(module, _WRAPPER_MODULE):
        return _build_model(module, None, class_name)
    attributes = get_attributes(module)
    name = str(attributes.get("ckpt_path") or class_name)
    return _build_model(attributes["model"], attributes.get("overrides"), name)


def reject_nested_yolo(module: nn.Module) -> None:
    """Raise `ModelError` if `module` contains a `YOLO` object, whose `eval` starts training."""
    for name, layer in module.named_modules():
        if is_from_package(layer, _WRAPPER_MODULE):
            raise ModelError(
                f"{type(module).__name__}.{name} is a YOLO object, which starts training when its "
                "parent module is put in eval mode. Store its .model attribute instead, or pass "
                "the YOLO object itself as model."
            )


def _get_checkpoint_network(content: object) -> object:
    """Return the network that Ultralytics predicts with: the moving average, if there is one."""
    if not isinstance(content, Mapping):
        return content
    if isinstance(content.get("ema"), PickleStub):
        return content["ema"]
    return content.get("model")


def _build_model(source_network: object, overrides: object, name: str) -> Model:
    """Rebuild an Ultralytics network or its stub, and verify it with one forward pass.

    Args:
        source_network: The network, whose `model` attribute has the layers and then the head.
        overrides: Training arguments that take precedence over the network's `args`, or `None`.
        name: The model's name in messages and sidecars.
    """
    attributes = get_attributes(source_network)
    *layers, head = get_children(attributes.get("model")) or [source_network]
    head_type = get_class_name(head).rpartition(".")[2]
    if head_type not in HEAD_SPECS:
        raise make_unsupported_model_error(name, head_type)
    import_ultralytics(f"The YOLO model {name}")
    try:
        network = _build_network(layers, head, head_type, name)
        stride = int(max(get_attributes(head)["stride"]))
        first_conv = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
        band_count = first_conv.in_channels
        with torch.inference_mode():
            network.eval()(torch.zeros(1, band_count, 2 * stride, 2 * stride))
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(
            f"The installed Ultralytics cannot run the layers of {name} ({error}). Install the "
            "version that trained it, or export it to ONNX there."
        ) from error

    train_args = get_attributes(attributes.get("args")) | get_attributes(overrides)
    input_size: Any = train_args.get("imgsz", DEFAULT_INPUT_SIZE)
    if isinstance(input_size, list | tuple):
        input_size = max(input_size)
    input_size += -input_size % stride  # Round up to a multiple of the stride.
    class_names = attributes.get("names", {})
    spec = build_yolo_spec(
        name, network.head.task, class_names, band_count, input_size, nms_free=network.one_to_one
    )
    return YoloModel(spec, network, stride)


def _build_network(layers: list[object], head: object, head_type: str, name: str) -> YoloNetwork:
    head_attributes = get_attributes(head)
    # YOLOv10 and YOLO26 also have one-to-one branches, which need no NMS. As in Ultralytics, those
    # are used only if fusing has removed the layers of the one-to-many branches.
    box_towers = get_children(head_attributes.get("cv2"))
    one_to_one = not any(get_children(tower) for tower in box_towers)
    prefix = "one2one_" if one_to_one else ""
    branches = [head_attributes.get(prefix + branch_name) for branch_name in _BRANCH_NAMES]
    sources = [
        _resolve_sources(get_attributes(layer)["f"], layer_index)
        for layer_index, layer in enumerate([*layers, head])
    ]
    rebuilt_layers = [rebuild_layer(layer, name) for layer in layers]
    rebuilt_branches = [rebuild_layer(branch, name) for branch in branches if branch is not None]
    prototypes = None
    if "proto" in head_attributes:
        prototypes = rebuild_layer(head_attributes["proto"], name)
    return YoloNetwork(
        rebuilt_layers, sources, rebuilt_branches, prototypes, HEAD_SPECS[head_type], one_to_one
    )


def _resolve_sources(sources: int | list[int], layer_index: int) -> int | list[int]:
    """Convert a layer's input indices to absolute ones. A negative index is relative to it."""
    if isinstance(sources, int):
        return layer_index + sources if sources < 0 else sources
    return [layer_index + source if source < 0 else source for source in sources]
