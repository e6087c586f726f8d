"""The default matching distance of points, which is derived from the labels."""

import numpy as np
import shapely
from scipy.spatial import KDTree

from deepscan.evaluation.alignment import AlignedData
from deepscan.evaluation.matching import GroupedGeometries, compute_centroids
from deepscan.geo.geometry import Array, compute_box_areas

#: Spacing is the distance to this neighbor. Unlike the nearest, it gives about the same value for
#: a plantation, a random stand and nesting pairs of equal density.
_NEIGHBOR_RANK = 4
#: Circles of this fraction of the spacing cover about 30% of the area among the labels, so random
#: points there get an F1 of about 0.25.
_SPACING_FRACTION = 0.3
#: The limit for sparse point labels, by unit. The two are equal at 0.1 meters per pixel.
_MAX_DISTANCES = {"metres": 6.0, "pixels": 60.0}
#: The distance in either unit if the labels have neither a size nor a spacing.
_FALLBACK_DISTANCE = 6.0


def compute_default_distance(aligned: AlignedData, scales: Array, unit: str) -> float:
    """Return the largest distance at which two centers match, to two significant digits.

    It is a fraction of the labels' median spacing, and at most their median radius. It does not
    depend on the predictions, so all models are scored alike on the same labels.

    Args:
        aligned: The data to score.
        scales: For each image, the size of a pixel along x and y in `unit`.
        unit: "metres" or "pixels".
    """
    truth = aligned.to_mosaic_pixels(aligned.truth)
    if not len(truth.geometries):
        return _FALLBACK_DISTANCE
    pixel_areas = scales.prod(axis=1)
    box_areas = compute_box_areas(shapely.bounds(truth.geometries)) * pixel_areas[truth.groups]
    radius = np.sqrt(np.median(box_areas)) / 2
    # A plot or image with few labels lacks neighbors, so its density limits the spacing.
    labeled_areas = np.bincount(aligned.mosaic_ids, _compute_labeled_areas(aligned) * pixel_areas)
    areas_per_label = labeled_areas[truth.groups] / np.bincount(truth.groups)[truth.groups]
    uniform_spacings = np.sqrt(_NEIGHBOR_RANK * areas_per_label / np.pi)
    spacing = np.median(np.minimum(_measure_spacings(truth, scales), uniform_spacings))
    if 0 < spacing < np.inf:
        distance = min(_SPACING_FRACTION * spacing, radius or _MAX_DISTANCES[unit])
    else:
        distance = radius or _FALLBACK_DISTANCE
    return float(f"{distance:.2g}")


def _measure_spacings(labels: GroupedGeometries, scales: Array) -> Array:
    """Return each label's distance to its neighbor of `_NEIGHBOR_RANK` in its group, or inf."""
    points = compute_centroids(labels.geometries) * scales[labels.groups]
    # A third coordinate separates the groups by more than any distance within one.
    max_distance = np.ptp(points, axis=0).sum() + 1
    points = np.column_stack([points, labels.groups * 2 * max_distance])
    distances, _ = KDTree(points).query(
        points, [_NEIGHBOR_RANK + 1], distance_upper_bound=max_distance
    )
    return distances[:, 0]


def _compute_labeled_areas(aligned: AlignedData) -> Array:
    """Return the area of each image's plots, or else of the image, in square pixels, or inf."""
    plot_areas: dict[str, float] = {}
    for plot in aligned.plots:
        plot_areas[plot.image] = plot_areas.get(plot.image, 0) + plot.outline.area
    areas = np.full(len(aligned.images), np.inf)
    for index, name in enumerate(aligned.images):
        if name in plot_areas:
            areas[index] = plot_areas[name]
        elif aligned.resolver.has_image(name):
            profile = aligned.resolver.get_profile(name)
            areas[index] = profile.width * profile.height
    return areas
