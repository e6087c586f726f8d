"""Conversion between raster pixels and map coordinates, and pixel sizes on the ground."""

from contextlib import suppress
from functools import lru_cache
from typing import cast

import numpy as np
import shapely
from pyproj import CRS, Geod, Transformer
from pyproj.exceptions import ProjError

from deepscan.errors import InputError
from deepscan.geo.crs import (
    apply_affine,
    get_meters_per_unit,
    is_local_crs,
    parse_crs,
    reproject_coordinates,
    reproject_geometries,
)
from deepscan.geo.geometry import Array, Geometries, repair_geometries, translate_geometries
from deepscan.raster.profile import RasterProfile

#: A footprint is split into at least this many segments before it is reprojected.
_FOOTPRINT_SEGMENT_COUNT = 64


def transform_to_map(geometries: Geometries, profile: RasterProfile, crs: str | None) -> Geometries:
    """Transform a geometry or an array of them from the pixels of `profile` to `crs`."""
    in_raster_crs = shapely.transform(geometries, lambda xy: apply_affine(profile.transform, xy))
    if _is_raster_crs(crs, profile):
        return in_raster_crs
    return reproject_geometries(in_raster_crs, profile.crs, crs)


def transform_to_pixels(
    geometries: Geometries, profile: RasterProfile, crs: str | None
) -> Geometries:
    """Transform a geometry or an array of them from `crs` to the pixels of `profile`."""
    return shapely.transform(geometries, lambda xy: _convert_to_pixels(xy, profile, crs))


def check_reprojection(profile: RasterProfile, crs: str | None) -> None:
    """Check that the raster's corners survive a round trip through `crs`, to within one pixel.

    Raises:
        InputError: They do not, as happens far outside a UTM zone.
    """
    if crs is None or profile.crs in (None, crs):
        return
    corners = np.array([[0, 0], [profile.width, profile.height]])
    with suppress(ProjError):
        map_corners = apply_affine(profile.transform, corners)
        reprojected = reproject_coordinates(map_corners, profile.crs, crs)
        if np.isfinite(reprojected).all():
            round_trip = _convert_to_pixels(reprojected, profile, crs)
            if np.allclose(round_trip, corners, atol=1):
                return
    raise InputError(
        f"{profile.source} cannot be reprojected to {parse_crs(crs).name}, the result's CRS. "
        "Set output_crs=EPSG:4326, or predict it separately."
    )


def compute_footprint(
    profile: RasterProfile, crs: str | None, margin: float = 0
) -> shapely.Geometry:
    """Compute the outline of the raster's full extent in `crs`, expanded by `margin` pixels.

    Returns:
        A polygon, which is empty if the raster is outside the domain of `crs`. In a geographic CRS
        near the antimeridian it includes copies shifted by 360 degrees either way, so that it
        intersects geometries in either longitude convention.
    """
    footprint = shapely.box(-margin, -margin, profile.width + margin, profile.height + margin)
    if crs != profile.crs:  # A straight edge is curved in another CRS.
        footprint = shapely.segmentize(footprint, footprint.length / _FOOTPRINT_SEGMENT_COUNT)
    footprint = transform_to_map(footprint, profile, crs)
    if not np.isfinite(footprint.bounds).all():
        return shapely.Polygon()
    if crs and parse_crs(crs).is_geographic and np.abs(footprint.bounds[::2]).max() > 179:
        offsets = np.array([[-360, 0], [0, 0], [360, 0]])
        copies = translate_geometries(np.full(3, footprint), offsets)
        return shapely.union_all(repair_geometries(copies))
    return footprint


def compute_pixel_size_m(profile: RasterProfile, points: Array | None = None) -> Array | None:
    """Compute the geodesic size of a pixel, which does not depend on the units or scale of the CRS.

    Args:
        profile: The raster.
        points: (N, 2) positions in raster pixels. The default is the center of the raster.

    Returns:
        The (N, 2) pixel width and height in meters, or `None` if the raster has no CRS or a point
        is outside the domain of its CRS.
    """
    if profile.crs is None:
        return None
    if points is None:
        points = np.array([[profile.width / 2, profile.height / 2]])
    if is_local_crs(profile.crs):
        a, b, _, d, e, _ = profile.transform[:6]
        size_m = np.hypot([a, b], [d, e]) * get_meters_per_unit(profile.crs)
        return np.tile(size_m, (len(points), 1))

    to_geodetic, geod, degrees_per_unit = _get_geodetic_model(profile.crs)
    # Each point starts two segments, which end one pixel to the right and one pixel below.
    endpoint_offsets = np.array([[[[0, 0], [0, 0]]], [[[1, 0], [0, 1]]]])
    endpoints = points[:, None] + endpoint_offsets  # (start or end, N, segment, xy)
    geodetic = to_geodetic.transform(*apply_affine(profile.transform, endpoints.reshape(-1, 2)).T)
    longitudes, latitudes = np.reshape(geodetic, (2, 2, -1)) * degrees_per_unit
    _, _, lengths = geod.inv(longitudes[0], latitudes[0], longitudes[1], latitudes[1])
    sizes_m = lengths.reshape(-1, 2)
    return sizes_m if np.isfinite(sizes_m).all() and (sizes_m > 0).all() else None


def _is_raster_crs(crs: str | None, profile: RasterProfile) -> bool:
    """Return whether `crs` is the raster's CRS, or the local grid that `image_crs` replaced."""
    if crs == profile.crs:
        return True
    return crs is not None and profile.crs_provenance.basis == "setting" and is_local_crs(crs)


def _convert_to_pixels(xy: Array, profile: RasterProfile, crs: str | None) -> Array:
    """Convert (N, 2) coordinates in `crs` to raster pixels."""
    if not _is_raster_crs(crs, profile):
        xy = reproject_coordinates(xy, crs, profile.crs)
    if profile.crs and parse_crs(profile.crs).is_geographic:
        # The raster's longitudes may exceed 180, so wrap each to within 180 degrees of its center.
        center = np.array([[profile.width, profile.height]]) / 2
        center_longitude = apply_affine(profile.transform, center)[0, 0]
        with np.errstate(invalid="ignore"):
            xy = xy - ((xy[:, :1] - center_longitude) / 360).round() * (360, 0)
    return apply_affine(~profile.transform, xy)


@lru_cache(maxsize=64)
def _get_geodetic_model(wkt: str) -> tuple[Transformer, Geod, float]:
    """Return the transformer to a CRS's geodetic CRS, its ellipsoid, and its unit in degrees."""
    crs = parse_crs(wkt)
    geodetic_crs, geod = cast(CRS, crs.geodetic_crs), cast(Geod, crs.get_geod())
    degrees_per_unit = np.degrees(geodetic_crs.axis_info[0].unit_conversion_factor)
    return Transformer.from_crs(crs, geodetic_crs, always_xy=True), geod, degrees_per_unit
