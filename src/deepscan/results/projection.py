"""The metric projection in which results are counted, with grids and point-in-polygon queries."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import geopandas as gpd
import numpy as np
import shapely
from pyproj.crs import ProjectedCRS
from pyproj.crs.coordinate_operation import LambertAzimuthalEqualAreaConversion

from deepscan.errors import InputError, SettingsError
from deepscan.geo.crs import (
    compute_centroid_lon_lat,
    is_local_crs,
    parse_crs,
    reproject_frame,
    reproject_geometries,
    select_metric_crs,
)
from deepscan.geo.geometry import Array
from deepscan.raster.coordinates import compute_footprint, transform_to_map
from deepscan.raster.profile import RasterProfile

M2_PER_HECTARE = 1e4
MAX_CELLS = 2_000_000
_MAX_AREA_DISTORTION = 0.04
#: An (x, y) offset in meters, so that a centroid on the edge between two zones is in only one.
_COUNT_POINT_OFFSET_M = (1e-5, -0.618e-5)


@dataclass(frozen=True)
class MetricProjection:
    """A CRS whose unit is one meter at the location of a survey.

    Attributes:
        crs: The CRS as WKT.
        center: The survey's longitude and latitude in degrees, or `None` on a local grid.
    """

    crs: str
    center: tuple[float, float] | None

    @classmethod
    def from_rasters(
        cls, profiles: Sequence[RasterProfile], result_crs: str, plots: gpd.GeoDataFrame | None
    ) -> MetricProjection:
        """Select the projection for the location of the first raster, or else of the first plot."""
        if profiles or plots is None:
            profile = profiles[0]
            center_px = shapely.Point(profile.width / 2, profile.height / 2)
            location = transform_to_map(center_px, profile, result_crs)
        else:
            location = reproject_frame(plots[:1], result_crs).geometry.iloc[0]
        crs = select_metric_crs(result_crs, location)
        if is_local_crs(result_crs):
            return cls(crs, None)
        return cls(crs, compute_centroid_lon_lat(location, result_crs))

    @cached_property
    def _equal_area_crs(self) -> str | None:
        if self.center is None:
            return None
        longitude, latitude = self.center
        conversion = LambertAzimuthalEqualAreaConversion(latitude, longitude)
        return ProjectedCRS(conversion, geodetic_crs=parse_crs(self.crs).geodetic_crs).to_wkt()

    def to_equal_area(self, geometries: Array) -> Array:
        """Reproject geometries from `crs` to an equal-area projection centered on the survey."""
        return reproject_geometries(geometries, self.crs, self._equal_area_crs)

    def compute_areas(self, geometries: Array) -> Array:
        """Return the true area in square meters of each geometry in `crs`."""
        return shapely.area(self.to_equal_area(geometries))

    def check_distortion(self, geometries: Array) -> None:
        """Check that geometries constructed in the units of `crs` have their nominal area.

        Raises:
            InputError: The projection distorts an area by more than 4%.
        """
        true_areas = self.compute_areas(geometries)
        if not np.allclose(true_areas, shapely.area(geometries), rtol=_MAX_AREA_DISTORTION):
            raise InputError(
                "The rasters lie too far apart for cells or circles to have one size in one "
                "projection. Predict and summarize each region separately."
            )

    def compute_footprints(self, profiles: Sequence[RasterProfile]) -> Array:
        """Return the footprint polygon of each raster, in `crs`."""
        return np.array([compute_footprint(profile, self.crs) for profile in profiles], object)


def build_grid(
    footprints: Array, cell_size: float, setting_name: str, origin: tuple[float, float] = (0, 0)
) -> Array:
    """Build the square cells that cover the bounding box of each footprint.

    Args:
        footprints: Polygons in a metric CRS.
        cell_size: The side of a cell in meters.
        setting_name: The setting that `cell_size` comes from, for the error message.
        origin: A point (x, y) to which the cell corners are aligned.

    Returns:
        Unique cells in row-major order, from north-west to south-east.

    Raises:
        SettingsError: There would be more than `MAX_CELLS` cells.
    """
    offset = np.tile(origin, 2)
    bounds_in_cells = ((shapely.bounds(footprints) - offset) / cell_size).round(6)
    starts, stops = np.floor(bounds_in_cells[:, :2]), np.ceil(bounds_in_cells[:, 2:])
    cell_count = (stops - starts).prod(axis=1).sum()
    if cell_count > MAX_CELLS:
        raise SettingsError(
            f"{setting_name}={cell_size:g} metres makes {cell_count:,.0f} cells, and the limit is "
            f"{MAX_CELLS:,}."
        )
    corners = [
        np.stack(np.meshgrid(np.arange(x0, x1), np.arange(y0, y1)), axis=-1).reshape(-1, 2)
        for (x0, y0), (x1, y1) in zip(starts, stops, strict=True)
    ]
    x, y = np.unique(np.concatenate(corners), axis=0).T
    order = np.lexsort((x, -y))
    cell_bounds = np.column_stack([x, y, x + 1, y + 1])[order] * cell_size + offset
    return shapely.box(*cell_bounds.T)


def compute_count_points(geometries: Array) -> Array:
    """Return the point that assigns each geometry to a zone: its slightly offset centroid.

    The geometries must be non-empty and in a metric CRS.
    """
    centroids = shapely.get_coordinates(shapely.centroid(geometries))
    return shapely.points(centroids + _COUNT_POINT_OFFSET_M)


def query_points_in_polygons(polygons: Array, points: Array) -> tuple[Array, Array]:
    """Return the polygon index and the point index of each intersecting pair, in sorted order."""
    polygon_indices, point_indices = shapely.STRtree(points).query(polygons, predicate="intersects")
    order = np.lexsort((point_indices, polygon_indices))
    return polygon_indices[order], point_indices[order]
