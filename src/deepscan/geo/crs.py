"""Coordinate reference systems (CRSs), affine transforms and reprojection.

A CRS is passed as a WKT string, which is hashable and so can key the caches. `None` is an unknown
CRS. Coordinates are always in (x, y) order, that is (longitude, latitude).
"""

from functools import lru_cache

import geopandas as gpd
import numpy as np
import shapely
from affine import Affine
from pyproj import CRS, Proj, Transformer
from pyproj.exceptions import CRSError, ProjError

from deepscan.errors import InputError, SettingsError
from deepscan.geo.geometry import Array, Geometries
from deepscan.settings.base import CRSLike

_WGS84_WKT = CRS("EPSG:4326").to_wkt()
_LOCAL_METRIC_WKT = 'LOCAL_CS["Local grid",UNIT["metre",1]]'
#: EPSG codes of WGS 84 / UTM zone 1 in each hemisphere.
_UTM_ZONE_1_NORTH, _UTM_ZONE_1_SOUTH = 32601, 32701


@lru_cache(maxsize=64)
def parse_crs(wkt: str) -> CRS:
    """Parse a CRS and drop its vertical component."""
    return CRS.from_user_input(wkt).to_2d()


def parse_crs_setting(name: str, value: CRSLike | None) -> str | None:
    """Convert the `value` of the setting `name` to WKT. `None` passes through.

    Raises:
        SettingsError: pyproj cannot parse `value`.
    """
    if value is None:
        return None
    try:
        return CRS.from_user_input(value).to_wkt()
    except CRSError as error:
        raise SettingsError(f"{name}={value!r} is not a CRS. Write it as EPSG:4326.") from error


@lru_cache(maxsize=64)
def format_crs(crs: str) -> str:
    """Return the shortest string that parses back to `crs`, such as "EPSG:32617"."""
    return CRS.from_user_input(crs).to_string()


def get_crs_wkt(frame: gpd.GeoDataFrame | gpd.GeoSeries) -> str | None:
    """Return the CRS of `frame` as WKT, or `None` if it has none."""
    return frame.crs.to_wkt() if frame.crs else None


@lru_cache(maxsize=64)
def is_local_crs(crs: str) -> bool:
    """Return whether `crs` is an engineering CRS: a site grid without a geodetic datum."""
    return parse_crs(crs).geodetic_crs is None


def get_meters_per_unit(crs: str) -> float:
    """Return the length in meters of one unit of a projected or local CRS."""
    return parse_crs(crs).axis_info[0].unit_conversion_factor


def select_metric_crs(crs: str, site: shapely.Geometry) -> str:
    """Select a CRS in which lengths and areas near `site` can be measured in meters.

    Args:
        crs: The CRS of `site`.
        site: A geometry whose centroid is where the scale must be accurate.

    Returns:
        `crs` if its unit is within 1% of a meter on the ground at `site`. Otherwise the UTM zone
        of `site`, or a local grid in meters if `crs` is local.
    """
    if is_local_crs(crs):
        return crs if get_meters_per_unit(crs) == 1 else _LOCAL_METRIC_WKT
    longitude, latitude = compute_centroid_lon_lat(site, crs)
    horizontal_crs = parse_crs(crs)
    if horizontal_crs.is_projected and get_meters_per_unit(crs) == 1:
        factors = Proj(horizontal_crs).get_factors(longitude, latitude)
        if np.allclose([factors.meridional_scale, factors.parallel_scale], 1, atol=0.01):
            return horizontal_crs.to_wkt()
    first_zone_code = _UTM_ZONE_1_NORTH if latitude >= 0 else _UTM_ZONE_1_SOUTH
    return CRS(first_zone_code + int(longitude + 180) // 6).to_wkt()


def compute_centroid_lon_lat(geometry: shapely.Geometry, crs: str) -> tuple[float, float]:
    """Return the WGS 84 longitude, in [-180, 180), and latitude of the centroid of `geometry`."""
    centroid = shapely.get_coordinates(geometry.centroid)
    longitude, latitude = reproject_coordinates(centroid, crs, _WGS84_WKT)[0]
    return (longitude + 180) % 360 - 180, latitude


def apply_affine(transform: Affine, xy: Array) -> Array:
    """Apply `transform` to (N, 2) coordinates, and return them as (N, 2) float64."""
    a, b, c, d, e, f = transform[:6]
    x, y = np.asarray(xy, np.float64).T
    return np.column_stack([a * x + b * y + c, d * x + e * y + f])


def reproject_coordinates(xy: Array, source_crs: str | None, target_crs: str | None) -> Array:
    """Reproject (N, 2) map coordinates. They are returned unchanged if either CRS is `None`.

    Raises:
        InputError: Exactly one of the two CRSs is local.
    """
    if source_crs is None or target_crs is None or source_crs == target_crs:
        return xy
    is_source_local, is_target_local = is_local_crs(source_crs), is_local_crs(target_crs)
    if is_source_local and is_target_local:
        # File formats do not preserve the name of a local CRS, so assume that it is the same grid.
        return xy * (get_meters_per_unit(source_crs) / get_meters_per_unit(target_crs))
    if is_source_local or is_target_local:
        crs_name = parse_crs(target_crs if is_source_local else source_crs).name
        raise InputError(
            f"Coordinates on a local grid cannot be related to those in {crs_name}. If the "
            "raster's grid is really a known CRS, name it with image_crs."
        )
    return np.column_stack(_get_transformer(source_crs, target_crs).transform(*xy.T))


def reproject_geometries(
    geometries: Geometries, source_crs: str | None, target_crs: str | None
) -> Geometries:
    """Reproject a geometry or an array of them, and unwrap those that cross the antimeridian."""
    reprojected = shapely.transform(
        geometries, lambda xy: reproject_coordinates(xy, source_crs, target_crs)
    )
    return unwrap_antimeridian(reprojected, target_crs)


def reproject_frame(frame: gpd.GeoDataFrame, crs: str | None) -> gpd.GeoDataFrame:
    """Reproject `frame` like `GeoDataFrame.to_crs`, but handle local CRSs and the antimeridian."""
    geometries = reproject_geometries(frame.geometry.to_numpy(), get_crs_wkt(frame), crs)
    return frame.set_geometry(gpd.array.GeometryArray(geometries, crs))


def unwrap_antimeridian(geometries: Geometries, crs: str | None) -> Geometries:
    """Add 360 degrees to the negative longitudes of each geometry that crosses the antimeridian.

    A geometry is taken to cross it if its bounds span 340 to 360 degrees of longitude and under 20
    of latitude. The geometries are returned unchanged unless `crs` is geographic.
    """
    if crs is None or not parse_crs(crs).is_geographic:
        return geometries
    west, south, east, north = shapely.bounds(geometries).T
    is_crossing = (east - west > 340) & (east - west < 360) & (north - south < 20)
    unwrapped = np.array(geometries)
    unwrapped[is_crossing] = shapely.transform(
        unwrapped[is_crossing], lambda xy: xy + np.where(xy[:, :1] < 0, (360, 0), 0)
    )
    return unwrapped[()]  # Converts a 0-d array back to a single geometry.


@lru_cache(maxsize=64)
def is_datum_unknown(wkt: str) -> bool:
    """Return whether a CRS has a regional ellipsoid and no known transformation to WGS 84.

    PROJ then applies no datum shift, which is wrong by up to hundreds of meters. A global
    ellipsoid or a sphere is taken to be geocentric, and so needs none.
    """
    crs = parse_crs(wkt)
    ellipsoid = crs.ellipsoid
    if ellipsoid is None or not ellipsoid.inverse_flattening:
        return False
    if abs(ellipsoid.semi_major_metre - 6_378_137) < 3:
        return False
    try:
        return "Ballpark" in Transformer.from_crs(crs, "EPSG:4326").description
    except ProjError:  # A CRS of another planet.
        return False


@lru_cache(maxsize=64)
def _get_transformer(source_crs: str, target_crs: str) -> Transformer:
    return Transformer.from_crs(parse_crs(source_crs), parse_crs(target_crs), always_xy=True)
