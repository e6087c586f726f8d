"""The columns of a result: converting detections in raster pixels to georeferenced rows."""

import logging
from collections.abc import Iterable, Iterator

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from deepscan.geo.detections import BOX_COLUMNS, Detections, map_label_names
from deepscan.geo.geometry import Array
from deepscan.prediction.merge import CompletedRun, DetectionChunk
from deepscan.prediction.summary import RunSummary
from deepscan.prediction.windows import RasterPlan
from deepscan.raster.coordinates import compute_pixel_size_m, transform_to_map

logger = logging.getLogger(__name__)

#: A frame is yielded once this many rows are buffered.
_ROWS_PER_FRAME = 20_000
#: In a raster with a longer side, the projection's scale is evaluated at each object.
_MAX_UNIFORM_SCALE_EXTENT_M = 5000


def iter_frames(
    chunks: Iterable[DetectionChunk], run: CompletedRun, crs: str | None, summary: RunSummary
) -> Iterator[gpd.GeoDataFrame]:
    """Yield the rows of the result in order, as at least one frame, all with the same columns.

    Args:
        chunks: The merged and classified detections.
        run: The run that they come from.
        crs: The CRS of the geometry column, as WKT.
        summary: Its `detections` is incremented by the number of rows.
    """
    label_names, dtypes = run.plan.label_names, _get_column_dtypes(run)
    # Arrays are buffered, because building a frame for each raster would be slow.
    buffered_columns: list[list[Array]] = []
    unnamed_labels: set[int] = set()
    flushed_row_count = 0
    for chunk in chunks:
        buffered_columns.append(_build_columns(chunk, label_names, "area_m2" in dtypes, crs))
        unnamed_labels |= set(chunk.detections.labels.tolist()) - label_names.keys()
        summary.detections += len(chunk.detections)
        if summary.detections - flushed_row_count >= _ROWS_PER_FRAME:
            yield _build_frame(buffered_columns, dtypes, crs)
            buffered_columns, flushed_row_count = [], summary.detections
    if buffered_columns or not flushed_row_count:
        yield _build_frame(buffered_columns, dtypes, crs)
    if label_names:
        for label in sorted(unnamed_labels):
            logger.warning(
                "label_dict has no name for class %d, so its rows have the number.", label
            )


def _get_column_dtypes(run: CompletedRun) -> dict[str, type]:
    """Return the name and type of each column before `geometry`."""
    plan, is_points = run.plan, run.kind == "points"
    dtypes: dict[str, type] = dict.fromkeys(("x", "y") if is_points else BOX_COLUMNS, float)
    dtypes |= {"label": str, "score": float, "image_path": str}
    has_resolution = any(raster.read_config.pixel_size_m is not None for raster in plan.rasters)
    if has_resolution and not is_points:
        dtypes |= dict.fromkeys(("size_x_m", "size_y_m", "area_m2"), float)
    for index in range(len(plan.classifiers)):
        suffix = f"_{index}" if len(plan.classifiers) > 1 else ""
        dtypes |= {f"cropmodel_label{suffix}": str, f"cropmodel_score{suffix}": float}
    return dtypes


def _build_columns(
    chunk: DetectionChunk, label_names: dict[int, str], include_sizes: bool, crs: str | None
) -> list[Array]:
    """Return a chunk's columns in the order of `_get_column_dtypes`, followed by the geometry."""
    detections, profile = chunk.detections, chunk.raster.profile
    # For joined tiles, pixel columns are relative to the tile that `image_path` names.
    member_origins = profile.member_bounds[chunk.member_indices][:, [0, 1, 0, 1]]
    bounds = detections.bounds - member_origins
    unique_indices, inverse = np.unique(chunk.member_indices, return_inverse=True)
    names = np.array([profile.members[index].source.name for index in unique_indices], object)
    coordinate_count = 2 if detections.kind == "points" else 4
    columns = [
        *bounds.T[:coordinate_count],
        map_label_names(detections.labels, label_names),
        _round_scores(detections.scores),
        names[inverse],
    ]
    geometries = detections.to_geometries()
    if include_sizes:
        columns += _measure_sizes(detections, geometries, chunk.raster)
    for labels, scores in chunk.classifications:
        columns += [labels, _round_scores(scores)]
    if crs and not profile.crs:  # Pixel coordinates would be misread as coordinates in `crs`.
        geometries = np.full(len(detections), None)
    return [*columns, transform_to_map(geometries, profile, crs)]


def _build_frame(
    buffered_columns: list[list[Array]], dtypes: dict[str, type], crs: str | None
) -> gpd.GeoDataFrame:
    if buffered_columns:
        *columns, geometries = map(np.concatenate, zip(*buffered_columns, strict=True))
    else:
        columns, geometries = [np.empty(0) for _ in dtypes], np.empty(0, object)
    data = {
        name: pd.Series(column, dtype=dtype)
        for (name, dtype), column in zip(dtypes.items(), columns, strict=True)
    }
    return gpd.GeoDataFrame(data, geometry=gpd.array.GeometryArray(geometries), crs=crs)


def _round_scores(scores: Array) -> Array:
    """Round to 6 decimals, so that a float32 0.9 prints as 0.9 and satisfies `>= 0.9`."""
    return scores.astype(np.float64).round(6)


def _measure_sizes(detections: Detections, geometries: Array, raster: RasterPlan) -> list[Array]:
    """Return `size_x_m`, `size_y_m` and `area_m2`, which are NaN if the resolution is unknown."""
    profile, pixel_size_m = raster.profile, raster.read_config.pixel_size_m
    if pixel_size_m is None:
        return [np.full(len(detections), np.nan)] * 3
    if pixel_size_m.max() * max(profile.width, profile.height) > _MAX_UNIFORM_SCALE_EXTENT_M:
        local_pixel_sizes_m = compute_pixel_size_m(profile, detections.centers)
        if local_pixel_sizes_m is not None:
            pixel_size_m = local_pixel_sizes_m
    widths, heights = ((detections.bounds[:, 2:] - detections.bounds[:, :2]) * pixel_size_m).T
    if detections.kind == "boxes":
        areas = widths * heights
    else:
        areas = shapely.area(geometries) * pixel_size_m.prod(axis=-1)
    return [column.round(4) for column in (widths, heights, areas)]
