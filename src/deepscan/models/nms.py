"""Non-maximum suppression (NMS) within windows, and a warning for detection limits."""

import logging
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import batched_nms

logger = logging.getLogger(__name__)

#: The detections of one image, by column. Each column is a tensor, but `polygons` may be a list.
OutputColumns = dict[str, Any]

#: Up to this many boxes, torchvision runs NMS on a GPU in one kernel call, not one per group.
_MAX_BOXES_PER_CALL = 20_000
#: Oriented boxes are compared in chunks of this many rows, which bounds the memory.
_ORIENTED_CHUNK_SIZE = 256


class DetectionLimitMonitor:
    """Warns once when a window reaches the maximum number of detections that a model returns.

    Args:
        remedy: The advice that ends the warning.
        score_thresh: The run's threshold, or `None` if the model applies its own. At 0 every
            window reaches the limit, so the warning is disabled.
    """

    def __init__(self, remedy: str, score_thresh: float | None) -> None:
        self._remedy = remedy
        self._should_warn = score_thresh != 0

    def check(self, max_count: int, limit: int | None) -> None:
        """Warn if `max_count`, the most detections in any window of a batch, reaches `limit`."""
        if limit and max_count >= limit and self._should_warn:
            logger.warning(
                "A window filled the model's limit of %d objects, so some are probably missing. %s",
                limit,
                self._remedy,
            )
            self._should_warn = False


def apply_image_nms(output: OutputColumns, nms_thresh: float | None) -> OutputColumns:
    """Apply per-class NMS to one image's `output`, unless `nms_thresh` or its boxes are missing."""
    if nms_thresh is None or not {"boxes", "scores", "labels"} <= output.keys():
        return output
    boxes, scores = output["boxes"].float(), output["scores"].float()
    keep = batched_nms(boxes, scores, output["labels"], nms_thresh)
    return {
        key: column[keep] if isinstance(column, Tensor) else [column[i] for i in keep.tolist()]
        for key, column in output.items()
        if key in ("boxes", "scores", "labels", "points", "masks", "polygons")
    }


def apply_batch_nms(
    columns: dict[str, Tensor],
    boxes: Tensor,
    image_indices: Tensor,
    group_ids: Tensor,
    batch_size: int,
    nms_thresh: float,
) -> list[dict[str, Tensor]]:
    """Apply NMS to the K candidates of a whole batch.

    Args:
        columns: The output columns, each with K rows. They include `scores`.
        boxes: K x 4 (xmin, ymin, xmax, ymax).
        image_indices: Each candidate's image, in ascending order.
        group_ids: Only candidates with equal IDs suppress each other. No group spans two images.
        batch_size: The number of images.
        nms_thresh: The IoU above which the candidate with the lower score is dropped.

    Returns:
        For each image, its remaining rows of `columns`, by descending score.
    """
    image_ends = torch.bincount(image_indices, minlength=batch_size).cumsum(0).tolist()
    keep_chunks = []
    start = 0
    for end, next_end in zip(image_ends, [*image_ends[1:], None], strict=True):
        if next_end is None or next_end - start > _MAX_BOXES_PER_CALL:
            rows = slice(start, end)
            keep = batched_nms(boxes[rows], columns["scores"][rows], group_ids[rows], nms_thresh)
            keep_chunks.append(start + keep)
            start = end
    keep = torch.cat(keep_chunks)
    keep = keep[image_indices[keep].argsort(stable=True)]
    counts = torch.bincount(image_indices[keep], minlength=batch_size).tolist()
    split_columns = {key: column[keep].split(counts) for key, column in columns.items()}
    return [
        {key: parts[index] for key, parts in split_columns.items()} for index in range(batch_size)
    ]


def apply_oriented_nms(boxes: Tensor, scores: Tensor, labels: Tensor, nms_thresh: float) -> Tensor:
    """Apply per-class NMS to K x 5 oriented `boxes` (x, y, width, height, radians).

    As in YOLO, any overlapping box with a higher score suppresses a box, even if it is suppressed
    itself.

    Returns:
        The indices of the remaining boxes, by descending score.
    """
    order = scores.argsort(descending=True)
    boxes, labels = boxes[order], labels[order]
    ranks = torch.arange(len(order), device=order.device)
    is_suppressed = torch.zeros_like(order, dtype=torch.bool)
    for start in range(0, len(order), _ORIENTED_CHUNK_SIZE):
        chunk = slice(start, start + _ORIENTED_CHUNK_SIZE)
        prefix = slice(chunk.stop)
        can_suppress = (ranks[prefix] < ranks[chunk, None]) & (
            labels[prefix] == labels[chunk, None]
        )
        ious = _compute_probiou(boxes[chunk, None], boxes[prefix])
        is_suppressed[chunk] = (can_suppress & (ious > nms_thresh)).any(dim=1)
    return order[~is_suppressed]


def _compute_probiou(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Return 1 minus the Hellinger distance between the Gaussians fitted to oriented boxes."""
    covariance_a, root_determinant_a = _compute_covariance(boxes_a)
    covariance_b, root_determinant_b = _compute_covariance(boxes_b)
    xx, yy, xy = ((a + b) / 2 for a, b in zip(covariance_a, covariance_b, strict=True))
    dx, dy = boxes_a[..., 0] - boxes_b[..., 0], boxes_a[..., 1] - boxes_b[..., 1]
    determinant = xx * yy - xy**2
    squared_distance = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / determinant
    shape_term = (root_determinant_a * root_determinant_b / determinant).sqrt()
    bhattacharyya_coefficient = shape_term * (-squared_distance / 8).exp()
    return 1 - (1 - bhattacharyya_coefficient).clamp(min=0).sqrt()


def _compute_covariance(boxes: Tensor) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
    """Return the covariance (xx, yy, xy) of uniform points in each box, and sqrt(determinant)."""
    width_variance, height_variance = boxes[..., 2] ** 2 / 12, boxes[..., 3] ** 2 / 12
    double_angle = 2 * boxes[..., 4]
    mean = (width_variance + height_variance) / 2
    half_difference = (width_variance - height_variance) / 2
    xx = mean + half_difference * double_angle.cos()
    yy = mean - half_difference * double_angle.cos()
    xy = half_difference * double_angle.sin()
    return (xx, yy, xy), (width_variance * height_variance).sqrt()
