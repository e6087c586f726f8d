"""Run a caller's `torch.nn.Module`. Inference uses a copy, so the module is never modified."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.ssd import SSD

from deepscan.cache_keys import CacheKey
from deepscan.models.accelerate.fusion import build_fused_copy, copy_for_inference
from deepscan.models.accelerate.tensor_formats import PrecisionWrapper, cast_floats
from deepscan.models.base import InferenceConfig, Model, ModelSpec
from deepscan.models.classifier import CropClassifier, CropConfig
from deepscan.models.nms import DetectionLimitMonitor, apply_image_nms
from deepscan.models.preprocessing import Normalize

_TORCHVISION_DETECTORS = (RetinaNet, FCOS, SSD, GeneralizedRCNN)


class ModuleModel(Model):
    """Any module in torchvision's convention. Its `gsd` and `label_dict` attributes are used."""

    def __init__(self, module: nn.Module) -> None:
        label_dict = getattr(module, "label_dict", None)
        is_detector = isinstance(module, _TORCHVISION_DETECTORS)
        spec = ModelSpec(
            f"{type(module).__module__}.{type(module).__qualname__}",
            label_dict=dict(label_dict) if isinstance(label_dict, Mapping) else {},
            band_count=None,
            gsd=getattr(module, "gsd", None),
            resizes_input=is_detector,
        )
        if is_detector:
            spec = replace(spec, score_thresh=_get_postprocessor(module).score_thresh)
        if not _is_library_network(module.backbone if is_detector else module):
            # An unknown network might compute coordinates in reduced precision.
            spec = replace(spec, precisions=("float32",))
        super().__init__(spec)
        self.module = module

    def prepare_for_inference(self, config: InferenceConfig) -> nn.Module:
        return _InferenceModule(self.module, config)

    def get_cache_key(self) -> CacheKey:
        return CacheKey("ModuleModel", {"spec": self.spec, "module": self.module})


class _InferenceModule(nn.Module):
    """A copy of a caller's module, with a run's normalization, precision and thresholds."""

    def __init__(self, source: nn.Module, config: InferenceConfig) -> None:
        super().__init__()
        device, dtype = config.device, config.dtype
        self.autocast_dtype: torch.dtype | None = None
        self.nms_thresh = config.nms_thresh
        self.normalize = _build_normalization(source).to(device)
        self.detection_limit = getattr(_get_postprocessor(source), "detections_per_img", None)
        self.limit_monitor = DetectionLimitMonitor(
            "Raise detections_per_img on the model, or lower patch_size.",
            config.score_thresh if isinstance(source, _TORCHVISION_DETECTORS) else None,
        )
        module = copy_for_inference(source).to(device)
        if isinstance(module, _TORCHVISION_DETECTORS):
            # The other submodules decode boxes, and stay in float32.
            for name in {"backbone", "head"} & module._modules.keys():
                fused = build_fused_copy(getattr(module, name), device, dtype)
                setattr(module, name, PrecisionWrapper(fused, dtype))
            postprocessor = _get_postprocessor(module)
            postprocessor.score_thresh = config.score_thresh
            if config.nms_thresh is not None:
                postprocessor.nms_thresh = config.nms_thresh
                self.nms_thresh = None
        elif _is_library_network(module):
            module = PrecisionWrapper(build_fused_copy(module, device, dtype), dtype)
        elif dtype != torch.float32:
            self.autocast_dtype = dtype
        self.module = module

    def forward(self, images: Tensor) -> object:
        images = self.normalize(images)
        if self.autocast_dtype is None:
            outputs = self.module(images)
        else:
            with torch.autocast(images.device.type, self.autocast_dtype):
                outputs = cast_floats(self.module(images), torch.float32)
        if not (isinstance(outputs, list) and all(isinstance(item, dict) for item in outputs)):
            return outputs
        max_count = max((len(output.get("scores", ())) for output in outputs), default=0)
        self.limit_monitor.check(max_count, self.detection_limit)
        return [apply_image_nms(output, self.nms_thresh) for output in outputs]


def wrap_classifier_module(module: nn.Module) -> CropClassifier:
    """Wrap `module` as a crop classifier, with the input size in timm's `pretrained_cfg` if any."""
    input_size = getattr(module, "pretrained_cfg", {}).get("input_size", (3, *CropConfig.size))
    model = ModuleModel(module)
    return CropClassifier(model.spec, model, nn.Identity(), CropConfig(input_size[1:]))


def is_from_package(instance: object, package: str) -> bool:
    """Return whether the class of `instance`, or one of its bases, is defined in `package`."""
    return any(f"{cls.__module__}.".startswith(f"{package}.") for cls in type(instance).__mro__)


def _get_postprocessor(module: Any) -> Any:
    """Return the submodule that has a torchvision detector's thresholds."""
    return getattr(module, "roi_heads", module)


def _is_library_network(module: object) -> bool:
    return type(module).__module__.startswith(("torchvision.models.", "timm."))


def _build_normalization(module: nn.Module) -> nn.Module:
    """Return the input normalization of a timm or torchvision network, or else the identity."""
    pretrained_config = getattr(module, "pretrained_cfg", {})
    if "mean" in pretrained_config:
        return Normalize(pretrained_config["mean"], pretrained_config["std"])
    # torchvision's detectors normalize their input themselves.
    if _is_library_network(module) and not isinstance(module, _TORCHVISION_DETECTORS):
        return Normalize()
    return nn.Identity()
