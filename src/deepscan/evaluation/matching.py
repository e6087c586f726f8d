"""Search for candidate pairs of a prediction and a label, and one-to-one matching among them."""

from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial import KDTree

from deepscan.geo.geometry import Array

#: IoUs and distances are rounded to this, so that reprojection error does not break ties.
_DECIMALS = 6


class GroupedGeometries(NamedTuple):
    """N shapely geometries with an integer group each. Only members of one group can match."""

    geometries: Array
    groups: Array


class CandidatePairs(NamedTuple):
    """The pairs that satisfy the matching rule, most similar first.

    Attributes:
        prediction_rows: The position of each pair's prediction.
        truth_rows: The position of each pair's label.
        values: The IoU or distance of each pair.
    """

    prediction_rows: Array
    truth_rows: Array
    values: Array

    def select(self, indexer: Array) -> CandidatePairs:
        """Return the pairs that a boolean mask or an index array selects."""
        return CandidatePairs(*(column[indexer] for column in self))


def query_intersecting_bounds(
    first: Array, first_groups: Array, second: Array, second_groups: Array
) -> tuple[Array, Array]:
    """Return the row pairs of two N x 4 bounds arrays that share a group and touch or overlap."""
    # Groups have overlapping coordinates. Offsetting each along x lets them share one STRtree.
    group_offset = np.array([1, 0, 1, 0]) * (2 * np.abs(np.r_[first, second]).max(initial=0) + 1)
    tree = shapely.STRtree(shapely.box(*(second + second_groups[:, None] * group_offset).T))
    first_boxes = shapely.box(*(first + first_groups[:, None] * group_offset).T)
    first_rows, second_rows = tree.query(first_boxes)
    return first_rows, second_rows


def find_iou_pairs(
    predictions: GroupedGeometries,
    truth: GroupedGeometries,
    iou_threshold: float,
    *,
    use_outlines: bool,
) -> CandidatePairs:
    """Find the pairs above `iou_threshold`, by their bounding boxes unless `use_outlines`."""
    prediction_bounds = shapely.bounds(predictions.geometries)
    truth_bounds = shapely.bounds(truth.geometries)
    prediction_rows, truth_rows = query_intersecting_bounds(
        prediction_bounds, predictions.groups, truth_bounds, truth.groups
    )
    first, second = prediction_bounds[prediction_rows], truth_bounds[truth_rows]
    sides = np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])
    intersection = sides.clip(0).prod(axis=1)
    if use_outlines:
        predicted_polygons = shapely.make_valid(predictions.geometries)
        truth_polygons = shapely.make_valid(truth.geometries)
        area_sum = shapely.area(predicted_polygons)[prediction_rows]
        area_sum += shapely.area(truth_polygons)[truth_rows]
        # The boxes' intersection is an upper bound, which rejects most pairs cheaply.
        can_match = intersection > iou_threshold * (area_sum - intersection)
        prediction_rows, truth_rows = prediction_rows[can_match], truth_rows[can_match]
        area_sum = area_sum[can_match]
        intersection = shapely.area(
            shapely.intersection(predicted_polygons[prediction_rows], truth_polygons[truth_rows])
        )
    else:
        area_sum = (first[:, 2:] - first[:, :2]).prod(axis=1)
        area_sum += (second[:, 2:] - second[:, :2]).prod(axis=1)
    union = area_sum - intersection
    iou = np.divide(intersection, union, out=np.zeros(len(union)), where=intersection > 0)
    iou = iou.round(_DECIMALS)
    order = np.lexsort((truth_rows, -iou))
    pairs = CandidatePairs(prediction_rows, truth_rows, iou)
    return pairs.select(order[iou[order] > iou_threshold])


def find_containment_pairs(
    predictions: GroupedGeometries, truth: GroupedGeometries, scales: Array
) -> CandidatePairs:
    """Find the pairs of a point and a box or polygon that contains it. Either side may be points.

    A pair's value is the distance from the point to the centroid. Row g of `scales` converts the
    x and y of group g to the unit of distance.
    """
    tolerance = 10.0**-_DECIMALS
    padded_bounds = shapely.bounds(predictions.geometries) + tolerance * np.array([-1, -1, 1, 1])
    prediction_rows, truth_rows = query_intersecting_bounds(
        padded_bounds, predictions.groups, shapely.bounds(truth.geometries), truth.groups
    )
    first, second = predictions.geometries[prediction_rows], truth.geometries[truth_rows]
    is_contained = shapely.dwithin(first, second, tolerance)
    prediction_rows, truth_rows = prediction_rows[is_contained], truth_rows[is_contained]
    offsets = compute_centroids(first[is_contained]) - compute_centroids(second[is_contained])
    offsets *= scales[predictions.groups[prediction_rows]]
    distances = np.hypot(*offsets.T).round(_DECIMALS)
    pairs = CandidatePairs(prediction_rows, truth_rows, distances)
    return pairs.select(np.lexsort((truth_rows, distances)))


def find_distance_pairs(
    predictions: GroupedGeometries, truth: GroupedGeometries, scales: Array, max_distance: float
) -> CandidatePairs:
    """Find the pairs whose centroids are at most `max_distance` apart.

    Row g of `scales` converts the x and y of group g to the unit of `max_distance`.
    """
    radius = max_distance + 10.0**-_DECIMALS / 2

    def build_tree(side: GroupedGeometries) -> KDTree:
        points = compute_centroids(side.geometries) * scales[side.groups]
        # A third coordinate separates the groups by more than the search radius.
        return KDTree(np.column_stack([points, side.groups * 2 * radius]))

    neighbors = build_tree(predictions).sparse_distance_matrix(
        build_tree(truth), radius, output_type="ndarray"
    )
    pairs = CandidatePairs(neighbors["i"], neighbors["j"], neighbors["v"].round(_DECIMALS))
    return pairs.select(np.lexsort((pairs.truth_rows, pairs.values)))


def compute_centroids(geometries: Array) -> Array:
    """Return the N x 2 `x, y` of the centroids of N non-empty geometries."""
    return shapely.get_coordinates(shapely.centroid(geometries))


def match_pairs(pairs: CandidatePairs, scores: Array) -> Array:
    """Compute a maximum bipartite matching that gives priority to higher scores.

    Predictions are processed by descending score. Each takes its most similar unmatched label, or
    else frees one along an augmenting path. A matched prediction stays matched, so the matching is
    maximum at every score threshold at once.

    Args:
        pairs: The edges of the graph, most similar first.
        scores: The score of every prediction, including those that are in no pair.

    Returns:
        For each prediction, the row of `pairs` that matches it, or -1.
    """
    # An adjacency list: prediction p has the edges from starts[p] to starts[p + 1].
    pair_rows = np.argsort(pairs.prediction_rows, kind="stable")
    starts = np.searchsorted(pairs.prediction_rows[pair_rows], np.arange(len(scores) + 1))
    candidates = np.flatnonzero(np.diff(starts))
    # Among equal scores, the prediction with the most similar pair goes first.
    order = candidates[np.lexsort((pair_rows[starts[candidates]], -scores[candidates]))]
    label_by_edge, edge_starts = pairs.truth_rows[pair_rows].tolist(), starts.tolist()
    matched_edges = [-1] * len(scores)
    prediction_by_label: dict[int, int] = {}
    exhausted_labels: set[int] = set()  # No augmenting path passes through these.

    def find_augmenting_path(start: int) -> tuple[int | None, dict[int, tuple[int, int]]]:
        """Search breadth-first for an unmatched label.

        Return it or `None`, and the (prediction, edge) from which each visited label was reached.
        """
        predecessors, queue = {}, [start]
        for current in queue:
            for edge in range(edge_starts[current], edge_starts[current + 1]):
                label = label_by_edge[edge]
                if label not in predecessors and label not in exhausted_labels:
                    predecessors[label] = current, edge
                    if label not in prediction_by_label:
                        return label, predecessors
                    queue.append(prediction_by_label[label])
        return None, predecessors

    for prediction in order.tolist():
        best_edge = edge_starts[prediction]
        if label_by_edge[best_edge] not in prediction_by_label:  # The common case needs no search.
            prediction_by_label[label_by_edge[best_edge]] = prediction
            matched_edges[prediction] = best_edge
            continue
        free_label, predecessors = find_augmenting_path(prediction)
        if free_label is None:
            exhausted_labels.update(predecessors)
        while free_label is not None:
            predecessor, edge = predecessors[free_label]
            previous_edge = matched_edges[predecessor]
            prediction_by_label[free_label] = predecessor
            matched_edges[predecessor] = edge
            free_label = label_by_edge[previous_edge] if previous_edge >= 0 else None
    # An edge of -1 selects the appended -1.
    return np.append(pair_rows, -1)[matched_edges]
