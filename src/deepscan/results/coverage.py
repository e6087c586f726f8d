"""The imaged area of rasters: their footprints without nodata, clipped to the area of interest."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd
import shapely

from deepscan.errors import RasterError
from deepscan.geo.geometry import Array, repair_geometries
from deepscan.geo.region import PixelRegion
from deepscan.io.aoi import AreaOfInterest
from deepscan.raster.coordinates import transform_to_map
from deepscan.raster.footprint import StoredFootprint, trace_nodata
from deepscan.raster.profile import RasterProfile
from deepscan.raster.read_config import ReadConfig
from deepscan.raster.reader import WindowReader
from deepscan.results.projection import MetricProjection

_WINDOW_SIZE = 1024
#: Smaller overlaps are rounding errors along a shared edge.
_MIN_OVERLAP_M2 = 1e-3


def compute_coverage(
    zones: shapely.STRtree,
    read_configs: Sequence[ReadConfig],
    projection: MetricProjection,
    aoi: AreaOfInterest | None,
) -> Array:
    """Return the imaged area in and around `zones`, as non-overlapping polygons.

    Args:
        zones: Polygons in `projection.crs`. Only the windows that intersect one are returned.
        read_configs: The rasters. Where they overlap, the area belongs to the first.
        projection: The projection of `zones` and of the result.
        aoi: The region to which the result is clipped.
    """
    polygons = np.concatenate(
        [_compute_raster_coverage(config, projection, zones, aoi) for config in read_configs]
    )
    later, earlier = find_overlapping_pairs(polygons)
    coverage = polygons.copy()
    for index, pairs in pd.Series(later).groupby(later).indices.items():
        coverage[index] = polygons[index] - shapely.union_all(polygons[earlier[pairs]])
    return coverage


def compute_imaged_areas(
    zones: shapely.STRtree, coverage: Array, projection: MetricProjection
) -> tuple[Array, Array]:
    """Intersect `zones` with the polygons from `compute_coverage`.

    Returns:
        The indices of the zones that have imagery, and the imaged area of each in square meters.
    """
    polygon_indices, zone_indices = zones.query(coverage, predicate="intersects")
    intersections = _intersect_pairwise(coverage[polygon_indices], zones.geometries[zone_indices])
    unique_indices, inverse = np.unique(zone_indices, return_inverse=True)
    areas = np.bincount(inverse, projection.compute_areas(intersections), len(unique_indices))
    is_imaged = areas > _MIN_OVERLAP_M2
    return unique_indices[is_imaged], areas[is_imaged]


def is_covered_by_earlier_raster(
    points: Array,
    raster_indices: Array,
    read_configs: Sequence[ReadConfig],
    projection: MetricProjection,
) -> Array:
    """Return a mask of the points that lie on valid pixels of a raster preceding their own.

    Args:
        points: N points in `projection.crs`.
        raster_indices: The index in `read_configs` of each point's raster, or -1.
        read_configs: The rasters, in order of precedence.
        projection: The projection of `points`.
    """
    footprints = projection.compute_footprints([config.profile for config in read_configs])
    rows_by_raster = pd.Series(raster_indices).groupby(raster_indices).indices
    is_covered = np.zeros(len(points), bool)
    for later, earlier in zip(*find_overlapping_pairs(footprints), strict=True):
        rows = rows_by_raster.get(later, np.empty(0, int))
        rows = rows[~is_covered[rows] & shapely.intersects(footprints[earlier], points[rows])]
        tree = shapely.STRtree(points[rows])
        coverage = _compute_raster_coverage(read_configs[earlier], projection, tree)
        _, covered_indices = tree.query(coverage, predicate="intersects")
        is_covered[rows[covered_indices]] = True
    return is_covered


def count_imaged_pixels(config: ReadConfig, aoi: AreaOfInterest | None) -> float:
    """Return the imaged area of a whole raster in pixels. The raster needs no CRS."""
    polygons = _polygonize_valid_pixels(config, _build_windows(config), aoi)
    return shapely.area(polygons).sum()


def find_overlapping_pairs(polygons: Array) -> tuple[Array, Array]:
    """Return the higher and the lower index of each pair of polygons that share a positive area."""
    later, earlier = shapely.STRtree(polygons).query(polygons)
    is_ordered = later > earlier
    later, earlier = later[is_ordered], earlier[is_ordered]
    overlap_areas = shapely.area(shapely.intersection(polygons[later], polygons[earlier]))
    is_overlapping = overlap_areas > _MIN_OVERLAP_M2
    return later[is_overlapping], earlier[is_overlapping]


def _compute_raster_coverage(
    config: ReadConfig,
    projection: MetricProjection,
    targets: shapely.STRtree,
    aoi: AreaOfInterest | None = None,
) -> Array:
    """Return the imaged part of each window that intersects `targets`, in `projection.crs`."""
    windows = _build_windows(config)
    footprints = transform_to_map(shapely.box(*windows[:, :4].T), config.profile, projection.crs)
    window_indices = np.unique(targets.query(footprints, predicate="intersects")[0])
    polygons = _polygonize_valid_pixels(config, windows[window_indices], aoi)
    return repair_geometries(transform_to_map(polygons, config.profile, projection.crs))


def _build_windows(config: ReadConfig) -> Array:
    """Cover the raster with (N, 5) windows of left, top, right, bottom and member index."""
    profile = config.profile
    if config.footprint:  # The stored footprints of overlapping tiles are already disjoint.
        boxes = np.column_stack([profile.member_bounds, np.arange(len(profile.members))])
    else:
        boxes = np.column_stack(profile.partition)
    windows = [
        (x, y, min(x + _WINDOW_SIZE, right), min(y + _WINDOW_SIZE, bottom), member_index)
        for left, top, right, bottom, member_index in boxes.tolist()
        for y in range(top, bottom, _WINDOW_SIZE)
        for x in range(left, right, _WINDOW_SIZE)
    ]
    return np.array(sorted(windows, key=lambda window: window[1::-1]))


def _polygonize_valid_pixels(
    config: ReadConfig, windows: Array, aoi: AreaOfInterest | None
) -> Array:
    """Return the imaged part of each window within `aoi`, in pixels, omitting empty ones."""
    polygons = shapely.box(*windows[:, :4].T)
    if aoi is not None:
        aoi_copies = np.full(len(polygons), aoi.to_pixels(config.profile))
        polygons = _intersect_pairwise(aoi_copies, polygons)
    is_selected = shapely.area(polygons) > 0
    polygons, windows = polygons[is_selected], windows[is_selected]
    if config.footprint:
        regions = _clip_stored_footprint(config.footprint, config.profile, windows)
    else:
        regions = _infer_footprint(config, windows)
    for index, region in enumerate(regions):
        if region is not None:
            geometry = region.to_geometry()
            polygons[index] = geometry if aoi is None else polygons[index] & geometry
    return repair_geometries(polygons[shapely.area(polygons) > 0])


def _clip_stored_footprint(
    footprint: StoredFootprint, profile: RasterProfile, windows: Array
) -> Iterator[PixelRegion | None]:
    """Yield the imaged part of each window, or `None` if that is the whole window."""
    member_bounds = profile.member_bounds.tolist()

    @lru_cache(maxsize=1)
    def clip_row(member_index: int, top: int, bottom: int) -> PixelRegion | None:
        xmin, ymin, xmax, ymax = member_bounds[member_index]
        region = footprint.regions[member_index]
        if region.area == (xmax - xmin) * (ymax - ymin):
            return None
        return region.translate(xmin, ymin).clip((xmin, top, xmax, bottom))

    for left, top, right, bottom, member_index in windows.tolist():
        row = clip_row(member_index, top, bottom)
        yield row and row.clip((left, top, right, bottom))


def _infer_footprint(config: ReadConfig, windows: Array) -> Iterator[PixelRegion | None]:
    """Decode the windows of a result without a footprint, and yield as `_clip_stored_footprint`.

    Raises:
        RasterError: A file cannot be read. Its ground must not be mistaken for nodata.
    """
    if not (len(windows) and _can_contain_nodata(config)):
        return
    with WindowReader(config) as reader:
        for left, top, right, bottom, _ in windows.tolist():
            rect = left, top, right, bottom
            nodata_mask = reader.read(rect).nodata_mask
            if reader.decoder.tile_errors:
                raise RasterError(next(iter(reader.decoder.tile_errors.values())))
            if nodata_mask is None:
                yield None
            else:
                yield PixelRegion.from_bounds(rect).subtract(trace_nodata(nodata_mask, rect))


def _can_contain_nodata(config: ReadConfig) -> bool:
    profile, nodata = config.profile, config.nodata
    if nodata.alpha_band or nodata.values or profile.has_mask_band:
        return True
    if np.dtype(profile.dtype).kind != "u" or profile.palette is not None:
        return True
    return bool(config.collar_scan.collars)  # Last, because the scan reads pixels.


def _intersect_pairwise(large: Array, small: Array) -> Array:
    """Intersect two arrays of polygons, skipping the overlay where `large` covers `small`."""
    shapely.prepare(large)
    intersections = small.copy()
    is_partial = ~shapely.covers(large, small)
    intersections[is_partial] = shapely.intersection(large[is_partial], small[is_partial])
    return intersections
