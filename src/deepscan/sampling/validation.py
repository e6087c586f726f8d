"""Validation that a corrected check file is still a random sample of a given result.

`sample` stores each plot's geometry, a checksum of its objects and a sample of its pixels. They are
compared here with the edited file and with the result's rasters.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from deepscan.annotations.check_file import CheckFile, PlotRecord
from deepscan.annotations.loading import load_annotation_sets
from deepscan.errors import InputError
from deepscan.geo.crs import get_crs_wkt, parse_crs_setting, reproject_frame
from deepscan.geo.geometry import Array
from deepscan.io.image_resolver import ImageResolver
from deepscan.io.sidecar import get_pixel_grid
from deepscan.io.vector import is_check_file
from deepscan.raster.coordinates import transform_to_pixels
from deepscan.raster.reader import WindowReader
from deepscan.results.georeferenced import GeoreferencedResult
from deepscan.results.projection import (
    MetricProjection,
    compute_count_points,
    query_points_in_polygons,
)
from deepscan.sampling.edits import (
    ROUNDING_TOLERANCE_M,
    InvalidSampleError,
    check_duplicates,
    check_result_unedited,
    compare_plots,
    infer_checked_plots,
    match_detections,
)
from deepscan.system.files import split_layer

logger = logging.getLogger(__name__)

#: The largest z-score of the remaining plots' mean detection count, relative to all drawn plots.
_MAX_DELETION_Z_SCORE = 2.8


@dataclass(frozen=True)
class CheckedSample:
    """The content of a check file whose plots are a random sample of a result.

    Attributes:
        records: The record of each checked plot, in the order of their numbers.
        polygons: The geometry of each plot, in the result's metric projection.
        objects: The corrected objects in the plots. `_plot_index` is an index into `records`, and
            `_detected_label` is the label of the detection with the same shape, or `""`.
        warning: A caveat that does not rule out an interval, or `""`.
    """

    records: list[PlotRecord]
    polygons: Array
    objects: pd.DataFrame
    warning: str


def read_pixel_sample(
    images: ImageResolver, path: str, polygon: shapely.Geometry, crs: str
) -> list[float]:
    """Read 8 x 8 values of band 1 under a plot, which distinguish two flights over the same area.

    Check files store these values, so their positions and rounding must not change.

    Args:
        images: The resolver that reads the raster.
        path: The raster's resolved path.
        polygon: The plot. At most its top-left 256 x 256 pixels are read.
        crs: The CRS of `polygon`.
    """
    profile = images.get_profile(path)
    bounds = transform_to_pixels(polygon, profile, crs).bounds
    left, top, right, bottom = np.round(bounds, 1).astype(int)
    left, top = np.clip((left, top), 0, (profile.width - 1, profile.height - 1)).tolist()
    right = int(np.clip(right, left + 1, min(left + 256, profile.width)))
    bottom = int(np.clip(bottom, top + 1, min(top + 256, profile.height)))
    with WindowReader(images.get_read_config(profile, [1])) as reader:
        pixels = reader.read((left, top, right, bottom)).pixels[0]
    rows, columns = (np.linspace(0, length - 1, 8).astype(int) for length in pixels.shape)
    values = np.nan_to_num(pixels[np.ix_(rows, columns)])
    return [float(f"{value:.4g}") for value in values.flat]


def load_checked_sample(
    path: Path,
    result: GeoreferencedResult,
    detections: gpd.GeoDataFrame,
    projection: MetricProjection,
    imaged_ha: float,
    trained_on: Sequence[str],
) -> CheckedSample:
    """Load a corrected check file, and validate it against a result.

    Args:
        path: A file that `sample` wrote.
        result: The result whose count is to be corrected.
        detections: Its counted detections, in `projection`, with `_count_point`.
        projection: The projection in which the plots are returned.
        imaged_ha: The imaged area of `result`, in hectares.
        trained_on: The IDs of the plots that the model was trained on.

    Raises:
        InputError: `path` is not a check file, or was drawn on other imagery or another area.
        InvalidSampleError: The plots are no longer random or were used in training, or the edits
            cannot be a check of them.
    """
    file, layer = split_layer(path)
    if file.exists() and not is_check_file(file, layer):
        raise InputError(
            f"{path} lacks the layer plots or objects. checked takes the file that sample wrote, "
            "with its layers under those names."
        )
    annotations = load_annotation_sets(path)[0]
    check_file = annotations.check_file
    assert check_file is not None
    _validate_records(check_file)
    numbers = check_file.plots["plot_id"].map(lambda plot_id: int(plot_id.rpartition("-")[2]))
    check_file = replace(check_file, plots=check_file.plots.iloc[numbers.argsort(kind="stable")])
    records = _validate_records(check_file)
    crs = str(parse_crs_setting("The plots' CRS", records[0].crs) or get_crs_wkt(check_file.plots))
    polygons = reproject_frame(check_file.plots, crs).geometry.to_numpy()
    _check_plot_geometries(check_file, records, polygons)
    if mismatch := _find_survey_mismatch(records, polygons, crs, result, imaged_ha):
        raise InputError(
            f"{path} was drawn from another result: {mismatch}. Pass the result that it came from, "
            "or sample this one."
        )
    training_draw_ids = {plot_id.partition("-")[0] for plot_id in trained_on}
    if records[0].draw_id in training_draw_ids:
        raise InvalidSampleError(
            "the model was trained on these plots. It makes fewer mistakes there than elsewhere. "
            "Sample new plots from this result, or summarize the result that these came from."
        )
    _check_deletions(records, numbers.max())

    projected_polygons = reproject_frame(check_file.plots, projection.crs).geometry.to_numpy()
    plot_detections = select_in_plots(detections, projected_polygons)
    plot_detections = reproject_frame(plot_detections.drop(columns="_count_point"), crs)
    objects = reproject_frame(annotations.frame, crs)
    objects["_count_point"] = compute_count_points(objects.geometry.to_numpy())
    objects = select_in_plots(objects, polygons)
    check_duplicates(objects)
    edits = compare_plots(records, polygons, objects, plot_detections)
    check_result_unedited(records, edits, len(detections))
    checked_count, warning = len(records), ""
    if not check_file.is_reviewed:
        checked_count, warning = infer_checked_plots(records, edits)
    if warning:
        logger.warning("%s: %s. Set the status of each checked plot to reviewed.", path, warning)

    detection_rows, _ = match_detections(objects, plot_detections)
    objects["_detected_label"] = np.append(plot_detections["label"], "")[detection_rows]
    return CheckedSample(
        records[:checked_count],
        polygons=projected_polygons[:checked_count],
        objects=pd.DataFrame(objects[objects["_plot_index"] < checked_count]),
        warning=warning,
    )


def select_in_plots(frame: gpd.GeoDataFrame, polygons: Array) -> gpd.GeoDataFrame:
    """Return the rows whose `_count_point` is in one of `polygons`, with its `_plot_index`."""
    plot_indices, rows = query_points_in_polygons(polygons, frame["_count_point"].to_numpy())
    return frame.iloc[rows].assign(_plot_index=plot_indices).reset_index(drop=True)


def _validate_records(check_file: CheckFile) -> list[PlotRecord]:
    """Return the plots' records, if every plot has one and all come from the same draw."""
    records = [record for record in check_file.records if record is not None]
    missing_count = len(check_file.plots) - len(records)
    if missing_count:
        raise InvalidSampleError(
            f"{missing_count} of the plots were not drawn at random by sample. "
            "Delete them, and keep every column of the others."
        )
    if len({record.draw_id for record in records}) > 1:
        raise InvalidSampleError(
            "it mixes the plots of several draws. Pass each draw's own file, in a list."
        )
    return records


def _check_plot_geometries(
    check_file: CheckFile, records: list[PlotRecord], polygons: Array
) -> None:
    """Reject duplicated plots, and plots whose bounds or area differ from their records."""
    recorded = np.array([record.bounds_and_area for record in records])
    bounds_errors = abs(shapely.bounds(polygons) - recorded[:, :4])
    area_errors = abs(shapely.area(polygons) - recorded[:, 4])
    is_changed = (bounds_errors > ROUNDING_TOLERANCE_M).any(axis=1)
    is_changed |= area_errors > ROUNDING_TOLERANCE_M * shapely.length(polygons)
    is_changed |= pd.DataFrame(recorded).duplicated().to_numpy()
    if is_changed.any():
        plot_numbers = check_file.plots.get("plot", check_file.plots["plot_id"])[is_changed]
        raise InvalidSampleError(
            "plots were moved, reshaped or copied, so they are not random. "
            f"Undo that, or delete plot {', '.join(map(str, plot_numbers))}."
        )


def _find_survey_mismatch(
    records: list[PlotRecord],
    polygons: Array,
    crs: str,
    result: GeoreferencedResult,
    imaged_ha: float,
) -> str | None:
    """Describe how `result` differs in imagery or area from the sampled result, if it does."""
    paths = list(result.raster_paths.values())
    grids = np.array([get_pixel_grid(profile) for profile in result.profiles.values()])
    pixel_errors = []
    for record, polygon in zip(records, polygons, strict=True):
        name, raster_record = next(iter(record.rasters.items()))
        has_same_grid = np.isclose(grids, raster_record["grid"], rtol=1e-9, atol=0).all(axis=1)
        if not has_same_grid.any():
            return f"this one does not cover {name}"
        pixel_samples = [
            read_pixel_sample(result.images, paths[index], polygon, crs)
            for index in np.flatnonzero(has_same_grid)
        ]
        pixel_errors.append(abs(np.subtract(pixel_samples, record.pixel_sample)).mean(axis=1).min())
    if np.mean(pixel_errors) > 0.1 * np.std([record.pixel_sample for record in records]):
        return "the imagery in its plots is not the same"
    recorded_ha = records[0].survey_area_ha
    if not np.isclose(imaged_ha, recorded_ha, rtol=0.005):
        return f"that one covered {recorded_ha:.4g} ha, and this covers {imaged_ha:.4g}"
    if result.aoi and shapely.disjoint(result.aoi.to_crs(crs), polygons).any():
        return "some plots lie outside this one's area of interest"
    return None


def _check_deletions(records: list[PlotRecord], last_plot_number: int) -> None:
    """Reject a sample that lacks a stratum, or whose plots were selected by detection count."""
    drawn_strata = set(np.flatnonzero(records[0].stratum_sizes))
    strata = {record.stratum for record in records}
    if drawn_strata - strata:
        certain_count = records[0].stratum_sizes[0]
        raise InvalidSampleError(
            "the checked plots do not represent the whole survey. The first "
            f"{certain_count} were certain to be drawn, and the others stand for the remaining "
            "area. Check plots of both kinds, in the order of their numbers."
        )
    if last_plot_number == len(records):
        return  # The first plots of a draw are a random sample.
    for stratum in strata:
        members = [record for record in records if record.stratum == stratum]
        drawn_mean, drawn_std = members[0].detection_mean_std
        drawn_count, checked_count = members[0].stratum_size, len(members)
        variance_factor = (drawn_count - checked_count) / checked_count / max(drawn_count - 1, 1)
        standard_error = drawn_std * np.sqrt(variance_factor)
        checked_mean = np.mean([record.detection_count for record in members])
        if abs(checked_mean - drawn_mean) > _MAX_DELETION_Z_SCORE * standard_error + 1e-6:
            raise InvalidSampleError(
                f"the checked plots do not look random. They hold {checked_mean:.1f} detections "
                f"each, and those drawn held {drawn_mean:.1f}. Check plots in the order of their "
                "numbers, including empty ones."
            )
