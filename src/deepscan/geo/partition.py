"""Partitioning of overlapping boxes into disjoint ones."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import shapely

from deepscan.geo.geometry import Array

type _Box = tuple[int, int, int, int]


def partition_boxes(bounds: Array) -> tuple[Array, Array]:
    """Split the union of (N, 4) integer `bounds` into disjoint boxes.

    Returns:
        The (M, 4) boxes, and for each the ascending index of the first of `bounds` that covers it.
        If none of `bounds` overlap, the boxes are `bounds`.
    """
    # The inset excludes the boxes that only touch.
    interiors = shapely.box(*(bounds + np.array([1, 1, -1, -1]) / 4).T)
    pairs = shapely.STRtree(interiors).query(interiors)
    earlier_indices = defaultdict(list)
    for index, earlier_index in pairs[:, pairs[0] > pairs[1]].T.tolist():
        earlier_indices[index].append(earlier_index)

    boxes: list[_Box] = list(map(tuple, bounds.tolist()))
    parts_by_box = []
    for index, box in enumerate(boxes):
        parts = [box]
        for earlier_index in sorted(earlier_indices[index]):
            parts = [rest for part in parts for rest in _subtract_box(part, boxes[earlier_index])]
        parts_by_box.append(parts)
    box_indices = np.repeat(np.arange(len(boxes)), list(map(len, parts_by_box)))
    return np.array([part for parts in parts_by_box for part in parts]), box_indices


def _subtract_box(box: _Box, hole: _Box) -> Iterator[_Box]:
    """Yield up to four disjoint boxes that cover the part of `box` outside `hole`."""
    xmin, ymin, xmax, ymax = box
    left, top = max(xmin, hole[0]), max(ymin, hole[1])
    right, bottom = min(xmax, hole[2]), min(ymax, hole[3])
    if left >= right or top >= bottom:
        yield box
        return
    sides = [
        (xmin, ymin, xmax, top),
        (xmin, top, left, bottom),
        (right, top, xmax, bottom),
        (xmin, bottom, xmax, ymax),
    ]
    yield from (side for side in sides if side[0] < side[2] and side[1] < side[3])
