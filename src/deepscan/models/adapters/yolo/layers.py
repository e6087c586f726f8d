"""Rebuild Ultralytics layers from the state in a `.pt` checkpoint or in a live network.

A checkpoint is a pickle of the whole network, which is unpickled as `PickleStub` objects. Only
layer classes of the installed torch, torchvision and Ultralytics are instantiated from them. No
constructor is called, and the checkpoint's YAML is ignored, since Ultralytics would evaluate the
strings in it.
"""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from deepscan.errors import ModelError, import_optional
from deepscan.models.base import MODULE_INTERNAL_ATTRIBUTES
from deepscan.models.weights import PickleStub

_TRUSTED_MODULE_PREFIXES = (
    "ultralytics.nn.modules.",
    "torch.nn.modules.",
    "torchvision.models.",
    "torchvision.ops.",
)
#: Classes that old checkpoints refer to, and their replacements.
_RENAMED_CLASSES = {"ultralytics.nn.modules.block.Silence": "torch.nn.modules.linear.Identity"}
#: Each has a convolution, a batch norm unless that is already fused, and an activation.
_CONV_BLOCK_CLASSES = ("ultralytics.nn.modules.conv.Conv", "ultralytics.nn.modules.conv.DWConv")


def import_ultralytics(purpose: str) -> None:
    """Import Ultralytics' layers in offline mode, and revert the side effects of the import.

    Args:
        purpose: What needs the package, as the subject of the error message.

    Raises:
        MissingExtraError: Ultralytics is not installed.
    """
    with _suppress_import_side_effects(), warnings.catch_warnings(), np.printoptions():
        os.environ["YOLO_OFFLINE"] = "1"  # This also disables its analytics.
        import_optional("ultralytics", purpose)
        # The package imports lazily, so the side effects occur only here.
        import_module("ultralytics.nn.modules")


@contextmanager
def _suppress_import_side_effects() -> Iterator[None]:
    """Disable log warnings, then restore the environment and the functions that are patched."""
    original_environment = dict(os.environ)
    # Ultralytics' replacement for `Image.open` runs pip when it cannot read a file.
    original_image_open, original_torch_save = Image.open, torch.save
    original_disable_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(original_disable_level)
        Image.open, torch.save = original_image_open, original_torch_save
        for name in os.environ.keys() - original_environment.keys():
            del os.environ[name]
        for name, value in original_environment.items():
            if os.environ.get(name) != value:
                os.environ[name] = value


def get_class_name(layer: object) -> str:
    """Return the fully qualified class name of an object, or the one that a stub represents."""
    if isinstance(layer, PickleStub):
        return _RENAMED_CLASSES.get(layer.qualified_name, layer.qualified_name)
    return f"{type(layer).__module__}.{type(layer).__qualname__}"


def get_attributes(value: object) -> dict[str, Any]:
    """Return the attributes and submodules of an object or a stub, or the items of a mapping.

    Any other value, such as `None`, gives an empty dict.
    """
    state = value.state if isinstance(value, PickleStub) else getattr(value, "__dict__", value)
    if not isinstance(state, Mapping):
        return {}
    return {**state, **state.get("_modules", {})}


def get_children(layer: object) -> list[object]:
    """Return the direct submodules of a layer or a stub."""
    return list(get_attributes(layer).get("_modules", {}).values())


def rebuild_layer(layer: object, model_name: str) -> nn.Module:
    """Build a new module from a layer or a stub, in float32 on the CPU and without hooks.

    Raises:
        ModelError: A stub names a class that is untrusted or not installed. The message names the
            model as `model_name`.
    """
    state = get_attributes(layer)
    layer_class = type(layer)
    if isinstance(layer, PickleStub):
        layer_class = _resolve_trusted_class(get_class_name(layer), model_name)
    children = {
        name: rebuild_layer(child, model_name)
        for name, child in state["_modules"].items()
        if child is not None
    }
    if f"{layer_class.__module__}.{layer_class.__name__}" in _CONV_BLOCK_CLASSES:
        # `fuse_layers` knows the execution order of an `nn.Sequential`.
        parts = [children[name] for name in ("conv", "bn", "act") if name in children]
        return nn.Sequential(*parts)

    module: Any = object.__new__(layer_class)
    nn.Module.__init__(module)
    excluded_names = MODULE_INTERNAL_ATTRIBUTES | state["_modules"].keys() | {"forward"}
    attributes = {
        name: value
        for name, value in state.items()
        if name not in excluded_names and not _is_stub(value)
    }
    module.__setstate__(vars(module) | attributes)
    module._modules.update({name: children.get(name) for name in state["_modules"]})
    for name, value in state["_parameters"].items():
        if value is not None:
            value = nn.Parameter(_to_cpu_float32(value), requires_grad=False)
        module.register_parameter(name, value)
    for name, value in state["_buffers"].items():
        module.register_buffer(name, None if value is None else _to_cpu_float32(value))
    if "forward" in state:  # Ultralytics overrides `forward` on the layers that it has fused.
        module.forward = module.forward_fuse
    return module


def _resolve_trusted_class(class_name: str, model_name: str) -> type:
    """Import a layer class, if both `class_name` and its defining module are trusted."""
    layer_class = None
    if class_name.startswith(_TRUSTED_MODULE_PREFIXES):
        with suppress(ImportError, AttributeError, ValueError):
            layer_class = resolve_name(class_name)
    if (
        isinstance(layer_class, type)
        and issubclass(layer_class, nn.Module)
        and layer_class.__module__.startswith(_TRUSTED_MODULE_PREFIXES)
    ):
        return layer_class
    raise ModelError(
        f"{model_name} has a layer, {class_name}, that is not in the installed Ultralytics. "
        "Upgrade ultralytics, or export the model to ONNX where it was trained."
    )


def _is_stub(value: object) -> bool:
    """Return whether `value` is an instance or a subclass of `PickleStub`."""
    return issubclass(value if isinstance(value, type) else type(value), PickleStub)


def _to_cpu_float32(tensor: Tensor) -> Tensor:
    """Detach `tensor` and move it to the CPU. Only a floating-point tensor is cast."""
    tensor = tensor.detach().cpu()
    return tensor.float() if tensor.is_floating_point() else tensor
