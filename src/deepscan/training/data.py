"""Grouping of labels by raster, and the checks and statistics that planning needs of them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import geopandas as gpd
import numpy as np
import shapely

from deepscan.annotations.annotation_set import list_labeled_images
from deepscan.annotations.plots import (
    find_partly_labeled_images,
    get_labeled_plots,
    merge_plot_outlines,
)
from deepscan.errors import InputError, SettingsError, format_image_names
from deepscan.geo.geometry import Array, compute_box_areas
from deepscan.io.image_resolver import ImageResolver
from deepscan.raster.provenance import log_grouped
from deepscan.raster.read_config import (
    UNKNOWN_RESOLUTION,
    ReadConfig,
    ReadOverrides,
    resolve_read_config,
)
from deepscan.settings.training import TrainSettings

logger = logging.getLogger(__name__)

#: The side of the box that represents a point, in the model's pixels.
POINT_BOX_SIZE = 24
#: The source of an image that has no value in `source_column`, such as one with no objects.
_UNNAMED_SOURCE = "other"
#: The confidence of a label whose score equals the lower bound of `label_scores`.
_MIN_CONFIDENCE = 0.5


@dataclass(frozen=True, eq=False)
class LabeledRaster:
    """A raster and its N labeled objects. All coordinates are in the raster's pixels.

    Attributes:
        read_config: How the raster is read.
        bounds: N x 4 xmin, ymin, xmax and ymax. A point has zero width and height.
        labels: N class indices.
        class_names: N class names, including those that have no index.
        pixel_size_m: The width and height of a pixel in meters, if known.
        confidences: N values in 0 to 1, if `label_scores` applies.
        ignore_regions: The union of the regions that are marked to be ignored, if any.
        source_name: The raster's value in `source_column`, if that is set.
        plot_geometry: The union of the labeled plots, or `None` if the whole raster is labeled.
    """

    read_config: ReadConfig
    bounds: Array
    labels: Array
    class_names: Array
    pixel_size_m: Array | None = None
    confidences: Array | None = None
    ignore_regions: shapely.Geometry | None = None
    source_name: str | None = None
    plot_geometry: shapely.Geometry | None = None

    @cached_property
    def ignored_geometry(self) -> shapely.Geometry | None:
        """The area that may hold unlabeled objects: `ignore_regions`, and all outside the plots."""
        if self.plot_geometry is None:
            return self.ignore_regions
        outside_plots = shapely.box(0, 0, *self.size) - self.plot_geometry
        return shapely.union_all([outside_plots, self.ignore_regions])

    @property
    def size(self) -> Array:
        """The width and height in pixels."""
        return np.array([self.read_config.profile.width, self.read_config.profile.height])


def build_labeled_rasters(
    labels: gpd.GeoDataFrame, label_dict: Mapping[str, int], settings: TrainSettings
) -> list[LabeledRaster]:
    """Group `labels` by raster, and resolve how each raster is read, as prediction does.

    Args:
        labels: A frame from `read_annotations`. Its images without objects are included.
        label_dict: The index of each class. A class that it lacks gets the index -1.
        settings: The run's settings.
    """
    resolver = ImageResolver(settings.image, settings.image_crs)
    geometries = labels.geometry.to_numpy()
    bounds = shapely.bounds(geometries)
    is_object = get_object_mask(labels, settings)
    confidences = _compute_confidences(labels, settings)
    class_indices = labels["label"].map(label_dict).fillna(-1).to_numpy(np.int64)
    class_names = labels["label"].to_numpy()
    rows_by_image = labels.groupby("image_path", sort=False).indices
    source_by_image = _get_source_names(labels, settings.source_column)
    plots_by_image = merge_plot_outlines(get_labeled_plots(labels))

    rasters = []
    for image_name in list_labeled_images(labels):
        profile = resolver.get_profile(image_name)
        rows = rows_by_image.get(image_name, np.empty(0, int))
        object_rows, region_rows = rows[is_object[rows]], rows[~is_object[rows]]
        plot_geometry = plots_by_image.get(image_name)
        if plot_geometry is not None:
            # An object whose centroid is outside the plots has not been checked.
            is_inside = shapely.intersects(plot_geometry, shapely.centroid(geometries[object_rows]))
            plot_geometry = plot_geometry - shapely.union_all(geometries[object_rows[~is_inside]])
            object_rows = object_rows[is_inside]
        source_name = None
        if settings.source_column:
            source_name = source_by_image.get(image_name, _UNNAMED_SOURCE)
        read_config = resolve_read_config(profile, ReadOverrides.from_settings(settings))
        rasters.append(
            LabeledRaster(
                read_config=read_config,
                bounds=bounds[object_rows],
                labels=class_indices[object_rows],
                class_names=class_names[object_rows],
                pixel_size_m=read_config.pixel_size_m,
                confidences=None if confidences is None else confidences[object_rows],
                ignore_regions=_merge_ignore_regions(geometries[region_rows]),
                source_name=source_name,
                plot_geometry=plot_geometry,
            )
        )
    _log_read_warnings(rasters, settings)
    return rasters


def get_object_mask(labels: gpd.GeoDataFrame, settings: TrainSettings) -> Array:
    """Return whether each row of `labels` is an object. The other rows are regions to ignore."""
    is_object = (labels["label"] != settings.ignore_label).to_numpy()
    if settings.label_scores and "score" in labels:
        has_low_score = (labels["score"].astype(float) < settings.label_scores[0]).to_numpy()
        return is_object & ~has_low_score
    return is_object


def _compute_confidences(labels: gpd.GeoDataFrame, settings: TrainSettings) -> Array | None:
    if not settings.label_scores or "score" not in labels:
        return None
    scores = labels["score"].astype(float).fillna(1)  # A label without a score was drawn manually.
    return np.interp(scores, settings.label_scores, [_MIN_CONFIDENCE, 1])


def _get_source_names(labels: gpd.GeoDataFrame, column: str | None) -> dict[str, str]:
    """Return each image's first non-empty value in `column`."""
    if column not in labels:
        return {}
    rows_with_value = labels[labels[column].notna() & (labels[column] != "")]
    return dict(rows_with_value.groupby("image_path")[column].first().astype(str))


def _merge_ignore_regions(regions: Array) -> shapely.Geometry | None:
    """Return the union of `regions`. A point with a low score has no area, so it is buffered."""
    if not len(regions):
        return None
    buffered = shapely.buffer(regions, POINT_BOX_SIZE / 2)
    return shapely.union_all(np.where(shapely.area(regions) > 0, regions, buffered))


def _log_read_warnings(rasters: list[LabeledRaster], settings: TrainSettings) -> None:
    # An unknown resolution matters only if there is a target resolution to resample to.
    has_target_gsd = settings.gsd or any(raster.pixel_size_m is not None for raster in rasters)
    log_grouped(
        (str(raster.read_config.profile.source), provenance.text)
        for raster in rasters
        for provenance in raster.read_config.provenance.values()
        if provenance.is_uncertain and (has_target_gsd or provenance is not UNKNOWN_RESOLUTION)
    )


def check_label_columns(labels: gpd.GeoDataFrame, settings: TrainSettings) -> None:
    """Check `source_column`, `label_scores` and `ignore_label` against the training labels.

    Raises:
        SettingsError: A setting needs a column that `labels` lacks.
        InputError: A region to ignore is a point.
    """
    required_columns = {
        "source_column": settings.source_column,
        "label_scores": "score" if settings.label_scores else None,
    }
    for setting_name, column in required_columns.items():
        if column and column not in labels:
            raise SettingsError(
                f"{setting_name} needs the column {column!r}, but the labels have only "
                f"{', '.join(map(str, labels.columns))}."
            )
    regions = labels[labels["label"] == settings.ignore_label]
    if (regions.geom_type == "Point").any():
        raise InputError(
            f"A label of ignore_label={settings.ignore_label} is a point. Draw a region to ignore "
            "as a box or a polygon."
        )
    if settings.ignore_label and regions.empty:
        logger.warning(
            "No training label is %s, so ignore_label does nothing. There are %s.",
            settings.ignore_label,
            ", ".join(labels["label"].unique()[:8]),
        )


def check_label_coverage(labels: gpd.GeoDataFrame, settings: TrainSettings) -> None:
    """Reject a large raster that is mostly unlabeled, which would be learned as background.

    Raises:
        InputError: There is such a raster, with no region to ignore, and `aoi` is not set.
    """
    if settings.aoi is not None or not settings.background:
        return
    images_with_regions = set(labels["image_path"][labels["label"] == settings.ignore_label])
    resolver = ImageResolver(settings.image, settings.image_crs)
    partly_labeled = [
        name
        for name in find_partly_labeled_images(labels, resolver)
        if name not in images_with_regions
    ]
    if partly_labeled:
        raise InputError(
            f"Most of the {format_image_names(partly_labeled)} has no labels, and would be learned "
            "as holding no object. If you labeled only some plots, pass their outlines as aoi "
            "(--aoi). If every object is labeled, set aoi=all."
        )


def compute_median_gsd(rasters: list[LabeledRaster]) -> float | None:
    """Return the median known pixel size in meters, to three significant digits, if any."""
    pixel_sizes = [
        raster.pixel_size_m.mean() for raster in rasters if raster.pixel_size_m is not None
    ]
    return float(f"{np.median(pixel_sizes):.3g}") if pixel_sizes else None


def compute_median_object_size(rasters: list[LabeledRaster]) -> float:
    """Return the median square root of the box areas, in meters. It is 0 for points or no scale."""
    sizes_by_raster = [
        np.sqrt(compute_box_areas(raster.bounds) * raster.pixel_size_m.prod())
        for raster in rasters
        if raster.pixel_size_m is not None
    ]
    sizes = np.concatenate([[], *sizes_by_raster])
    return float(np.median(sizes)) if len(sizes) else 0
