"""The graph of detections from different windows that show one object, or parts of it.

Throughout, `window_rows` holds each detection's row in the `WindowSet`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely

from deepscan.errors import InputError
from deepscan.geo.detections import Detections
from deepscan.geo.geometry import Array, compute_box_areas, find_connected_components
from deepscan.mosaic.rules import BoxRule
from deepscan.mosaic.windows import WindowSet

#: The limit on detections that overlap at one location, where the cost is quadratic.
_MAX_OVERLAP_COUNT = 2500
#: This many detections may exceed that limit, because a large object can contain many small ones.
_MAX_DETECTIONS_OVER_LIMIT = 100
_PAIRS_PER_BATCH = 2**16
_MAX_LINKS_PER_DETECTION = 32
#: At least this fraction of a part lies inside its parent.
_MIN_PART_CONTAINMENT = 0.8
#: One part covers at most this fraction of its parent.
_MAX_PART_COVERAGE = 0.6
#: All parts together cover at least this fraction of their parent.
_MIN_TOTAL_COVERAGE = 0.5


class Links(NamedTuple):
    """Pairs of detections that match or are nested, strongest first.

    Attributes:
        first: Detection rows. In a nested pair, this is the parent.
        second: Detection rows. In a nested pair, this is the part.
        similarity: From 0 for no match to 1 for a perfect match.
        coverage: The fraction of the parent that the part covers, or 0 if the pair is not nested.
    """

    first: Array
    second: Array
    similarity: Array
    coverage: Array

    def select_between(self, detection_mask: Array) -> Links:
        """Return the links whose two detections are both in `detection_mask`."""
        keep = detection_mask[self.first] & detection_mask[self.second]
        return Links(*(column[keep] for column in self))


def find_links(
    detections: Detections, windows: WindowSet, window_rows: Array, rows: Array, rule: BoxRule
) -> Links:
    """Find the links among the given `rows` of `detections`.

    Raises:
        InputError: Too many detections overlap at one location.
    """
    batches = []
    for first, second in _iter_nearby_pairs(detections.bounds[rows], rule.search_distance):
        first, second = rows[first], rows[second]
        # Keep each pair once, and none within one window.
        is_ordered = window_rows[first] < window_rows[second]
        first, second = first[is_ordered], second[is_ordered]
        overlaps = _intersect_bounds(
            windows.bounds[window_rows[first]], windows.bounds[window_rows[second]]
        )
        similarity, first_containment, second_containment = rule.compare(
            detections[first], detections[second], overlaps
        )
        first_is_part = _is_part(first_containment, second_containment)
        second_is_part = _is_part(second_containment, first_containment)
        coverage = first_is_part * second_containment + second_is_part * first_containment
        # Several boxes can each fill a small window overlap and tie in similarity. Ties go to
        # equal labels, and then to the larger compared area.
        intersections = _intersect_bounds(detections.bounds[first], detections.bounds[second])
        compared_area = compute_box_areas(intersections) + compute_box_areas(overlaps)
        strongest = _select_strongest(first, np.maximum(similarity, coverage))
        columns = first, second, similarity, coverage, first_is_part, compared_area
        batches.append([column[strongest] for column in columns])

    first, second, similarity, coverage, first_is_part, compared_area = (
        np.concatenate(column) for column in zip(*batches, strict=True)
    )
    labels_differ = detections.labels[first] != detections.labels[second]
    order = np.lexsort([second, first, -compared_area, labels_differ, -similarity.round(4)])
    parents = np.where(first_is_part, second, first)
    parts = np.where(first_is_part, first, second)
    return Links(parents[order], parts[order], similarity[order], coverage[order])


def _is_part(containment: Array, coverage: Array) -> Array:
    return (containment >= _MIN_PART_CONTAINMENT) & (coverage <= _MAX_PART_COVERAGE)


def _select_strongest(detection_rows: Array, strength: Array) -> Array:
    """Return the indices of the strongest non-zero links of each detection, up to the limit."""
    order = np.lexsort([-strength, detection_rows])
    sorted_rows = detection_rows[order]
    rank = np.arange(len(order)) - np.searchsorted(sorted_rows, sorted_rows)
    return order[(rank < _MAX_LINKS_PER_DETECTION) & (strength[order] > 0)]


def _iter_nearby_pairs(bounds: Array, distance: float) -> Iterator[tuple[Array, Array]]:
    """Yield the row pairs of N x 4 `bounds` less than `distance` apart, in bounded batches."""
    bounds = bounds + distance / 2 * (1 - 1e-6) * np.array([-1, -1, 1, 1])
    boxes = shapely.box(*bounds.T)
    tree = shapely.STRtree(boxes)
    # The overlap count along either axis is an upper bound on a box's number of neighbors.
    max_neighbor_counts = np.minimum(
        _count_overlapping_intervals(bounds[:, 0], bounds[:, 2]),
        _count_overlapping_intervals(bounds[:, 1], bounds[:, 3]),
    )
    batch_starts = np.flatnonzero(np.diff(max_neighbor_counts.cumsum() // _PAIRS_PER_BATCH)) + 1
    over_limit_count = 0
    for rows in np.split(np.arange(len(bounds)), batch_starts):
        batch_rows, neighbor_rows = tree.query(boxes[rows])
        over_limit_count += int((np.bincount(batch_rows) > _MAX_OVERLAP_COUNT).sum())
        if over_limit_count > _MAX_DETECTIONS_OVER_LIMIT:
            x, y = bounds[rows[0], :2]
            raise InputError(
                f"The number of overlapping detections near pixel {x:.0f}, {y:.0f} exceeds the "
                f"limit of {_MAX_OVERLAP_COUNT:,}. Remove duplicates first, by non-maximum "
                "suppression. When predicting, set nms_thresh=0.5."
            )
        yield rows[batch_rows], neighbor_rows


def _count_overlapping_intervals(starts: Array, stops: Array) -> Array:
    return np.sort(starts).searchsorted(stops, "right") - np.sort(stops).searchsorted(starts)


def _intersect_bounds(first: Array, second: Array) -> Array:
    return np.hstack(
        [np.maximum(first[:, :2], second[:, :2]), np.minimum(first[:, 2:], second[:, 2:])]
    )


def group_matches(window_rows: Array, first: Array, second: Array) -> Array:
    """Return a group ID for each detection, with at most one detection per window in a group.

    The links from `first` to `second` are applied in order. One that would put two detections of
    the same window in a group is skipped.
    """
    groups = find_connected_components(len(window_rows), first, second)
    linked_rows = np.unique(np.r_[first, second])
    window_count = window_rows.max(initial=0) + 1
    keys = groups[linked_rows].astype(np.int64) * window_count + window_rows[linked_rows]
    unique_keys, counts = np.unique(keys, return_counts=True)
    conflicting_groups = unique_keys[counts > 1] // window_count
    conflicts = np.flatnonzero(np.isin(groups[first], conflicting_groups))
    if not len(conflicts):
        return groups

    # Only components with a repeated window need the sequential pass.
    is_accepted = np.ones(len(first), bool)
    group_by_row: dict[int, dict[int, int]] = {}  # A group maps window rows to detection rows.
    columns = first, second, window_rows[first], window_rows[second]
    for link_index, first_row, second_row, first_window, second_window in zip(
        conflicts.tolist(), *(column[conflicts].tolist() for column in columns), strict=True
    ):
        first_group = group_by_row.setdefault(first_row, {first_window: first_row})
        second_group = group_by_row.setdefault(second_row, {second_window: second_row})
        if first_group.keys().isdisjoint(second_group):
            first_group |= second_group
            group_by_row.update(dict.fromkeys(second_group.values(), first_group))
        else:
            is_accepted[link_index] = False
    return find_connected_components(len(window_rows), first[is_accepted], second[is_accepted])


def find_splits(window_rows: Array, groups: Array, links: Links) -> tuple[Array, Array]:
    """Find the objects that one window detected whole and another window as several parts.

    Returns:
        The detection rows of the parents and of their parts, with one entry per pair.
    """
    is_nested = links.coverage > 0
    parents, parts = links.first[is_nested], links.second[is_nested]
    coverage = links.coverage[is_nested]
    parent_windows, part_windows = window_rows[parents], window_rows[parts]
    window_count = window_rows.max(initial=0) + 1
    group_offsets = groups.astype(np.int64) * window_count
    group_window_keys = group_offsets + window_rows
    split_keys = parents * window_count + part_windows

    # A pair is rejected if either detection already matches something else in the other's window.
    is_same_group = groups[parents] == groups[parts]
    part_has_match = np.isin(group_offsets[parts] + parent_windows, group_window_keys)
    parent_has_match = np.isin(group_offsets[parents] + part_windows, group_window_keys)
    parent_matches_a_part = np.isin(split_keys, split_keys[is_same_group])
    is_eligible = (is_same_group | ~part_has_match) & (parent_matches_a_part | ~parent_has_match)

    split_ids = np.unique(split_keys[is_eligible], return_inverse=True)[1]
    total_coverage = np.bincount(split_ids, coverage[is_eligible])
    is_split = (np.bincount(split_ids) > 1) & (total_coverage >= _MIN_TOTAL_COVERAGE)
    return parents[is_eligible][is_split[split_ids]], parts[is_eligible][is_split[split_ids]]
