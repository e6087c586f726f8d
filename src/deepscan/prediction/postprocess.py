"""Postprocessing: validate a batch's model outputs, and convert them to raster pixels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import shapely
import torch
from torch import Tensor
from torch.nn import functional as F

from deepscan.errors import ModelError
from deepscan.geo.detections import NODATA_CLASS, Detections
from deepscan.geo.geometry import Array, extract_polygons, repair_geometries
from deepscan.geo.polygonize import polygonize_masks
from deepscan.mosaic.blend import ClassScores, get_overlap_slices
from deepscan.prediction.prefetch import Window
from deepscan.prediction.windows import RasterPlan
from deepscan.raster.nodata import is_entirely_nodata

#: In order of precedence: Mask R-CNN returns boxes as well as masks.
_GEOMETRY_KEYS = ("polygons", "masks", "points", "boxes")
_INTEGER_TYPE_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def get_segmentation_scores(outputs: object) -> Tensor | None:
    """Return the N x classes x h x w scores in `outputs`, or `None` for a detector's outputs."""
    scores = outputs.get("out") if isinstance(outputs, Mapping) else outputs
    return scores if isinstance(scores, Tensor) and scores.ndim == 4 else None


def parse_detections(outputs: Any, image_count: int, score_thresh: float) -> Detections:
    """Convert a detector's outputs for one batch to `Detections`.

    Args:
        outputs: For each image, a dict of `scores`, `labels` and one of `_GEOMETRY_KEYS`.
        image_count: The batch size.
        score_thresh: The minimum score to keep.

    Returns:
        Detections in the pixels of the model's input. Their `window_indices` index the batch.

    Raises:
        ModelError: `outputs` has the wrong structure, or non-finite boxes, points or scores.
    """
    key = _validate_outputs(outputs, image_count)
    counts = [len(output["scores"]) for output in outputs]
    scores = _concatenate_field(outputs, "scores", np.float32)
    labels = _concatenate_field(outputs, "labels", np.int64)
    image_indices = np.repeat(np.arange(image_count), counts)
    keep = scores >= np.float32(score_thresh)
    if key in ("boxes", "points"):
        coordinates = _concatenate_field(outputs, key, np.float64)
        column_count = 4 if key == "boxes" else 2
        if coordinates.size != len(scores) * column_count:
            raise ModelError(f"The model's {key} should be N x {column_count}.")
        if not (np.isfinite(coordinates).all() and np.isfinite(scores).all()):
            raise ModelError("The model returned NaN or infinity. Try precision=float32.")
        coordinates = coordinates.reshape(-1, column_count)
        if key == "boxes":
            return Detections("boxes", coordinates, scores, labels, image_indices)[keep]
        return Detections("points", np.tile(coordinates, 2), scores, labels, image_indices)[keep]
    convert = _convert_masks if key == "masks" else _convert_polygons
    keep_by_image = np.split(keep, np.cumsum(counts)[:-1])
    polygons = np.concatenate(
        [convert(output[key], mask) for output, mask in zip(outputs, keep_by_image, strict=True)]
    )
    bounds = shapely.bounds(polygons).reshape(-1, 4)
    return Detections("polygons", bounds, scores[keep], labels[keep], image_indices[keep], polygons)


def _validate_outputs(outputs: object, image_count: int) -> str:
    """Check the structure of a detector's outputs, and return the key of their geometry."""
    if not (
        isinstance(outputs, Sequence)
        and len(outputs) == image_count
        and all(isinstance(output, Mapping) for output in outputs)
    ):
        raise ModelError(
            f"For {image_count} image(s) the model returned a {type(outputs).__name__}. It should "
            "return a list with one dict for each, or N x classes x H x W scores."
        )
    key = next((key for key in _GEOMETRY_KEYS if key in outputs[0]), None)
    if key is None or not all({key, "scores", "labels"} <= output.keys() for output in outputs):
        raise ModelError(
            f"The model returned {sorted(outputs[0])}. Each dict needs scores, labels and one of "
            f"{', '.join(_GEOMETRY_KEYS)}."
        )
    for output in outputs:
        if not len(output[key]) == len(output["labels"]) == len(output["scores"]):
            raise ModelError(f"The model's scores, labels and {key} differ in length.")
    return key


def _concatenate_field(outputs: Sequence[Mapping[str, Any]], key: str, dtype: type) -> Array:
    """Flatten one field of every image on the device, so that a batch needs one host copy."""
    values = torch.cat([torch.as_tensor(output[key]).flatten() for output in outputs]).cpu()
    return values.double().numpy().astype(dtype, copy=False)


def _convert_masks(masks: Tensor | Array, keep: Array) -> Array:
    """Polygonize the N x [1 x] H x W masks that the boolean `keep` selects, with their holes.

    Only the rows between each mask's first and last nonzero row are copied from the device.
    """
    if not keep.any():
        return np.empty(0, object)
    masks = torch.as_tensor(masks)
    if masks.dtype != torch.bool:
        masks = masks > 0.5
    masks = masks.flatten(0, -3).contiguous()
    # Finding the nonzero rows is the only pass over every pixel, so it reads whole words.
    word_size = math.gcd(masks.shape[2], int(masks.storage_offset()), 4)
    words = masks.view(_INTEGER_TYPE_BY_SIZE[word_size])
    is_nonzero_row = words.amax(dim=2).cpu().numpy().astype(bool) & keep[:, None]
    from_first_row = np.maximum.accumulate(is_nonzero_row, axis=1)
    until_last_row = np.maximum.accumulate(is_nonzero_row[:, ::-1], axis=1)[:, ::-1]
    in_row_range = from_first_row & until_last_row
    row_indices = torch.from_numpy(np.flatnonzero(in_row_range)).to(masks.device)
    rows = masks.flatten(0, 1).index_select(0, row_indices).cpu().numpy()
    heights = in_row_range[keep].sum(axis=1)
    crops, x_offsets = [], []
    for strip in np.split(rows, heights.cumsum()[:-1]):
        columns = np.flatnonzero(strip.any(axis=0))
        xmin, xmax = (columns[0], columns[-1] + 1) if len(columns) else (0, 0)
        crops.append(strip[:, xmin:xmax])
        x_offsets.append(xmin)
    y_offsets = is_nonzero_row[keep].argmax(axis=1)
    return polygonize_masks(crops, np.column_stack([x_offsets, y_offsets]))


def _convert_polygons(polygons: Tensor | Sequence[object], keep: Array) -> Array:
    """Return valid polygons for the shapely geometries or K x 2 vertices that `keep` selects."""
    if isinstance(polygons, Tensor):
        polygons = polygons.cpu()
    geometries = np.empty(int(keep.sum()), object)
    for output_index, input_index in enumerate(np.flatnonzero(keep).tolist()):
        polygon = polygons[input_index]
        if not isinstance(polygon, shapely.Geometry):
            vertices = torch.as_tensor(polygon).cpu().double().numpy().reshape(-1, 2)
            polygon = shapely.Polygon(vertices if len(vertices) > 2 else None)
        geometries[output_index] = polygon
    return extract_polygons(repair_geometries(geometries))


def transform_detections(
    detections: Detections, raster: RasterPlan, windows: Sequence[Window]
) -> Detections:
    """Transform detections to raster pixels, clipping each to its window.

    Args:
        detections: In the pixels of the model's input. Their `window_indices` index `windows`.
        raster: The raster of all `windows`.
        windows: The windows that were predicted.

    Returns:
        The detections that are not entirely in padding or nodata. Their `window_indices` are the
        raster's window indices.
    """
    window_size = np.array([raster.grid.x.window_size, raster.grid.y.window_size])
    detections = detections[np.isfinite(detections.bounds[:, 0])]  # Empty polygons have NaN bounds.
    if (window_size != raster.input_size).any():
        detections = detections.transform(scale=window_size / raster.input_size)
    bounds = detections.bounds.clip(0, np.tile(window_size, 2))
    is_clipped: Array = np.any(bounds != detections.bounds, axis=1)
    polygons = detections.polygons
    if polygons is not None and is_clipped.any():
        window_box = shapely.box(0, 0, *window_size)
        clipped_polygons = shapely.intersection(polygons[is_clipped], window_box)
        polygons[is_clipped] = extract_polygons(clipped_polygons)
        bounds = shapely.bounds(polygons)
    keep: Array
    if detections.kind == "points":
        keep = ~is_clipped
    else:
        keep = np.all(bounds[:, 2:] > bounds[:, :2], axis=1)
    for image_index, window in enumerate(windows):
        if window.nodata_mask is not None:
            rows = np.flatnonzero(keep & (detections.window_indices == image_index))
            keep[rows] = ~is_entirely_nodata(window.nodata_mask, bounds[rows] / raster.decimation)
    window_indices = np.array([window.index for window in windows])[detections.window_indices]
    detections = replace(detections, bounds=bounds, window_indices=window_indices)[keep]
    return detections.transform(offset=raster.compute_bounds(detections.window_indices)[:, :2])


def build_class_scores(
    scores: Tensor,
    padded_shape: Sequence[int],
    raster: RasterPlan,
    windows: Sequence[Window],
    keep_all_scores: bool,
) -> list[ClassScores]:
    """Resample segmentation scores to the raster's resolution, and reduce them for blending.

    Args:
        scores: N x classes x h x w logits, at any stride.
        padded_shape: The height and width of the model's input.
        raster: The raster of all `windows`.
        windows: The N windows that were predicted.
        keep_all_scores: Whether to keep every pixel's scores, and not only those in the overlaps.

    Raises:
        ModelError: The model has more classes than a class map can store.
    """
    scores = scores.float()
    if scores.shape[1] == 1:  # A single logit is binary: prepend a zero for the background.
        scores = F.pad(scores, (0, 0, 0, 0, 1, 0))
    if scores.shape[1] > NODATA_CLASS:
        raise ModelError(
            f"The model has {scores.shape[1]} classes. A class map holds at most {NODATA_CLASS}."
        )
    width, height = raster.input_size
    scores = _resize_scores(scores, padded_shape)[..., :height, :width]
    scores = _resize_scores(scores, (raster.grid.y.window_size, raster.grid.x.window_size))
    # `max` is several times faster than `argmax` over a short dimension.
    class_maps = scores.max(dim=1).indices.to(torch.uint8).cpu().numpy()
    results = []
    for image_index, window in enumerate(windows):
        class_map = class_maps[image_index]
        if window.nodata_mask is not None:
            class_map[window.nodata_mask] = NODATA_CLASS
        grid_index = int(raster.to_grid_indices(window.index))
        overlaps = get_overlap_slices(raster.grid, grid_index, keep_all_scores)
        overlap_scores = (scores[image_index][overlap].cpu().numpy().copy() for overlap in overlaps)
        results.append(ClassScores(class_map, *overlap_scores))
    return results


def _resize_scores(scores: Tensor, shape: Sequence[int]) -> Tensor:
    if tuple(scores.shape[2:]) == tuple(shape):
        return scores
    return F.interpolate(scores, tuple(shape), mode="bilinear")
