"""Restriction of an evaluation to the labeled plots, without bias from objects on their edges."""

import logging
from dataclasses import replace

import numpy as np
import shapely

from deepscan.annotations.plots import find_partly_labeled_images
from deepscan.errors import format_image_names
from deepscan.evaluation.alignment import AlignedData
from deepscan.evaluation.matching import (
    CandidatePairs,
    GroupedGeometries,
    compute_centroids,
    match_pairs,
    query_intersecting_bounds,
)
from deepscan.geo.geometry import Array, translate_geometries

logger = logging.getLogger(__name__)

#: Added to centers, in pixels, so that a plot includes two of its edges and excludes the other two.
_CENTER_OFFSET = (3e-4, 2e-4)


def warn_if_partly_labeled(aligned: AlignedData) -> None:
    """Warn if images without plots have many predictions in regions that have no labels."""
    if aligned.plots or not aligned.has_rasters:
        return
    if names := find_partly_labeled_images(aligned.truth, aligned.resolver, aligned.predictions):
        logger.warning(
            "Much of the %s has no labels, and every prediction there counts as false. If only "
            "some plots were labeled, pass them as aoi. If the labels are complete, set aoi=all.",
            format_image_names(names),
        )


def restrict_to_plots(
    aligned: AlignedData, pairs: CandidatePairs, scores: Array
) -> tuple[AlignedData, CandidatePairs]:
    """Keep the predictions and labels that count inside `aligned.plots`.

    Matching runs first. A match is then located at its label's center and any other object at its
    own center, so that a plot edge never separates a label from its prediction.

    Args:
        aligned: The data to restrict. An image without plots is kept whole.
        pairs: The candidate pairs of `aligned`.
        scores: The score of each prediction.

    Returns:
        The remaining rows, with a `plot_id` column, and `pairs` reindexed to them. Without plots,
        both arguments are returned unchanged.
    """
    if not aligned.plots:
        return aligned, pairs
    index_by_name = {name: index for index, name in enumerate(aligned.images)}
    plot_images = np.array([index_by_name[plot.image] for plot in aligned.plots])
    outlines = np.array([plot.outline for plot in aligned.plots], object)
    outlines = translate_geometries(outlines, aligned.offsets[plot_images])
    shapely.prepare(outlines)
    plots = GroupedGeometries(outlines, aligned.mosaic_ids[plot_images])

    prediction_centers = _compute_centers(aligned.to_mosaic_pixels(aligned.predictions))
    truth_centers = _compute_centers(aligned.to_mosaic_pixels(aligned.truth))
    prediction_plots = _find_containing_plots(prediction_centers, plots)
    truth_plots = _find_containing_plots(truth_centers, plots)
    has_no_plots = ~np.isin(np.arange(len(aligned.images)), plot_images)
    prediction_images = aligned.get_image_indices(aligned.predictions)
    keep_prediction = (prediction_plots >= 0) | has_no_plots[prediction_images]
    keep_truth = (truth_plots >= 0) | has_no_plots[aligned.get_image_indices(aligned.truth)]

    pair_rows = match_pairs(pairs, scores)
    matched_rows = np.flatnonzero(pair_rows >= 0)
    matched_truth_rows = pairs.truth_rows[pair_rows[matched_rows]]
    # On average, as many matches have only their prediction inside a plot as only their label. If
    # the labels stop at the edge, the former look like false positives. So the same number of the
    # false positives nearest to the edge is excluded.
    only_label_inside = keep_truth[matched_truth_rows] & ~keep_prediction[matched_rows]
    exclusion_count = only_label_inside.sum() - (~keep_truth).sum()
    if exclusion_count > 0:
        false_rows = np.flatnonzero((pair_rows < 0) & (prediction_plots >= 0))
        edge_distances = _measure_edge_distances(prediction_centers, false_rows, plots)
        max_match_distance = shapely.distance(
            prediction_centers.geometries[matched_rows],
            truth_centers.geometries[matched_truth_rows],
        ).max()
        nearest = np.argsort(edge_distances)[:exclusion_count]
        nearest = nearest[edge_distances[nearest] <= max_match_distance]
        keep_prediction[false_rows[nearest]] = False
    keep_prediction[matched_rows] = keep_truth[matched_truth_rows]
    prediction_plots[matched_rows] = truth_plots[matched_truth_rows]

    pairs = pairs.select(keep_prediction[pairs.prediction_rows] & keep_truth[pairs.truth_rows])
    pairs = CandidatePairs(
        keep_prediction.cumsum()[pairs.prediction_rows] - 1,
        keep_truth.cumsum()[pairs.truth_rows] - 1,
        pairs.values,
    )
    plot_ids = np.array([*(plot.id for plot in aligned.plots), ""])  # Index -1 selects "".
    predictions = aligned.predictions.assign(plot_id=plot_ids[prediction_plots])[keep_prediction]
    truth = aligned.truth.assign(plot_id=plot_ids[truth_plots])[keep_truth]
    return replace(aligned, predictions=predictions, truth=truth), pairs


def _compute_centers(objects: GroupedGeometries) -> GroupedGeometries:
    centers = shapely.points(compute_centroids(objects.geometries) + _CENTER_OFFSET)
    return GroupedGeometries(centers, objects.groups)


def _find_containing_plots(points: GroupedGeometries, plots: GroupedGeometries) -> Array:
    """Return the index of the plot that contains each point, or -1."""
    point_bounds, plot_bounds = shapely.bounds(points.geometries), shapely.bounds(plots.geometries)
    point_rows, plot_rows = query_intersecting_bounds(
        point_bounds, points.groups, plot_bounds, plots.groups
    )
    is_inside = shapely.intersects(plots.geometries[plot_rows], points.geometries[point_rows])
    plot_indices = np.full(len(point_bounds), -1)
    plot_indices[point_rows[is_inside]] = plot_rows[is_inside]
    return plot_indices


def _measure_edge_distances(
    points: GroupedGeometries, rows: Array, plots: GroupedGeometries
) -> Array:
    """Return the distance from the given `rows` of `points` to the edge of their group's plots."""
    groups = points.groups[rows]
    boundaries = {
        group: shapely.union_all(plots.geometries[plots.groups == group]).boundary
        for group in np.unique(groups)
    }
    return shapely.distance([boundaries[group] for group in groups], points.geometries[rows])
