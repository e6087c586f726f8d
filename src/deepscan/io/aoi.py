"""The area of interest (AOI): reading it, and transforming it to a CRS or to raster pixels."""

import logging
import os
from dataclasses import dataclass

import shapely

from deepscan.cache_keys import CacheKey
from deepscan.errors import InputError, RasterError
from deepscan.geo.areas import fill_connected_lines
from deepscan.geo.crs import get_crs_wkt, reproject_geometries
from deepscan.io.areas import read_areas
from deepscan.raster.coordinates import compute_footprint, transform_to_pixels
from deepscan.raster.profile import RasterProfile
from deepscan.settings.base import VectorLike

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AreaOfInterest:
    """A region in map coordinates.

    Attributes:
        geometry: A polygon or multipolygon.
        crs: The CRS of `geometry` as WKT. If `None`, `geometry` is interpreted in the map
            coordinates of whichever raster it is applied to.
    """

    geometry: shapely.Geometry
    crs: str | None

    def to_crs(self, crs: str | None) -> shapely.Geometry:
        """Return the geometry reprojected to `crs`."""
        return reproject_geometries(self.geometry, self.crs, crs)

    def to_pixels(self, profile: RasterProfile) -> shapely.Geometry:
        """Return the part of the geometry on or near a raster, in that raster's pixel coordinates.

        The result is an empty polygon if the region is far from the raster.

        Raises:
            RasterError: The region has a CRS and the raster has none.
        """
        if self.crs and not profile.crs:
            if profile.is_georeferenced:
                remedy = "Name its CRS with image_crs."
            else:
                remedy = "Use the georeferenced raster, or an aoi in pixels that has no CRS."
            raise RasterError(
                f"{profile.source} has no CRS, so aoi cannot be placed on it. {remedy}"
            )
        # Clip first, because a projection is undefined far outside its area of use.
        margin_px = max(profile.width, profile.height) / 10
        padded_footprint = compute_footprint(profile, self.crs, margin_px)
        clipped = shapely.intersection(self.geometry, shapely.make_valid(padded_footprint))
        if not clipped.area:
            return shapely.Polygon()
        # Densify, because a long straight edge is curved in another CRS.
        clipped = shapely.segmentize(clipped, padded_footprint.length / 1000)
        return shapely.make_valid(transform_to_pixels(clipped, profile, self.crs))

    def get_cache_key(self) -> CacheKey:
        """Return the state that enters a fingerprint, under fixed names."""
        return CacheKey("Area", {"geometry": self.geometry, "crs": self.crs})


def read_aoi(aoi: VectorLike) -> AreaOfInterest:
    """Read an area of interest as the union of the ground that the features of `aoi` enclose.

    Args:
        aoi: Any source that `read_areas` accepts.

    Raises:
        InputError: `aoi` cannot be read, or encloses no ground.
    """
    source_name = f"The aoi {aoi}" if isinstance(aoi, str | os.PathLike) else "aoi"
    features = read_areas(aoi, "aoi")
    geometries = features.geometry.to_numpy()
    is_area = shapely.area(geometries) > 0
    areas = [*geometries[is_area], *fill_connected_lines(geometries[~is_area])]
    if not areas:
        raise InputError(
            f"{source_name} holds no valid polygon. Check its coordinates; close any lines, and "
            "buffer any points."
        )
    geometry = shapely.union_all(shapely.get_parts(areas))
    if omitted_count := (~shapely.covers(geometry, geometries[~is_area])).sum():
        logger.warning(
            "%s: left out %d feature(s) that enclose no ground, such as points and open lines.",
            source_name,
            omitted_count,
        )
    return AreaOfInterest(geometry, get_crs_wkt(features))
