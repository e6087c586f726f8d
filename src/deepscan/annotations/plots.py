"""Plots: the fully labeled regions of images that are only partly labeled.

A frame from `read_annotations` stores its plots in `attrs["plots"]`. An image that has no plot
is labeled in full.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from deepscan.geo.geometry import Array
from deepscan.io.aoi import AreaOfInterest, read_aoi
from deepscan.io.image_resolver import ImageResolver
from deepscan.settings.base import VectorLike

#: Starts the ID of a plot that `sample` did not draw.
UNSAMPLED_ID_PREFIX = "area-"

#: An image is searched for unlabeled regions on a grid. A cell's side is at least this many
#: pixels, and at least this many times the median side of an object.
_MIN_CELL_SIZE_PX = 200
_MIN_CELL_SIZE_OBJECTS = 5


class LabeledPlot(NamedTuple):
    """A fully labeled region of one image. It may contain no object."""

    #: A plot that spans several images has a `LabeledPlot` on each, with the same ID.
    id: str
    image: str
    #: A polygon in the image's pixels.
    outline: shapely.Geometry


def read_labeled_area(aoi: VectorLike | None) -> AreaOfInterest | None:
    """Read the `aoi` of annotations. `None` and `"all"` (images are fully labeled) give `None`."""
    if aoi is None or (isinstance(aoi, str) and aoi == "all"):
        return None
    return read_aoi(aoi)


def get_labeled_plots(frame: pd.DataFrame) -> list[LabeledPlot]:
    """Return the plots of a frame from `read_annotations`."""
    return [
        LabeledPlot(plot_id, image, shapely.from_wkt(wkt))
        for plot_id, image, wkt in frame.attrs.get("plots", ())
    ]


def serialize_plots(plots: Iterable[LabeledPlot]) -> list[tuple[str, str, str]]:
    """Convert plots to `(id, image, WKT)` tuples, which pandas can copy, compare and save."""
    return [(plot.id, plot.image, plot.outline.wkt) for plot in plots]


def is_sampled_plot_id(plot_id: str) -> bool:
    """Return whether `plot_id` comes from `sample`, and is therefore unique across files."""
    return bool(plot_id) and not plot_id.startswith(UNSAMPLED_ID_PREFIX)


def merge_plot_outlines(plots: Iterable[LabeledPlot]) -> dict[str, shapely.Geometry]:
    """Map each image to the union of its plots, as a prepared geometry in pixels."""
    outlines_by_image = defaultdict(list)
    for plot in plots:
        outlines_by_image[plot.image].append(plot.outline)
    unions = {image: shapely.union_all(outlines) for image, outlines in outlines_by_image.items()}
    shapely.prepare(list(unions.values()))
    return unions


def filter_to_plots(frame: gpd.GeoDataFrame, plots: Sequence[LabeledPlot]) -> gpd.GeoDataFrame:
    """Return the annotations that intersect `plots`, and drop the images that have no plot.

    Args:
        frame: Annotations with `image_path`, and geometry in pixels.
        plots: The labeled regions.

    Returns:
        A frame with a new index, whose `attrs` hold only `plots` and `empty_images`.
    """
    geometries = frame.geometry.to_numpy()
    rows_by_image = frame.groupby("image_path").indices
    outlines = merge_plot_outlines(plots)
    in_plot = np.zeros(len(frame), bool)
    for image in outlines.keys() & rows_by_image.keys():
        rows = rows_by_image[image]
        in_plot[rows] = shapely.intersects(outlines[image], geometries[rows])
    frame = frame[in_plot].reset_index(drop=True)
    images_with_objects = set(frame["image_path"].unique())
    frame.attrs = {
        "empty_images": [image for image in outlines if image not in images_with_objects],
        "plots": serialize_plots(plots),
    }
    return frame


def drop_rows_in_sampled_plots(
    frame: gpd.GeoDataFrame, plots: Sequence[LabeledPlot]
) -> gpd.GeoDataFrame:
    """Drop the annotations whose centroid is in one of `plots` that `sample` drew.

    Two draws can select the same ground, whose objects would otherwise be counted twice.
    """
    outlines = merge_plot_outlines(plot for plot in plots if is_sampled_plot_id(plot.id))
    if not outlines:
        return frame
    row_outlines = np.array([outlines.get(image) for image in frame["image_path"]], object)
    return frame[~shapely.intersects(row_outlines, shapely.centroid(frame.geometry.to_numpy()))]


def find_partly_labeled_images(
    frame: gpd.GeoDataFrame, resolver: ImageResolver, detections: gpd.GeoDataFrame | None = None
) -> list[str]:
    """Return the large images without plots whose annotations cover only a small part of them.

    Args:
        frame: Annotations from `read_annotations`.
        resolver: Provides the image sizes. Images that it cannot open are skipped.
        detections: Predictions with the same image names, in pixels. They distinguish unlabeled
            regions from regions that contain no object.
    """
    images_with_plots = {plot.image for plot in get_labeled_plots(frame)}
    annotation_bounds = shapely.bounds(frame.geometry.to_numpy())
    if detections is None:
        detection_bounds, detection_rows, min_cell_count = np.empty((0, 4)), {}, 25
    else:
        detection_bounds = detections.geometry.bounds.to_numpy()
        detection_rows, min_cell_count = detections.groupby("image_path").indices, 9

    partly_labeled_images = []
    for image, rows in frame.groupby("image_path", sort=False).indices.items():
        if image in images_with_plots or not resolver.has_image(image):
            continue
        profile = resolver.get_profile(image)
        image_size = np.array([profile.width, profile.height])
        bounds = annotation_bounds[rows]
        object_size = np.median(bounds[:, 2:] - bounds[:, :2])
        cell_size = max(_MIN_CELL_SIZE_PX, _MIN_CELL_SIZE_OBJECTS * object_size)
        grid_size = (image_size // cell_size).clip(1).astype(int)
        if grid_size.prod() < min_cell_count:
            continue
        labeled_cells = _compute_cell_indices(bounds, image_size, grid_size)
        is_cell_labeled = np.bincount(labeled_cells, minlength=grid_size.prod()) > 0
        if detections is None:
            is_partly_labeled = is_cell_labeled.mean() < 0.4
        else:
            bounds = detection_bounds[detection_rows.get(image, [])]
            detection_cells = _compute_cell_indices(bounds, image_size, grid_size)
            in_unlabeled_cell = ~is_cell_labeled[detection_cells]
            is_partly_labeled = in_unlabeled_cell.sum() >= 10 and in_unlabeled_cell.mean() > 0.4
        if is_partly_labeled:
            partly_labeled_images.append(image)
    return partly_labeled_images


def _compute_cell_indices(bounds: Array, image_size: Array, grid_size: Array) -> Array:
    """Return the flat index of the grid cell under each box center. Both sizes are (x, y)."""
    centers = (bounds[:, :2] + bounds[:, 2:]) / 2
    cells = (centers / image_size * grid_size).astype(int)
    return np.ravel_multi_index(tuple(cells.T), tuple(grid_size), mode="clip")
