"""Preprocessing and postprocessing for Ultralytics models, shared by the torch and ONNX backends.

A window is letterboxed as in Ultralytics. The backend returns `Candidates`, which are filtered by
non-maximum suppression (NMS) and converted to boxes or polygons in the window's pixels.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import shapely
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import batched_nms, box_convert

from deepscan.errors import ModelError
from deepscan.geo.geometry import Array
from deepscan.geo.polygonize import polygonize_masks
from deepscan.models.base import WRAP_MODULE_HINT, InferenceConfig, ModelSpec
from deepscan.models.nms import OutputColumns, apply_oriented_nms

YoloTask = Literal["detect", "obb", "segment"]

#: Ultralytics' files store no thresholds for prediction, so these are the defaults.
DEFAULT_SCORE_THRESH = 0.25
DEFAULT_NMS_THRESH = 0.5
DEFAULT_INPUT_SIZE = 640
#: With `score_thresh=0` every cell is a candidate, and would need a mask. So a candidate that
#: scores under `_LOW_SCORE` is kept only if it is among the window's `_LOW_SCORE_TOP_K` highest.
_LOW_SCORE = 0.01
_LOW_SCORE_TOP_K = 300
#: The gray with which Ultralytics pads images during training.
_PADDING_VALUE = 114 / 255
#: Warnings by a model's band count, for the counts at which Ultralytics reads images differently.
_BAND_WARNINGS = {
    1: "the model takes one band and is given the first, where Ultralytics converts RGB to grey",
    4: "the model's four bands are given in the file's order, where Ultralytics reads a four-band "
    "TIFF as bands=[3,2,1,4]",
}
#: The display names of unsupported model types, by a substring of their task or head name.
_UNSUPPORTED_MODEL_TYPES = {
    "classify": "classification",
    "pose": "pose",
    "depth": "depth",
    "semantic": "semantic segmentation",
    "rtdetr": "RT-DETR",
    "world": "YOLO-World",
    "yoloe": "YOLOE",
}


class Candidates(NamedTuple):
    """The K detections of a batch that exceed the score threshold, before NMS."""

    #: K indices into the batch.
    image_indices: Tensor
    #: K x 4 center x, center y, width and height, in the pixels of the network's input.
    boxes: Tensor
    scores: Tensor
    labels: Tensor
    #: K x 1 angles in radians for "obb", K x P mask coefficients for "segment", or else K x 0.
    extras: Tensor
    #: N x P x h x w mask prototypes. A mask's logits are a linear combination of them.
    prototypes: Tensor | None = None


def build_yolo_spec(
    name: str,
    task: YoloTask,
    class_names: Mapping[int, str] | Sequence[str],
    band_count: int,
    input_size: int,
    nms_free: bool,
) -> ModelSpec:
    """Build the `ModelSpec` of an Ultralytics model.

    Args:
        name: The model's name in messages and sidecars.
        task: Ultralytics' name for what the model predicts.
        class_names: The names by class index. A repeated name gets its index as a suffix.
        band_count: The number of input channels.
        input_size: The side of the network's input, in pixels.
        nms_free: The network's output has no duplicates, so no NMS is applied by default.
    """
    if not isinstance(class_names, Mapping):
        class_names = dict(enumerate(class_names))
    name_counts = Counter(class_names.values())
    label_dict = {}
    for index, class_name in class_names.items():
        label = f"{class_name} ({index})" if name_counts[class_name] > 1 else str(class_name)
        label_dict[label] = int(index)
    return ModelSpec(
        name,
        kind="boxes" if task == "detect" else "polygons",
        label_dict=label_dict,
        band_count=band_count,
        bands_warning=_BAND_WARNINGS.get(band_count),
        patch_size=input_size,
        patch_overlap=0.1,
        score_thresh=DEFAULT_SCORE_THRESH,
        nms_thresh=None if nms_free else DEFAULT_NMS_THRESH,
        resizes_input=True,
        size_multiple=1,  # `YoloDetector` does its own padding.
    )


def make_unsupported_model_error(name: str, task_or_head: str) -> ModelError:
    """Return the error for the model `name`, whose task or head class deepscan does not run."""
    model_type = task_or_head.lower()
    for keyword, display_name in _UNSUPPORTED_MODEL_TYPES.items():
        if keyword in model_type:
            model_type = display_name
            break
    return ModelError(
        f"{name} is an Ultralytics {model_type} model. deepscan runs YOLO's detection, "
        f"oriented-box and instance segmentation models. {WRAP_MODULE_HINT}"
    )


class _AxisLetterbox(NamedTuple):
    """How one axis of a window is scaled and padded into the network's input, in pixels."""

    window_length: int
    scaled_length: int
    padding_before: int
    padding_after: int

    @classmethod
    def from_scale(cls, window_length: int, scale: float, multiple: int) -> _AxisLetterbox:
        """Scale `window_length`, and pad it equally on both sides to a multiple of `multiple`."""
        scaled_length = max(1, round(window_length * scale))
        padding = -scaled_length % multiple
        return cls(window_length, scaled_length, padding // 2, padding - padding // 2)

    def to_window(self, coordinates: Tensor) -> Tensor:
        """Convert `coordinates` from the pixels of the network's input to those of the window."""
        return (coordinates - self.padding_before) * (self.window_length / self.scaled_length)

    def compute_interpolation_weights(self, cell_count: int) -> Array:
        """Return the `window_length` x `cell_count` matrix of a linear interpolation.

        It resamples `cell_count` cells that span the padded input at the window's pixel centers.
        """
        window_centers = np.arange(self.window_length) + 0.5
        input_centers = window_centers * self.scaled_length / self.window_length
        input_length = self.padding_before + self.scaled_length + self.padding_after
        positions = (input_centers + self.padding_before) * cell_count / input_length - 0.5
        distances = np.abs(positions.clip(0, cell_count - 1)[:, None] - np.arange(cell_count))
        return (1 - distances).clip(0).astype(np.float32)


class YoloDetector(nn.Module):
    """Letterboxes windows, runs a backend, and returns each window's detections in its pixels.

    Args:
        backend: Takes N x C x H x W letterboxed images in 0 to 1, and a score threshold.
        task: "detect" returns `boxes`. "obb" and "segment" return `polygons`.
        input_size: The side in pixels to which a full window of `config.patch_size` is scaled.
        size_multiples: The input's height and width are padded to multiples of these.
        config: Provides the window size and the thresholds.
    """

    def __init__(
        self,
        backend: Callable[[Tensor, float], Candidates],
        task: YoloTask,
        input_size: int,
        size_multiples: tuple[int, int],
        config: InferenceConfig,
    ) -> None:
        super().__init__()
        self.backend = backend
        self.task = task
        self.size_multiples = size_multiples
        self.config = config
        self.scale = input_size / config.patch_size

    def forward(self, images: Tensor) -> list[OutputColumns]:
        y_axis = _AxisLetterbox.from_scale(images.shape[2], self.scale, self.size_multiples[0])
        x_axis = _AxisLetterbox.from_scale(images.shape[3], self.scale, self.size_multiples[1])
        if self.scale != 1:
            scaled_size = y_axis.scaled_length, x_axis.scaled_length
            images = F.interpolate(images, scaled_size, mode="bilinear")
        padding = (
            x_axis.padding_before,
            x_axis.padding_after,
            y_axis.padding_before,
            y_axis.padding_after,
        )
        if any(padding):
            images = F.pad(images, padding, value=_PADDING_VALUE)
        candidates = self.backend(images, self.config.score_thresh)
        return [
            self._postprocess_image(candidates, image_index, x_axis, y_axis)
            for image_index in range(len(images))
        ]

    def _postprocess_image(
        self,
        candidates: Candidates,
        image_index: int,
        x_axis: _AxisLetterbox,
        y_axis: _AxisLetterbox,
    ) -> OutputColumns:
        rows = self._select_rows(candidates, image_index)
        boxes, extras = candidates.boxes[rows], candidates.extras[rows]
        columns: OutputColumns = {
            "scores": candidates.scores[rows],
            "labels": candidates.labels[rows],
        }
        if self.task == "obb":
            corners = _compute_oriented_corners(boxes, extras)
        else:
            corners = box_convert(boxes, "cxcywh", "xyxy").view(-1, 2, 2)
        x, y = corners.unbind(2)
        corners = torch.stack([x_axis.to_window(x), y_axis.to_window(y)], dim=2)
        if self.task == "obb":
            columns["polygons"] = corners
        elif candidates.prototypes is None:
            columns["boxes"] = corners.flatten(1)
        else:
            prototypes = candidates.prototypes[image_index]
            columns["polygons"] = _decode_masks(prototypes, extras, corners, x_axis, y_axis)
        return columns

    def _select_rows(self, candidates: Candidates, image_index: int) -> Tensor:
        """Return the indices of one image's candidates that pass the low-score limit and NMS."""
        rows = (candidates.image_indices == image_index).nonzero().squeeze(1)
        if len(rows) > _LOW_SCORE_TOP_K and self.config.score_thresh < _LOW_SCORE:
            scores = candidates.scores[rows]
            min_score = scores.topk(_LOW_SCORE_TOP_K).values[-1].clamp(max=_LOW_SCORE)
            rows = rows[scores >= min_score]
        nms_thresh = self.config.nms_thresh
        if nms_thresh is None:
            return rows
        boxes = candidates.boxes[rows]
        scores, labels = candidates.scores[rows], candidates.labels[rows]
        if self.task == "obb":
            oriented_boxes = torch.cat([boxes, candidates.extras[rows]], dim=1)
            return rows[apply_oriented_nms(oriented_boxes, scores, labels, nms_thresh)]
        return rows[batched_nms(box_convert(boxes, "cxcywh", "xyxy"), scores, labels, nms_thresh)]


def _compute_oriented_corners(boxes: Tensor, angles: Tensor) -> Tensor:
    """Return the K x 4 x 2 corners of K x 4 cxcywh `boxes`, rotated about their centers."""
    signs = boxes.new_tensor([[1, 1], [1, -1], [-1, -1], [-1, 1]])
    return boxes[:, None, :2] + rotate_vectors(signs * boxes[:, None, 2:] / 2, angles)


def rotate_vectors(vectors: Tensor, angles: Tensor) -> Tensor:
    """Rotate ... x 2 `vectors` from the x axis towards the y axis, by `angles` in radians."""
    x, y = vectors.unbind(-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)


def _decode_masks(
    prototypes: Tensor,
    coefficients: Tensor,
    corners: Tensor,
    x_axis: _AxisLetterbox,
    y_axis: _AxisLetterbox,
) -> Array:
    """Compute each detection's mask inside its box only, and polygonize it.

    Args:
        prototypes: P x h x w logits that span the padded input.
        coefficients: K x P weights of the prototypes.
        corners: K x 2 x 2 boxes as ((xmin, ymin), (xmax, ymax)), in the window's pixels.
        x_axis: The letterbox of the window's width.
        y_axis: The letterbox of its height.

    Returns:
        K geometries in the window's pixels. One is empty if its mask has no pixel in the window.
    """
    cells = prototypes.permute(1, 2, 0).contiguous().cpu().numpy()
    y_weights = y_axis.compute_interpolation_weights(cells.shape[0])
    x_weights = x_axis.compute_interpolation_weights(cells.shape[1])
    # As in Ultralytics, pixel i belongs to a box if its center does: min <= i + 0.5 < max.
    bounds = np.ceil(corners.cpu().numpy() - 0.5)
    bounds = bounds.clip(0, [x_axis.window_length, y_axis.window_length]).astype(int)
    has_pixels = (bounds[:, 1] > bounds[:, 0]).all(axis=1)
    masks = []
    for mask_coefficients, (xmin, ymin, xmax, ymax) in zip(
        coefficients.cpu().numpy()[has_pixels], bounds[has_pixels].reshape(-1, 4), strict=True
    ):
        row_weights, column_weights = y_weights[ymin:ymax], x_weights[xmin:xmax]
        cell_rows, cell_columns = _find_support(row_weights), _find_support(column_weights)
        cell_logits = cells[cell_rows, cell_columns] @ mask_coefficients
        logits = row_weights[:, cell_rows] @ cell_logits @ column_weights[:, cell_columns].T
        masks.append(logits > 0)
    geometries = np.full(len(bounds), shapely.Polygon(), object)
    geometries[has_pixels] = polygonize_masks(masks, bounds[has_pixels, 0])
    return geometries


def _find_support(weights: Array) -> slice:
    """Return the columns that are nonzero in consecutive rows of an interpolation matrix."""
    return slice(weights[0].nonzero()[0][0], weights[-1].nonzero()[0][-1] + 1)
