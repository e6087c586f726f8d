"""Merge rules per geometry kind: how to compare, rank and union the detections of two windows.

All coordinates are in the raster's pixels. A margin is the distance from a detection to the
nearest interior edge of its window.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import shapely

from deepscan.geo.detections import Detections
from deepscan.geo.geometry import Array, compute_box_areas

#: Model pixels by which the box of a truncated object may stop short of the window edge.
_TRUNCATION_MARGIN = 2.0
#: Model pixels. Windows that overlap by less are treated as abutting, and so are their detections.
_SEAM_WIDTH = 2.0


class PairScores(NamedTuple):
    """The similarity of N pairs of detections.

    Attributes:
        similarity: From 0 for no match to 1 for a perfect match.
        first_containment: The fraction of the first detection that lies inside the second.
        second_containment: The fraction of the second detection that lies inside the first.
    """

    similarity: Array
    first_containment: Array
    second_containment: Array


@dataclass(frozen=True)
class BoxRule:
    """Compares boxes by their IoU inside the overlap of their two windows.

    Attributes:
        iou_threshold: The minimum IoU of a match between boxes or polygons.
        point_distance: The distance in model pixels below which points match.
        pixel_scale: Raster pixels per pixel of the model's input.
    """

    iou_threshold: float
    point_distance: float
    pixel_scale: float = 1.0

    @property
    def search_distance(self) -> float:
        """The gap between bounds at or above which two detections are never one object."""
        return _SEAM_WIDTH * self.pixel_scale

    def compare(self, first: Detections, second: Detections, overlaps: Array) -> PairScores:
        """Compare `first` with `second` row by row, inside the N x 4 `overlaps` of the windows."""
        sizes = self._measure_pairs(first, second, overlaps)
        intersection, first_size, second_size = sizes
        iou = intersection / np.maximum(first_size + second_size - intersection, 1e-12)
        # Across a seam the sizes are lengths, which say nothing about containment.
        is_abutting = self._find_seam_axes(overlaps).any(axis=1)
        containment = np.where(is_abutting, 0, intersection / np.maximum(sizes[1:], 1e-12))
        return PairScores(np.where(iou >= self.iou_threshold, iou, 0), *containment)

    def compute_sort_keys(self, detections: Detections, margins: Array) -> list[Array]:
        """Return `np.lexsort` keys that put the best detection of a group first.

        Complete detections come first, by descending score, then truncated ones by descending area.
        """
        is_truncated = self.is_truncated(margins)
        rank = np.where(is_truncated, -compute_box_areas(detections.bounds), -detections.scores)
        return [rank, is_truncated]

    def is_truncated(self, margins: Array) -> Array:
        """Return whether a window edge may have cut off part of each detection's object."""
        return margins <= _TRUNCATION_MARGIN * self.pixel_scale

    def merge_fragments(self, best: Detections, fragments: Detections, starts: Array) -> Detections:
        """Return `best` with each geometry replaced by the union of its group.

        Args:
            best: The best detection of each group.
            fragments: The truncated detections of all groups, sorted by group.
            starts: The row of `fragments` at which each group starts.
        """
        minima = np.minimum.reduceat(fragments.bounds[:, :2], starts)
        maxima = np.maximum.reduceat(fragments.bounds[:, 2:], starts)
        return replace(best, bounds=np.hstack([minima, maxima]))

    def _measure_pairs(self, first: Detections, second: Detections, overlaps: Array) -> Array:
        """Return 3 x N sizes inside `overlaps`: of the intersection, of `first` and of `second`."""
        return self._measure_box_pairs(first.bounds, second.bounds, overlaps)

    def _find_seam_axes(self, overlaps: Array) -> Array:
        """Return an N x 2 mask of the axes (x, y) on which the two windows only abut."""
        return overlaps[:, 2:] - overlaps[:, :2] < self.search_distance

    def _measure_box_pairs(self, first: Array, second: Array, overlaps: Array) -> Array:
        """Return 3 x N areas inside `overlaps`, or lengths along the seam if the windows abut."""
        seam_axes = self._find_seam_axes(overlaps)

        def measure(minima: Array, maxima: Array) -> Array:
            sides = np.minimum(maxima, overlaps[:, 2:]) - np.maximum(minima, overlaps[:, :2])
            return np.where(seam_axes, 1, sides.clip(0)).prod(axis=1)

        intersection = measure(
            np.maximum(first[:, :2], second[:, :2]), np.minimum(first[:, 2:], second[:, 2:])
        )
        intersection[seam_axes.all(axis=1)] = 0  # The windows share only a corner.
        first_size = measure(first[:, :2], first[:, 2:])
        second_size = measure(second[:, :2], second[:, 2:])
        return np.array([intersection, first_size, second_size])


class PolygonRule(BoxRule):
    """Compares polygons by their outlines, and dissolves truncated ones into one polygon."""

    def _measure_pairs(self, first: Detections, second: Detections, overlaps: Array) -> Array:
        sizes = super()._measure_pairs(first, second, overlaps)
        rows = np.flatnonzero(sizes[0] > 0)
        seam_axes = self._find_seam_axes(overlaps[rows])
        # A seam has no area, so it is widened to reach the polygons on both sides.
        padding = np.hstack([-1 * seam_axes, seam_axes]) * self.search_distance
        clip_boxes = shapely.box(*(overlaps[rows] + padding).T)
        first_clipped = shapely.intersection(first.to_geometries()[rows], clip_boxes)
        second_clipped = shapely.intersection(second.to_geometries()[rows], clip_boxes)
        intersections = shapely.intersection(first_clipped, second_clipped)
        areas = shapely.area([intersections, first_clipped, second_clipped])
        seam_lengths = self._measure_box_pairs(
            shapely.bounds(first_clipped), shapely.bounds(second_clipped), overlaps[rows]
        )
        sizes[:, rows] = np.nan_to_num(np.where(seam_axes.any(axis=1), seam_lengths, areas))
        return sizes

    def merge_fragments(self, best: Detections, fragments: Detections, starts: Array) -> Detections:
        groups = np.split(fragments.to_geometries(), starts[1:])
        polygons = np.empty(len(best), object)
        polygons[:] = [shapely.union_all(group) for group in groups]
        return replace(best, bounds=shapely.bounds(polygons), polygons=polygons)


class PointRule(BoxRule):
    """Compares points by distance, and keeps the one with the largest margin."""

    @property
    def search_distance(self) -> float:
        return self.point_distance * self.pixel_scale

    def compare(self, first: Detections, second: Detections, overlaps: Array) -> PairScores:
        distances = np.hypot(*(first.centers - second.centers).T)
        similarity = (1 - distances / self.search_distance).clip(0)
        return PairScores(similarity, np.zeros(len(first)), np.zeros(len(first)))

    def compute_sort_keys(self, detections: Detections, margins: Array) -> list[Array]:
        return [-margins]

    def is_truncated(self, margins: Array) -> Array:
        return np.zeros(len(margins), bool)


RULES_BY_KIND = {"boxes": BoxRule, "polygons": PolygonRule, "points": PointRule}
