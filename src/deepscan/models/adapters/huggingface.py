"""Load and run object detectors from Hugging Face `transformers`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepscan.cache_keys import CacheKey
from deepscan.errors import ModelError, get_first_line, import_optional
from deepscan.models.accelerate.fusion import copy_for_inference
from deepscan.models.accelerate.tensor_formats import to_preferred_memory_format
from deepscan.models.base import InferenceConfig, Model, ModelSpec
from deepscan.models.nms import DetectionLimitMonitor, apply_image_nms
from deepscan.models.preprocessing import Normalize


def load_transformers(directory: Path, name: str, revision: str | None) -> TransformersModel:
    """Load the detector that `save_pretrained` wrote to `directory`, without running its code.

    Raises:
        MissingExtraError: `transformers` is not installed.
        ModelError: `directory` is not a complete object detector.
    """
    transformers = import_optional("transformers", f"The model {name}")
    options = {"local_files_only": True, "trust_remote_code": False}
    try:
        with _suppress_logging(transformers.logging):
            network, loading_info = transformers.AutoModelForObjectDetection.from_pretrained(
                directory, output_loading_info=True, **options
            )
            processor = transformers.AutoImageProcessor.from_pretrained(directory, **options)
    except (ValueError, OSError, ImportError) as error:
        reason = get_first_line(error)
        raise ModelError(f"{name} is not a usable transformers detector: {reason}") from error
    if missing_keys := loading_info["missing_keys"]:
        raise ModelError(f"{name} lacks weights, such as {min(missing_keys)}.")
    label_dict = {label: int(index) for index, label in network.config.id2label.items()}
    spec = ModelSpec(name, revision, label_dict=label_dict, score_thresh=0.5)
    return TransformersModel(spec, network, processor)


@contextmanager
def _suppress_logging(transformers_logging: Any) -> Iterator[None]:
    """Temporarily disable the warnings and progress bars of `transformers`."""
    verbosity = transformers_logging.get_verbosity()
    had_progress_bar = transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_progress_bar:
            transformers_logging.enable_progress_bar()


class TransformersModel(Model):
    """A `transformers` detector. Its `processor`'s resizing and normalization run on the device."""

    def __init__(self, spec: ModelSpec, network: nn.Module, processor: object) -> None:
        # The heads output normalized coordinates, which 16 bits would round by whole pixels.
        super().__init__(replace(spec, kind="boxes", resizes_input=True, precisions=("float32",)))
        self.network = network
        self.processor = processor

    def prepare_for_inference(self, config: InferenceConfig) -> nn.Module:
        detector = _TransformersDetector(copy_for_inference(self.network), self.processor, config)
        return detector.to(config.device)

    def get_cache_key(self) -> CacheKey:
        return CacheKey(
            "TransformersModel",
            {"spec": self.spec, "processor": self.processor, "network": self.network},
        )


class _TransformersDetector(nn.Module):
    def __init__(self, network: nn.Module, processor: Any, config: InferenceConfig) -> None:
        super().__init__()
        self.network = network
        self.processor = processor
        self.config = config
        self.limit_monitor = DetectionLimitMonitor("Lower patch_size.", config.score_thresh)
        size = processor.size
        side = size.get("shortest_edge") or size.get("max_height") or size.get("longest_edge")
        self.input_size = (size.get("height") or side, size.get("width") or side)
        self.normalize: nn.Module = nn.Identity()
        if getattr(processor, "do_normalize", True):
            self.normalize = Normalize(processor.image_mean, processor.image_std)

    def forward(self, images: Tensor) -> list[dict[str, Tensor]]:
        config = self.config
        x = self.normalize(F.interpolate(images, self.input_size, mode="bilinear", antialias=True))
        with torch.autocast(x.device.type, config.dtype, enabled=config.dtype != torch.float32):
            outputs = self.network(pixel_values=to_preferred_memory_format(x))
        outputs.logits, outputs.pred_boxes = outputs.logits.float(), outputs.pred_boxes.float()
        # With a threshold of -1, the number of results is the model's detection limit.
        unfiltered = self.processor.post_process_object_detection(
            outputs, -1, [images.shape[2:]] * len(images)
        )
        detections = []
        for columns in unfiltered:
            keep = columns["scores"] > config.score_thresh
            detections.append({key: column[keep] for key, column in columns.items()})
        max_count = max(len(columns["scores"]) for columns in detections)
        self.limit_monitor.check(max_count, len(unfiltered[0]["scores"]))
        return [apply_image_nms(columns, config.nms_thresh) for columns in detections]
