"""The streaming merge of the detections from one raster's overlapping windows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from deepscan.geo.detections import Detections
from deepscan.geo.geometry import Array, compute_box_areas, find_connected_components
from deepscan.mosaic.links import Links, find_links, find_splits, group_matches
from deepscan.mosaic.rules import RULES_BY_KIND, BoxRule
from deepscan.mosaic.windows import WindowSet

#: Windows per chunk. A bounded chunk keeps the run time linear in the number of detections.
_CHUNK_SIZE = 256


class DetectionMerger:
    """Merges detections into objects, and buffers only those that later windows can still change.

    A margin is the distance to the nearest window edge that is not on the raster's border.

    1. Only detections from different windows are compared, inside the overlap of those windows.
    2. Matches form groups with at most one detection per window. If one window detected an object
       and another its parts, the window with the larger margin at the object's center decides.
    3. A group yields its best detection that is not truncated, or else the union of its members.
    4. An unmatched detection is kept only if its window has the largest margin at its center.

    Args:
        extent: The raster's `xmin, ymin, xmax, ymax`. All coordinates are in the raster's pixels.
        iou_threshold: The minimum IoU of a match between boxes or polygons.
        point_distance: The distance in model pixels below which points match.
        pixel_scale: Raster pixels per pixel of the model's input.
        score_tiers: Descending score thresholds. The rules run on the detections at or above each
            in turn, and then on all. A lower tier only adds objects, so low-scoring detections
            never change the objects of a higher tier.
    """

    def __init__(
        self,
        extent: Array,
        iou_threshold: float,
        point_distance: float,
        pixel_scale: float = 1.0,
        score_tiers: Sequence[float] = (),
    ) -> None:
        self._rule_arguments = iou_threshold, point_distance, pixel_scale
        self._tier_limits = np.array([np.inf, *score_tiers, -np.inf], np.float32).tolist()
        self._windows = WindowSet(np.empty(0, np.int64), np.empty((0, 4)), np.asarray(extent))
        self._pending = Detections.create_empty()

    def iter_merged(
        self,
        window_count: int,
        get_bounds: Callable[[Array], Array],
        read_chunk: Callable[[int, int], tuple[Detections, Array]],
        row_length: int = 0,
    ) -> Iterator[Detections]:
        """Yield the objects that become final after each chunk of windows.

        Args:
            window_count: The number of windows, which are indexed in row-major order.
            get_bounds: Returns the N x 4 bounds of N window indices.
            read_chunk: Takes a start and a stop window index. Returns the detections of that range
                sorted by window, and the indices of its windows that were predicted.
            row_length: The number of windows in a grid row. A chunk is at least this long.
        """
        chunk_size = max(_CHUNK_SIZE, row_length)
        for start in range(0, window_count, chunk_size):
            stop = min(start + chunk_size, window_count)
            detections, window_indices = read_chunk(start, stop)
            next_y = get_bounds(np.array([stop]))[0, 1] if stop < window_count else np.inf
            yield self._merge_chunk(detections, window_indices, get_bounds(window_indices), next_y)

    def _merge_chunk(
        self, new_detections: Detections, window_indices: Array, window_bounds: Array, next_y: float
    ) -> Detections:
        """Add a chunk and return the final objects. `next_y` is the least ymin of later windows."""
        detections = Detections.concatenate([self._pending, new_detections])
        windows = WindowSet(
            np.concatenate([self._windows.indices, window_indices]),
            np.concatenate([self._windows.bounds, window_bounds]),
            self._windows.extent,
        )
        rule = RULES_BY_KIND[detections.kind](*self._rule_arguments)
        window_rows = np.searchsorted(windows.indices, detections.window_indices)
        is_in_overlap = ~windows.is_isolated(window_rows, detections.bounds, rule.search_distance)
        links = find_links(detections, windows, window_rows, np.flatnonzero(is_in_overlap), rule)

        # A whole component stays pending if any of its detections can reach a later window.
        components = find_connected_components(len(detections), links.first, links.second)
        reaches_later_window = detections.bounds[:, 3] + rule.search_distance >= next_y
        is_pending = np.isin(components, components[reaches_later_window])
        self._pending = detections[is_pending]
        min_pending_y = self._pending.bounds[:, 1].min(initial=next_y)
        self._windows = windows[windows.bounds[:, 3] >= min_pending_y]

        chunk = _Chunk(detections, windows, window_rows, is_in_overlap, rule)
        is_consumed = np.zeros(len(detections), bool)
        source_rows, objects = [np.empty(0, np.intp)], [detections[:0]]
        for upper_score, lower_score in pairwise(self._tier_limits):
            is_active = ~is_pending & (detections.scores >= lower_score)
            is_in_tier = is_active & (detections.scores < upper_score)
            if is_in_tier.any():
                tier_rows, tier_objects, is_used = chunk.merge_tier(
                    links.select_between(is_active), is_active, is_in_tier, is_consumed
                )
                source_rows.append(tier_rows)
                objects.append(tier_objects)
                is_consumed |= is_used
        return Detections.concatenate(objects)[np.argsort(np.concatenate(source_rows))]


@dataclass(frozen=True)
class _Chunk:
    """The detections that are merged together, and their windows.

    Attributes:
        window_rows: Each detection's row in `windows`.
        is_in_overlap: Whether each detection may be within the search distance of another window.
    """

    detections: Detections
    windows: WindowSet
    window_rows: Array
    is_in_overlap: Array
    rule: BoxRule

    def merge_tier(
        self, links: Links, is_active: Array, is_in_tier: Array, is_consumed: Array
    ) -> tuple[Array, Detections, Array]:
        """Compute the objects that one score tier adds.

        Args:
            links: The links between active detections.
            is_active: Mask of the detections in this tier or a higher one.
            is_in_tier: Mask of the detections in this tier.
            is_consumed: Mask of the detections that already belong to an object of a higher tier.

        Returns:
            The row of each new object's best detection, the new objects, and a mask of the
            detections that they consume.
        """
        detections, windows, window_rows = self.detections, self.windows, self.window_rows
        is_match = links.similarity > 0
        groups = group_matches(window_rows, links.first[is_match], links.second[is_match])
        parents, parts = find_splits(window_rows, groups, links)
        # A cluster is a set of groups that are connected by splits.
        clusters = find_connected_components(len(groups), groups[parents], groups[parts])[groups]
        is_active = is_active & ~np.isin(clusters, clusters[is_consumed])

        margins = windows.compute_margins(window_rows, detections.bounds)
        is_in_split = np.isin(clusters, clusters[parents])
        for members in _partition_rows(np.flatnonzero(is_in_split & is_active), clusters):
            parent_rows = np.intersect1d(members, parents)
            part_rows = np.intersect1d(members, parts)
            if self._should_keep_parts(members, parent_rows, part_rows, margins):
                parent_group_rows = members[np.isin(groups[members], groups[parent_rows])]
                is_active[np.setdiff1d(parent_group_rows, part_rows)] = False
            else:
                # The parts join the parent's group, where a margin of 0 marks them as truncated.
                margins[np.setdiff1d(members, parent_rows)] = 0
                groups[members] = groups[parent_rows[0]]

        is_active &= np.isin(groups, groups[is_in_tier & is_active])
        is_grouped = is_active & (np.bincount(groups, is_active)[groups] > 1)
        is_singleton = is_active & ~is_grouped
        unmatched_rows = np.flatnonzero(is_singleton & self.is_in_overlap & ~is_in_split)
        is_singleton[unmatched_rows] = windows.has_largest_margin(
            window_rows[unmatched_rows], detections[unmatched_rows].centers
        )

        grouped_rows = np.flatnonzero(is_grouped)
        best_indices, merged = _merge_groups(
            detections[grouped_rows], groups[grouped_rows], margins[grouped_rows], self.rule
        )
        best_rows = grouped_rows[best_indices]
        # An object that depends on a detection of this tier scores no higher than that detection.
        score_limits = np.full(len(detections), -np.inf, merged.scores.dtype)
        is_limiting = is_grouped & is_in_tier
        np.maximum.at(score_limits, groups[is_limiting], detections.scores[is_limiting])
        merged = replace(merged, scores=np.minimum(merged.scores, score_limits[groups[best_rows]]))
        objects = Detections.concatenate([detections[is_singleton], merged])
        return np.r_[np.flatnonzero(is_singleton), best_rows], objects, is_singleton | is_grouped

    def _should_keep_parts(
        self, members: Array, parent_rows: Array, part_rows: Array, margins: Array
    ) -> bool:
        """Return whether a cluster's parts replace its parents.

        They do if none is truncated, and one of their windows has the largest margin at the center
        of the largest parent.
        """
        parents = self.detections[parent_rows]
        center = parents.centers[compute_box_areas(parents.bounds).argmax()]
        member_windows = self.window_rows[members]
        center_margins = self.windows.compute_margins(member_windows, np.tile(center, 2))
        if member_windows[center_margins.argmax()] not in self.window_rows[part_rows]:
            return False
        return not self.rule.is_truncated(margins[part_rows]).any()


def _partition_rows(rows: Array, keys: Array) -> list[Array]:
    """Split `rows` into one non-empty array per distinct value of `keys[rows]`."""
    if not len(rows):
        return []
    rows = rows[np.argsort(keys[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(keys[rows])) + 1)


def _merge_groups(
    detections: Detections, groups: Array, margins: Array, rule: BoxRule
) -> tuple[Array, Detections]:
    """Reduce each group to one object. Return the rows of the best detections, and the objects."""
    order = np.lexsort([*rule.compute_sort_keys(detections, margins), groups])
    is_group_start = np.diff(groups[order], prepend=-1) != 0
    best_rows = order[is_group_start]
    # Complete detections sort first, so if the best is truncated then all of its group are.
    needs_union = rule.is_truncated(margins[best_rows])
    complete_rows, truncated_rows = best_rows[~needs_union], best_rows[needs_union]
    if not len(truncated_rows):
        return complete_rows, detections[complete_rows]
    is_fragment = needs_union[is_group_start.cumsum() - 1]
    unions = rule.merge_fragments(
        detections[truncated_rows],
        detections[order[is_fragment]],
        np.flatnonzero(is_group_start[is_fragment]),
    )
    objects = Detections.concatenate([detections[complete_rows], unions])
    return np.r_[complete_rows, truncated_rows], objects
