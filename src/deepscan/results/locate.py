"""Associating a result's rows with their rasters, and converting the rows to pixel coordinates."""

from pathlib import Path
from typing import NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from deepscan.annotations.assignment import assign_to_rasters
from deepscan.annotations.loading import load_annotation_sets
from deepscan.annotations.pixel_mapping import RasterPixelMapper
from deepscan.errors import InputError
from deepscan.geo.crs import get_crs_wkt
from deepscan.geo.geometry import Array, is_axis_aligned_box
from deepscan.io.image_resolver import ImageNotFoundError, ImageResolver
from deepscan.raster.coordinates import compute_footprint, transform_to_pixels
from deepscan.results.reader import Predictions, build_pixel_geometries

#: The largest error, in pixels, that is attributed to a file's rounding of map coordinates.
_ROUNDING_TOLERANCE_PX = 0.05


class LocatedPredictions(NamedTuple):
    """A result's rows, with the current paths of their rasters.

    Attributes:
        frame: The rows. `image_path` holds keys of `paths`.
        paths: The resolved path of each predicted image by name. It does not exist if the image
            was not found.
        images: A resolver that reads each raster as it was predicted.
    """

    frame: gpd.GeoDataFrame
    paths: dict[str, str]
    images: ImageResolver


def locate_rasters(predictions: Predictions, images: ImageResolver) -> LocatedPredictions:
    """Resolve the path of each predicted raster.

    If only some rows have a blank `image_path`, as for features added in a GIS, each of them is
    assigned to the nearest raster.

    Raises:
        InputError: Such rows are in pixel coordinates, and there are several rasters.
    """
    frame, metadata = predictions.frame, predictions.metadata
    recorded_names = metadata.images or []
    names = list(dict.fromkeys([*recorded_names, *frame["image_path"].unique()]))
    has_unassigned_rows = "" in names and any(names) and "" not in recorded_names
    if has_unassigned_rows:
        names.remove("")

    if len(names) <= 1 and images.single_image is not None:
        paths = dict.fromkeys(names or [""], images.single_image)
    else:
        resolved = images.resolve_paths(names, predictions.path, metadata.rasters)
        paths = {name: resolved.get(name, name) for name in names}
    records = {paths[name]: record for name, record in metadata.rasters.items() if name in paths}
    images = images.with_records(records)
    if has_unassigned_rows:
        frame = _fill_image_paths(frame, paths, images)
    return LocatedPredictions(frame, paths, images)


def _fill_image_paths(
    frame: gpd.GeoDataFrame, paths: dict[str, str], images: ImageResolver
) -> gpd.GeoDataFrame:
    """Set each blank `image_path` to the nearest raster with a CRS, or else to the first raster."""
    is_blank = (frame["image_path"] == "").to_numpy()
    crs = get_crs_wkt(frame)
    georeferenced_names = [
        name
        for name, path in paths.items()
        if images.has_image(path) and images.get_profile(path).crs
    ]
    assigned_names = np.full(is_blank.sum(), next(iter(paths)), object)
    if georeferenced_names and crs:
        footprints = [
            compute_footprint(images.get_profile(paths[name]), crs) for name in georeferenced_names
        ]
        centroids = shapely.centroid(frame.geometry.to_numpy()[is_blank])
        rows, nearest = shapely.STRtree(footprints).query_nearest(centroids, all_matches=False)
        assigned_names[rows] = np.array(georeferenced_names, object)[nearest]
    elif len(paths) > 1 and not crs:
        raise InputError(f"{is_blank.sum()} rows are in pixels and have no image_path. Fill it in.")
    frame = frame.copy()
    frame.loc[is_blank, "image_path"] = assigned_names
    return frame


def to_pixel_frame(located: LocatedPredictions) -> gpd.GeoDataFrame:
    """Return the rows in their rasters' pixel coordinates, with resolved paths as `image_path`.

    The geometry takes precedence over the pixel columns, because a GIS does not update those when
    a feature is edited. Rows that have neither are dropped.

    Raises:
        ImageNotFoundError: Geometry in map coordinates needs a raster that cannot be found.
    """
    frame, paths, images = located
    crs = get_crs_wkt(frame)
    geometries = np.array(frame.geometry.to_numpy())
    column_geometries = build_pixel_geometries(frame)
    if crs and list(paths) == [""] and shapely.is_missing(column_geometries).all():
        return assign_to_rasters(load_annotation_sets(frame), images, join_adjacent_tiles=True)
    for name, rows in frame.groupby("image_path", sort=False).indices.items():
        geometries[rows] = _convert_to_pixels(
            geometries[rows], column_geometries[rows], crs, name, paths[name], images
        )
    table = pd.DataFrame(frame).assign(image_path=frame["image_path"].map(paths).astype("str"))
    pixel_frame = gpd.GeoDataFrame(table.drop(columns="geometry"), geometry=geometries)
    pixel_frame = pixel_frame[~(shapely.is_missing(geometries) | shapely.is_empty(geometries))]
    if crs:
        return pixel_frame
    # Another tool's coordinates may be normalized, or may refer to a resized copy of the image.
    return RasterPixelMapper(images).to_raster_pixels(pixel_frame, "The predictions", "deepscan")


def _convert_to_pixels(
    geometries: Array,
    column_geometries: Array,
    crs: str | None,
    name: str,
    path: str,
    images: ImageResolver,
) -> Array:
    """Return the rows of one raster in its pixel coordinates.

    Args:
        geometries: The stored geometries, in map or pixel coordinates.
        column_geometries: The boxes or points from the pixel columns, or `None` where missing.
        crs: The CRS of `geometries`. Without one, they may still be in the raster's map units.
        name: The raster's name in the result.
        path: The raster's resolved path.
        images: The resolver that reads the raster's profile.
    """
    has_columns = ~shapely.is_missing(column_geometries)
    use_columns = shapely.is_missing(geometries)
    is_available = images.has_image(path)
    is_georeferenced = is_available and images.get_profile(path).is_georeferenced
    is_in_pixels = _has_same_bounds(geometries, column_geometries, tolerance=1)

    if is_georeferenced and (crs or is_in_pixels.sum() * 2 < has_columns.sum()):
        profile = images.get_profile(path)
        geometries = transform_to_pixels(geometries, profile, crs)
        if Path(name).name != Path(path).name:
            # The user passed another raster of the same area, whose extent may differ.
            extent = shapely.box(0, 0, profile.width, profile.height)
            geometries[~shapely.intersects(extent, geometries)] = None
        # For an unedited box, the columns are more precise than the rounded map coordinates.
        is_unedited = _has_same_bounds(geometries, column_geometries, _ROUNDING_TOLERANCE_PX)
        use_columns |= is_unedited & is_axis_aligned_box(geometries)
    elif crs or (not is_available and has_columns.any() and not is_in_pixels.any()):
        # Without the raster's transform, only points and boxes can be recovered from the columns.
        is_point_or_box = shapely.get_num_coordinates(geometries) <= 5
        if not (has_columns & is_point_or_box).all():
            raise ImageNotFoundError(
                f"Cannot find the georeferenced raster {name!r}. Pass it as image."
            )
        return column_geometries
    return np.where(use_columns, column_geometries, geometries)


def _has_same_bounds(first: Array, second: Array, tolerance: float) -> Array:
    return (np.abs(shapely.bounds(first) - shapely.bounds(second)) <= tolerance).all(axis=1)
