"""`summarize`: counts, densities and sizes of detections by plot, grid cell or survey."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import geopandas as gpd
import pandas as pd

from deepscan.errors import InputError, OutputError, SettingsError
from deepscan.geo.crs import parse_crs_setting
from deepscan.io.image_resolver import ImageResolver
from deepscan.io.writer import save_frame
from deepscan.raster.gdal import gdal_session
from deepscan.results.georeferenced import (
    GeoreferencedResult,
    select_predicted_rasters,
    to_map_frame,
)
from deepscan.results.locate import locate_rasters
from deepscan.results.reader import Predictions, load_predictions, warn_if_filtered
from deepscan.results.recorded import RecordedImageResolver
from deepscan.settings.base import PathLike, RasterLike, VectorLike, add_settings_signature
from deepscan.settings.summary import SummarizeSettings
from deepscan.summary.counts import count_by_image, count_by_zone
from deepscan.summary.estimates import add_estimates
from deepscan.summary.zones import ZoneSpec, read_plots
from deepscan.system.files import check_output_path

_OUTPUT_SUFFIXES = (".csv", ".gpkg", ".geojson", ".parquet")


@add_settings_signature(SummarizeSettings)
def summarize(
    result: VectorLike,
    plots: VectorLike | None = None,
    *,
    checked: PathLike | Sequence[PathLike] | None = None,
    image: RasterLike | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> gpd.GeoDataFrame:
    """Count the detections whose centre lies inside each zone, by label.

    The zones are `plots`, or a grid of `cell_size` metres, or with neither the whole survey. Photos
    with no CRS are one zone each.

    Args:
        result: Detections, as a frame or a file, from deepscan or another tool.
        plots: Polygons, or centres with `plot_radius`, as a GIS file, a CSV file or a GeoDataFrame.
        checked: One or several files from `sample` that you have corrected, from which the true
            total of the whole survey is estimated. It does not combine with `plots` or `cell_size`.
        image: The rasters or their directory, if they have moved or the result does not name them.
        output: A `.csv`, `.gpkg`, `.geojson` or `.parquet` file to save the table to.
        overwrite: Whether to replace an existing `output`.

    Returns:
        One row per zone and class, with the plots' own columns, `count`, `count_per_ha`,
        `imaged_ha`, `zone_ha`, sizes in metres and square metres, and the zone's geometry.
        `count_per_ha` divides by `imaged_ha`: the part of the zone that the rasters cover, less
        their fill, within the area of interest. `checked` adds the total as `estimate`, with a 95%
        interval from `estimate_low` to `estimate_high`. Where the plots cannot support them, they
        are NaN and `estimate_note` says why.

    Raises:
        InputError: An input is unreadable, the rasters cannot be found, or `checked` belongs to
            another result.
        OutputError: `output` has another suffix, cannot be written, or exists without `overwrite`.
        SettingsError: A setting is unknown, out of range, or conflicts with another argument.
    """
    config = SummarizeSettings.parse(settings)
    if plots is not None and config.cell_size:
        raise SettingsError("Pass plots or cell_size, not both.")
    if plots is None and (config.assume_imaged or config.plot_radius or config.layer):
        raise SettingsError("plot_radius, assume_imaged and layer apply to plots. Pass them too.")
    check_paths = [] if checked is None else _parse_check_paths(checked)
    if check_paths and (plots is not None or config.cell_size):
        raise SettingsError("checked corrects the whole survey's count. Drop plots and cell_size.")
    path = None if output is None else Path(output).expanduser()
    if path:
        if path.suffix.lower() not in _OUTPUT_SUFFIXES:
            raise OutputError(
                f"Cannot save a summary as {path.name}. Use {', '.join(_OUTPUT_SUFFIXES)}."
            )
        check_output_path(path, overwrite, [result, plots, *check_paths])
    with gdal_session:
        images = ImageResolver(image, config.image_crs)
        table = _summarize_predictions(load_predictions(result), plots, check_paths, images, config)
    if path and path.suffix.lower() == ".csv":
        decimals = dict.fromkeys(table.select_dtypes("float"), 8)
        save_frame(pd.DataFrame(table).drop(columns="geometry").round(decimals), path)
    elif path:
        save_frame(table, path)
    return table


def _parse_check_paths(checked: PathLike | Sequence[PathLike]) -> list[Path]:
    """Return the argument `checked` as a list of unique paths."""
    paths = [checked] if isinstance(checked, str | os.PathLike) else checked
    if not (isinstance(paths, Sequence) and paths):
        raise InputError("checked is the file that sample wrote, or a list of such files.")
    return list(dict.fromkeys(Path(path).expanduser() for path in paths))


def _parse_group_columns(by: str | list[str] | None, frame: gpd.GeoDataFrame) -> list[str]:
    """Return the setting `by` as a list of unique columns of `frame`."""
    names = [by] if isinstance(by, str) else list(dict.fromkeys(by or ()))
    columns = list(frame.columns.drop("geometry"))
    for name in names:
        if name not in columns:
            raise SettingsError(f"by={name} is not a column of the result: {', '.join(columns)}.")
    return names


def _summarize_predictions(
    predictions: Predictions,
    plots: VectorLike | None,
    check_paths: list[Path],
    images: ImageResolver,
    settings: SummarizeSettings,
) -> gpd.GeoDataFrame:
    frame = predictions.frame
    by = _parse_group_columns(settings.by, frame)
    if check_paths and "image_path" in by:
        raise SettingsError("checked corrects the whole survey's count. Drop image_path from by.")
    plot_frame = None
    if plots is not None:
        plot_crs = parse_crs_setting("plot_crs", settings.plot_crs)
        plot_frame = read_plots(plots, settings.layer, plot_crs, frame.crs)
        if {"score", "image_path"} <= set(plot_frame) and "score" not in frame:
            raise InputError(
                "The plots look like detections. Give the result first, then the plots."
            )
    warn_if_filtered(predictions)

    raster_paths: dict[str, str] = {}
    # Even with `assume_imaged`, rows in pixel coordinates need their rasters' transforms.
    if not (settings.assume_imaged and frame.crs):
        # Checked plots are verified against pixels, and the user's arguments override the records.
        if not (check_paths or images.explicit_sources or settings.image_crs):
            images = RecordedImageResolver.from_predictions(predictions) or images
        located = locate_rasters(predictions, images)
        images = located.images
        raster_paths = select_predicted_rasters(
            predictions, located, suggest_assume_imaged=not check_paths
        )
        has_crs = any(images.get_profile(path).crs for path in raster_paths.values())
        needs_crs = check_paths or plots is not None or settings.cell_size
        if not has_crs and not needs_crs:
            return count_by_image(located, raster_paths, predictions.aoi, by, settings.score_thresh)
        frame, raster_paths = to_map_frame(located, raster_paths)
    if settings.assume_imaged:
        raster_paths = {}

    result = GeoreferencedResult.from_predictions(predictions, frame, raster_paths, images)
    zone_spec = ZoneSpec(plot_frame, settings.cell_size, settings.plot_radius)
    table = count_by_zone(result, zone_spec, by, settings.score_thresh)
    if not check_paths:
        return table
    if table.empty:
        raise InputError("The result covers no imaged ground, so there is no count to correct.")
    trained_on = predictions.metadata.trained_on
    return add_estimates(table, result, check_paths, trained_on, by, settings.score_thresh)
