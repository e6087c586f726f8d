"""The ONNX Runtime backend for models that Ultralytics exported. It does not import Ultralytics.

The first output has one of two layouts:

- Dense, N x (4 + classes + extras) x cells: a cxcywh box and the class scores for every cell.
- End-to-end, N x max_det x (6 + extras): a box, a score and a class for each detection, without
  duplicates. The box is xyxy, or cxcywh if it is oriented.

The extras are an angle, or the coefficients of the mask prototypes in the second output.
"""

import ast
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from deepscan.cache_keys import CacheKey
from deepscan.errors import ModelError, SettingsError, get_first_line, import_optional
from deepscan.models.adapters.yolo.detector import (
    DEFAULT_SCORE_THRESH,
    Candidates,
    YoloDetector,
    YoloTask,
    build_yolo_spec,
    make_unsupported_model_error,
)
from deepscan.models.base import WRAP_MODULE_HINT, InferenceConfig, Model
from deepscan.models.nms import DetectionLimitMonitor

logger = logging.getLogger(__name__)

_CPU_PROVIDER = "CPUExecutionProvider"
_CUDA_PROVIDER = "CUDAExecutionProvider"
_LOG_SEVERITY_FATAL = 4


class YoloOnnxModel(Model):
    """The adapter for an ONNX export. It stores the file's bytes, and each run opens a session.

    Args:
        path: The `.onnx` file.
        name: The model's name in messages and sidecars.

    Raises:
        ModelError: The file cannot be opened, its metadata is missing or damaged, or its task or
            output shapes are unsupported.
    """

    def __init__(self, path: Path, name: str) -> None:
        content = np.fromfile(path, np.uint8)
        session = _create_session(content, name, torch.device("cpu"))
        metadata = session.get_modelmeta().custom_metadata_map
        task = _read_task(metadata, content, name)
        try:
            class_names = ast.literal_eval(metadata["names"])
            export_args = ast.literal_eval(metadata.get("args", "{}"))
            export_height, export_width = ast.literal_eval(metadata["imgsz"])
            stride, export_batch_size = int(metadata["stride"]), int(metadata["batch"])
        except (KeyError, SyntaxError, TypeError, ValueError) as error:
            raise ModelError(f"The metadata of {name} is damaged. Export it again.") from error
        has_embedded_nms = bool(export_args.get("nms"))

        # A dynamic dimension is not an int.
        batch_size, band_count, height, width = session.get_inputs()[0].shape
        if not isinstance(batch_size, int):
            # Embedded NMS returns no detections for images beyond the exported batch size.
            batch_size = export_batch_size if has_embedded_nms else None
        if not isinstance(band_count, int):
            band_count = int(metadata.get("channels", 3))
        has_fixed_size = isinstance(height, int) and isinstance(width, int)
        if not has_fixed_size:
            height = width = max(export_height, export_width)

        outputs = _run_session(session, torch.zeros(1, band_count, height, width), batch_size)
        is_end_to_end = _is_end_to_end(outputs, task, len(class_names), name)
        spec = build_yolo_spec(
            name, task, class_names, band_count, min(height, width), nms_free=is_end_to_end
        )
        super().__init__(replace(spec, precisions=("float32",)))
        self.content = content
        self.task = task
        self.fixed_batch_size = batch_size
        self.is_end_to_end = is_end_to_end
        self.has_embedded_nms = has_embedded_nms
        # An end-to-end graph selects max_det cells, and a smaller input could have fewer.
        needs_full_size = has_fixed_size or is_end_to_end
        self.size_multiples = (height, width) if needs_full_size else (stride, stride)

    def get_cache_key(self) -> CacheKey:
        return CacheKey(
            "OnnxModel",
            {
                "spec": self.spec,
                "content": self.content,
                "task": self.task,
                "batch": self.fixed_batch_size,
                "in_rows": self.is_end_to_end,
                "has_thresholds": self.has_embedded_nms,
                "steps": self.size_multiples,
            },
        )

    def get_fingerprint_state(self) -> object:
        return self.content

    def prepare_for_inference(self, config: InferenceConfig) -> nn.Module:
        name = self.spec.name
        if config.precision != "float32":
            raise SettingsError(
                f"precision={config.precision} does not apply to {name}, which runs in the "
                "precision that it was exported in. Leave precision unset."
            )
        if self.has_embedded_nms and 0 < config.score_thresh < DEFAULT_SCORE_THRESH:
            logger.warning(
                "%s was exported with nms=True, so it returns no score under the conf of that "
                "export, usually %g. To use score_thresh=%g, export it without nms.",
                name,
                DEFAULT_SCORE_THRESH,
                config.score_thresh,
            )
        backend = _OnnxBackend(self, config)
        return YoloDetector(backend, self.task, self.spec.patch_size, self.size_multiples, config)


class _OnnxBackend:
    """Runs an ONNX Runtime session, and decodes either output layout into `Candidates`."""

    def __init__(self, model: YoloOnnxModel, config: InferenceConfig) -> None:
        self.model = model
        self.session = _create_session(model.content, model.spec.name, config.device)
        remedy = "Export it with a higher max_det, or pass its .pt file."
        self.limit_monitor = DetectionLimitMonitor(remedy, config.score_thresh)

    def __call__(self, images: Tensor, score_thresh: float) -> Candidates:
        model = self.model
        predictions, *prototypes = _run_session(self.session, images, model.fixed_batch_size)
        if model.is_end_to_end:
            extras_start = 6
            scores, labels = predictions[..., 4], predictions[..., 5].long()
            max_detection_count = int((scores > score_thresh).sum(dim=1).max())
            self.limit_monitor.check(max_detection_count, predictions.shape[1])
        else:
            extras_start = 4 + len(model.spec.label_dict)
            scores, labels = predictions[:, 4:extras_start].max(dim=1)
            predictions = predictions.mT
        indices = (scores > score_thresh).nonzero(as_tuple=True)
        rows = predictions[indices]
        boxes, extras = rows[:, :4], rows[:, extras_start:]
        if model.is_end_to_end and model.task != "obb":
            boxes = box_convert(boxes, "xyxy", "cxcywh")
        return Candidates(indices[0], boxes, scores[indices], labels[indices], extras, *prototypes)


def _create_session(content: np.ndarray, name: str, device: torch.device) -> Any:
    """Open an `InferenceSession` on the file's bytes, on the CPU if it cannot use `device`."""
    # ONNX Runtime reads this variable only on import. `disable_telemetry_events` covers the case
    # where it is already imported.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = import_optional("onnxruntime", f"The ONNX model {name}")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _LOG_SEVERITY_FATAL
    # Between batches its threads would otherwise spin on the cores that the raster readers need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers: list[object] = [_CPU_PROVIDER]
    if device.type == "cuda" and _CUDA_PROVIDER in onnxruntime.get_available_providers():
        providers.insert(0, (_CUDA_PROVIDER, {"device_id": device.index or 0, "use_tf32": 0}))
    try:
        session = onnxruntime.InferenceSession(content.tobytes(), options, providers)
    except Exception as error:  # Its exceptions have no other common base class.
        raise ModelError(
            f"ONNX Runtime cannot open {name} ({get_first_line(error)}). Upgrade onnxruntime, or "
            "export it again."
        ) from error
    if device.type != "cpu" and _CUDA_PROVIDER not in session.get_providers():
        _warn_cpu_fallback_once(name)
    return session


@cache
def _warn_cpu_fallback_once(name: str) -> None:
    logger.warning("%s runs on the CPU. To use the GPU, pass its .pt file.", name)


def _run_session(session: Any, images: Tensor, fixed_batch_size: int | None) -> list[Tensor]:
    """Run `session` on N x C x H x W `images`, and return its outputs in float32 on the CPU.

    If `fixed_batch_size` is set, the images are split into batches of exactly that size, of which
    the last is padded.
    """
    (session_input,) = session.get_inputs()
    dtype = np.float16 if session_input.type == "tensor(float16)" else np.float32
    pixels = np.ascontiguousarray(images.cpu().numpy(), dtype)
    batch_size = fixed_batch_size or len(images)
    if padding_count := -len(pixels) % batch_size:
        pixels = np.pad(pixels, [(0, padding_count), (0, 0), (0, 0), (0, 0)])
    batches = np.split(pixels, len(pixels) // batch_size)
    batch_outputs = [session.run(None, {session_input.name: batch}) for batch in batches]
    outputs = [
        np.concatenate(parts, dtype=np.float32) for parts in zip(*batch_outputs, strict=True)
    ]
    return [torch.from_numpy(output[: len(images)]) for output in outputs]


def _read_task(metadata: Mapping[str, str], content: np.ndarray, name: str) -> YoloTask:
    """Return the task in the export's metadata. Raise `ModelError` if it is not supported."""
    if "task" not in metadata or "names" not in metadata:
        raise ModelError(
            f"{name} was not exported by the ultralytics package, or has lost its metadata, so "
            f"its output cannot be decoded. {WRAP_MODULE_HINT}"
        )
    if "head" in metadata:
        is_rtdetr = "RTDETR" in metadata["head"]
    else:
        # Older exports do not name their head. Among detectors, only RT-DETR uses this operator.
        is_rtdetr = b"GridSample" in content.tobytes()
    if is_rtdetr:
        raise make_unsupported_model_error(name, "rtdetr")
    if metadata["task"] not in get_args(YoloTask):
        raise make_unsupported_model_error(name, metadata["task"])
    return cast(YoloTask, metadata["task"])


def _is_end_to_end(outputs: list[Tensor], task: YoloTask, class_count: int, name: str) -> bool:
    """Infer the first output's layout from its shape, since not every export's metadata has it.

    Raises:
        ModelError: The shapes match neither layout.
    """
    shapes = [tuple(output.shape) for output in outputs]
    expected_ranks = [3, 4] if task == "segment" else [3]
    if [len(shape) for shape in shapes] == expected_ranks:
        extra_count = 0
        if task == "segment":
            extra_count = shapes[1][1]
        elif task == "obb":
            extra_count = 1
        if shapes[0][2] == 6 + extra_count:
            return True
        if shapes[0][1] == 4 + class_count + extra_count:
            return False
    raise ModelError(
        f"{name} has outputs of the shapes {shapes}, which do not fit the task {task} with "
        f"{class_count} classes. Export it again, or pass its .pt file."
    )
